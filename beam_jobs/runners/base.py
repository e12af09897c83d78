"""The description of a job, and the base class that builds its pipeline and reports its failure as one error."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from beam_jobs.output.directory import OutputDirectory
from beam_jobs.pipeline import error_transport
from beam_jobs.runners.flags import BeamOptions, suppress_beam_logging
from schemas.errors import TfshardError, UsageError

# Beam options that are easily mistaken for an option of tfshard.
_HINTS_BY_BEAM_OPTION = {
    "labels": " To convert with a label table, pass --labels.",
    "dry_run": " To scan the source without converting it, pass --preview.",
}


@dataclass(frozen=True)
class JobPaths:
    """The paths that the user passed. A runner checks that its workers can reach them before anything is staged."""

    source: str | None  # None for a catalog dataset
    output: str
    annotations: Sequence[str] = ()

    @property
    def inputs(self) -> list[str]:
        return [path for path in (self.source, *self.annotations) if path]


@dataclass(frozen=True)
class JobSpec:
    """A conversion or an export, as a runner sees it."""

    name: str
    paths: JobPaths
    output: OutputDirectory
    create_transform: Callable[[], Any]  # creates the job's `PTransform`; a factory, so that Beam is imported late


class Runner(ABC):
    """An adapter for one Beam runner. The launcher is the process that builds and submits the pipeline.

    Callers use `validate_job` and then `run_job`. A subclass implements `execute`.
    """

    is_remote = False  # whether workers may run on other machines

    def __init__(self, options: BeamOptions) -> None:
        self.options = options
        self.option_values = options.values
        self.beam_runner: Any = f"{options.runner_name}Runner"  # the name of Beam's runner class, or an instance

    @property
    def runs_in_launcher(self) -> bool:
        """Whether Beam runs every step in the thread that launches the job."""
        return False

    @property
    def runs_later(self) -> bool:
        """Whether the job is only translated (a dry run) or staged as a template, and not run."""
        return False

    @property
    def template_directory(self) -> str | None:
        """For a job that runs later, a directory for its input files that lasts as long as the template."""
        return None

    @property
    def detaches_after_submit(self) -> bool:
        """Whether the launcher exits as soon as the job is submitted."""
        return False

    @property
    def threads_per_worker(self) -> int | None:
        """The thread count of each Beam worker process where several share a machine, else None."""
        return None

    def get_unsupported_options(self) -> set[str]:
        """Returns the names of the options that were passed and that this runner would silently ignore."""
        dataflow_options = self.options.get_options_declared_by("GoogleCloudOptions") | (
            self.option_values.keys() & {"dry_run"}
        )
        return dataflow_options - {"job_name"}

    def validate_job(self, paths: JobPaths) -> None:
        """Raises `TfshardError` if a job on `paths` cannot run with these options. Nothing is staged."""
        self._check_options_are_supported()

    def _check_options_are_supported(self) -> None:
        if unsupported_names := self.get_unsupported_options():
            name = min(unsupported_names)
            raise UsageError(
                f"{self.options.get_flag(name)} is a Beam option that the {self.options.runner_name.lower()} runner "
                f"cannot use.{_HINTS_BY_BEAM_OPTION.get(name, '')} See the command's --help.",
                "unsupported_beam_option",
            )

    def run_job(self, job: JobSpec, quiet: bool) -> None:
        """Runs the job. A failure that the user can act on is raised as a `TfshardError`, even from a worker."""
        try:
            with suppress_beam_logging():
                self.execute_job(job, quiet)
        except TfshardError:
            raise
        except Exception as error:
            if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # Beam wraps that too
                raise KeyboardInterrupt from None
            if worker_error := error_transport.decode_user_error(str(error)):
                raise worker_error from None
            if runner_error := self._translate_error(error):
                raise runner_error from error
            raise

    @abstractmethod
    def execute_job(self, job: JobSpec, quiet: bool) -> None:
        """Submits the job and waits for it, unless it runs later or the launcher detaches."""

    def _translate_error(self, error: Exception) -> TfshardError | None:
        """Returns the error to show for a failure of Beam or the cluster, or None if it is a bug."""
        return None

    def _create_pipeline(self, flags: Sequence[str]) -> Any:
        """Returns an empty `beam.Pipeline`. Beam validates `flags` as it creates one."""
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions

        all_flags = ["--no_save_main_session", *flags]
        if isinstance(self.beam_runner, str):
            all_flags.append(f"--runner={self.beam_runner}")
        try:
            return beam.Pipeline(self.beam_runner, PipelineOptions(all_flags))
        except ValueError as error:
            reason = " ".join(str(error).split())
            raise UsageError(f"Invalid Beam options: {reason}", "invalid_beam_option") from None

    def submit_pipeline(self, job: JobSpec, flags: Sequence[str]) -> Any:
        """Builds and submits the job's pipeline, and returns Beam's `PipelineResult`."""
        pipeline = self._create_pipeline(flags)
        _ = pipeline | job.create_transform()
        self._add_runner_steps(pipeline)
        return pipeline.run()

    def _add_runner_steps(self, pipeline: Any) -> None:  # noqa: B027
        """Adds the steps that this runner needs in every pipeline."""

"""The base class for runners with remote workers: it ships tfshard's code, submits the job and resubmits it."""

import os
import re
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from beam_jobs import worker_package
from beam_jobs.environment import WORKER_INSTALL_HINT
from beam_jobs.pipeline import error_transport
from beam_jobs.runners.base import JobPaths, JobSpec, Runner
from beam_jobs.runners.flags import suppress_beam_logging
from schemas.errors import MissingPathError, TfshardError, UsageError
from schemas.storage import files

_MISSING_MODULE_PATTERN = re.compile(r"No module named '[\w.]+'")


@dataclass(frozen=True)
class JobHandle:
    """What a user needs to find and cancel a submitted job."""

    id: str
    url: str = ""
    cancel_hint: str = "the runner's own tools"  # completes "Cancel it with ..."


class ClusterRunner(Runner):
    """Runs a job on other machines. It is used as it is for the runners that have no subclass, such as Spark."""

    is_remote = True
    max_attempts = 1  # submissions of the whole job; more than 1 only where the engine does not retry tasks

    @property
    def can_stage_files(self) -> bool:
        """Whether workers can fetch the files that Beam stages. If not, they must have the wheel installed."""
        return True

    @property
    def outlives_launcher(self) -> bool:
        """Whether a job is known to continue after this process exits."""
        return False

    @property
    def detaches_after_submit(self) -> bool:
        return "no_wait_until_finish" in self.option_values

    def get_default_flags(self) -> list[str]:
        """Returns the flags that precede the user's, which therefore override them."""
        return []

    def validate_job(self, paths: JobPaths) -> None:
        super().validate_job(paths)
        if self.detaches_after_submit and not self.outlives_launcher:
            raise UsageError(
                "This job cannot continue after its launcher exits. Omit --no_wait_until_finish.", "cannot_detach"
            )
        with suppress_beam_logging():
            self._create_pipeline([*self.get_default_flags(), *self.options.flags])

    def _check_paths_are_remote(self, paths: JobPaths, workers_description: str, scheme: str) -> None:
        """Checks that workers which share no disk with the launcher can reach `paths`.

        A single local input file is allowed, because the launcher uploads it.
        """
        if not files.is_remote(paths.output):
            raise UsageError(
                f"{workers_description} cannot write to {paths.output}. Pass --output {scheme}BUCKET/DIRECTORY.",
                "output_unreachable",
            )
        for directory in filter(os.path.isdir, paths.inputs):
            raise UsageError(
                f"{workers_description} cannot read {directory}. Copy it to a bucket and pass its {scheme} URL.",
                "input_unreachable",
            )

    def run_job(self, job: JobSpec, quiet: bool) -> None:
        try:
            super().run_job(job, quiet)
        except MissingPathError as error:
            if error.path in filter(os.path.isdir, job.paths.inputs):  # it exists here, but not on a worker
                raise TfshardError(
                    f"The workers cannot read {error.path}. Mount it at that path on every machine, or copy it to a "
                    "bucket and pass its URL.",
                    "input_unreachable",
                ) from None
            raise

    def execute_job(self, job: JobSpec, quiet: bool) -> None:
        default_job_name = f"tfshard-{job.name.replace('_', '-')}-{job.output.run_id}"
        job_name = self.option_values.get("job_name", default_job_name)
        with tempfile.TemporaryDirectory(prefix="tfshard-") as wheel_directory:
            job_flags = [f"--job_name={job_name}", self._prepare_staging(job.paths, wheel_directory)]
            for attempt in range(1, self.max_attempts + 1):
                # The defaults are computed for each attempt, because the cluster may have lost a machine.
                result = self.submit_pipeline(job, [*job_flags, *self.get_default_flags(), *self.options.flags])
                if self.runs_later:
                    return
                try:
                    self._wait_for_job(result, job_name, quiet)
                    return
                except RuntimeError as error:
                    if attempt == self.max_attempts or not _is_retryable(error) or not job.output.holds_lease():
                        raise
                if not quiet:
                    print(
                        "The job failed on the cluster. Submitting it again; finished shards are kept.", file=sys.stderr
                    )
                self._wait_for_failure_detection()

    def _prepare_staging(self, paths: JobPaths, wheel_directory: str) -> str:
        """Builds the workers' wheel if they can fetch it, and returns the flag that tells Beam what to stage."""
        if not self.can_stage_files:
            # Beam would stage a list of the launcher's packages, and a container that cannot fetch it exits.
            return "--experiments=disable_logging_submission_environment"
        wheel_path = worker_package.build_wheel(wheel_directory, [*paths.inputs, paths.output])
        return f"--extra_package={wheel_path}"

    def _wait_for_job(self, result: Any, job_name: str, quiet: bool) -> None:
        """Prints the job's id, and waits for its end unless the launcher detaches. Raises `RuntimeError` on failure."""
        handle = self._create_handle_from_name(job_name)
        try:
            handle = self._find_job(result, job_name) or handle
            if not quiet:
                print(f"Started job {handle.id} {handle.url}".rstrip(), file=sys.stderr, flush=True)
            if self.detaches_after_submit and result.state not in ("FAILED", "CANCELLED"):
                return
            state = result.wait_until_finish()
        except KeyboardInterrupt:
            raise KeyboardInterrupt(self._format_interrupt_message(handle)) from None
        if state != "DONE":
            raise RuntimeError(f"The job ended as {state}.")

    def _create_handle_from_name(self, job_name: str) -> JobHandle:
        """Returns the handle to show as long as the cluster's id for the job is unknown."""
        return JobHandle(job_name)

    def _find_job(self, result: Any, job_name: str) -> JobHandle | None:
        """Returns the handle of the job that was just submitted, or None if the cluster gives no id for it."""
        return None

    def _wait_for_failure_detection(self) -> None:
        """Waits until the cluster has noticed its dead machines, so that a resubmitted job avoids them."""

    def _format_interrupt_message(self, handle: JobHandle) -> str:
        """Says what happens to the job after Ctrl-C in the launcher."""
        return (
            f"The job {handle.id} continues, and publishes its output when it is done. "
            f"Cancel it with {handle.cancel_hint}"
        )

    def _translate_error(self, error: Exception) -> TfshardError:
        if missing_module := _MISSING_MODULE_PATTERN.search(str(error)):
            return TfshardError(
                f"A worker lacks code that the job needs: {missing_module[0]}. {WORKER_INSTALL_HINT}",
                "worker_missing_module",
            )
        return TfshardError(
            f"The {self.options.runner_name} job failed:\n  {_shorten_stack_trace(str(error))}\n"
            "Finished shards are kept; run the command again to resume.",
            "cluster_job_failed",
        )


def _is_retryable(error: RuntimeError) -> bool:
    """Returns whether Beam reports a failure that a lost worker explains, and not the input or the installation."""
    message = str(error)
    if error_transport.decode_user_error(message) or _MISSING_MODULE_PATTERN.search(message):
        return False
    return "state FAILED" in message


def _shorten_stack_trace(text: str) -> str:
    """Drops Java's stack frames, and keeps the first two and the last four of the remaining lines."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("\tat ")]
    if len(lines) > 6:
        lines = [*lines[:2], "...", *lines[-4:]]
    return "\n  ".join(lines)

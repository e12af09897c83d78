"""What the pipeline asks of a job. A conversion and an export are its two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from beam_jobs.environment import EnvironmentVersions
from beam_jobs.output.directory import PROGRESS_DIRECTORY, OutputDirectory
from beam_jobs.output.overwrite_policy import ExportOverwritePolicy, OverwritePolicy
from beam_jobs.tasks.progress import ProgressReporter
from beam_jobs.tasks.task import StepOutput


@dataclass(frozen=True, kw_only=True)
class Job[Policy: (OverwritePolicy, ExportOverwritePolicy), ScanResult, Plan, Checkpoint, Result](ABC):
    """The three steps that run once: Scan, Plan and Commit. A runner may repeat each of them.

    A job is pickled into the pipeline graph, so it holds paths and settings, and nothing that grows with the data.
    """

    transform_name: ClassVar[str]  # in the runner's console
    progress_description: ClassVar[str]

    # Set on a cluster. It is unpickled first, so a worker with other code reports that before it fails on the rest.
    environment: EnvironmentVersions | None = None
    overwrite_policy: Policy
    workers: int | None  # for each of Beam's processes; None means one for each core
    is_remote: bool = False  # whether workers may run on other machines
    is_template: bool = False  # whether the graph may run many times, each beginning with `start_template_run`

    @property
    def output(self) -> OutputDirectory:
        return self.overwrite_policy.output

    @property
    def progress(self) -> ProgressReporter:
        return ProgressReporter(self.output.get_staging_path(PROGRESS_DIRECTORY, self.output.run_id), self.is_remote)

    def start_template_run(self, run_id: str) -> Self:
        """Does on a worker what a launcher does: checks the output, takes its lease, and opens the inputs."""
        overwrite_policy = replace(self.overwrite_policy, output=replace(self.output, run_id=run_id))
        overwrite_policy.check_existing_output()
        overwrite_policy.output.acquire_lease()
        return replace(self, overwrite_policy=overwrite_policy).reopen_inputs()

    @abstractmethod
    def reopen_inputs(self) -> Self:
        """Returns the job for the inputs as they are now, which may differ from when the template was saved."""

    @abstractmethod
    def scan_input(self) -> StepOutput[ScanResult]:
        """The Scan step. Its tasks are those of the Preprocess step."""

    @abstractmethod
    def plan_shards(self, scan_result: ScanResult, preprocess_results: Iterable[Any]) -> StepOutput[Plan]:
        """The Plan step. Its tasks are those of the WriteShard step, and each returns a `Checkpoint`."""

    @abstractmethod
    def commit_shards(self, plan: Plan, checkpoints: Iterable[Checkpoint]) -> Result:
        """The Commit step, which moves the staged files into the output and returns the manifest."""


type AnyJob = Job[Any, Any, Any, Any, Any]

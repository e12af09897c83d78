"""What the launcher does around any job: it locks the output, runs the pipeline, and cleans up after a failure."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from beam_jobs import executor
from beam_jobs.output import shard_checkpoints
from beam_jobs.output.directory import SCRATCH_DIRECTORY
from beam_jobs.output.overwrite_policy import ExportOverwritePolicy, OverwritePolicy
from beam_jobs.pipeline import error_transport
from beam_jobs.pipeline.job import AnyJob
from beam_jobs.reports import PendingStatus
from beam_jobs.runners import registry
from beam_jobs.runners.base import JobPaths, JobSpec
from beam_jobs.runners.flags import BeamOptions
from beam_jobs.tasks.progress import monitor_progress
from schemas import naming
from schemas.errors import TfshardError
from schemas.storage import files


@dataclass(frozen=True)
class RunSummary:
    """What the launcher knows about a finished job, besides its manifest."""

    changed_output: bool
    kept_shard_count: int | None  # None on a cluster, whose workers do not report it
    changes: dict[str, int]  # the record count of each kind of change that an update made


class JobLauncher:
    """Runs one job: call `run_job` within `hold_output`."""

    def __init__(
        self,
        name: str,
        paths: JobPaths,
        overwrite_policy: OverwritePolicy | ExportOverwritePolicy,
        options: BeamOptions,
    ) -> None:
        self.runner = registry.create_runner(options)
        self.runner.validate_job(paths)
        self._name = name
        self._paths = paths
        self._overwrite_policy = overwrite_policy
        self._output = overwrite_policy.output
        self._initial_files: set[files.FileInfo] = set()

    @contextmanager
    def hold_output(self) -> Iterator[None]:
        """Locks and checks the output, and takes its lease. After a failure, staging keeps only what a rerun needs."""
        output = self._output
        with output.lock_directory():
            self._overwrite_policy.check_existing_output()
            self._initial_files = self._list_output_files()
            if not self.runner.runs_later:
                output.acquire_lease()
                files.delete_tree(output.get_staging_path(SCRATCH_DIRECTORY))
                shard_checkpoints.delete_unfinished_files(output)
            try:
                yield
            except TfshardError, OSError:
                with suppress(OSError):
                    self._clean_after_failure()
                raise

    def _clean_after_failure(self) -> None:
        output = self._output
        if not output.holds_lease():  # staging belongs to another run, except for this run's own scratch files
            files.delete_tree(output.get_staging_path(SCRATCH_DIRECTORY, output.run_id))
            return
        if not self.runner.is_remote:  # worker processes were killed in the middle of their files
            shard_checkpoints.delete_unfinished_files(output)
        output.clean_staging()

    def run_job(self, job: AnyJob, quiet: bool, estimated_cost: int = 0) -> RunSummary | PendingStatus:
        """Returns a `PendingStatus` if the runner does not wait for the job's end.

        If `estimated_cost` justifies worker processes, they start at once and load while Beam is imported.
        """
        runner = self.runner
        job_spec = JobSpec(self._name, self._paths, self._output, functools.partial(_create_transform, job))
        with (
            executor.allow_process_pool(job.workers) if runner.runs_in_launcher else nullcontext(),
            monitor_progress(job.progress, job.progress_description, quiet) as monitor,
            error_transport.restore_local_errors(),
        ):
            if estimated_cost:
                executor.start_process_pool(estimated_cost)
            runner.run_job(job_spec, quiet)
        if runner.runs_later:
            return "dry run"
        if runner.detaches_after_submit:
            return "submitted"
        return RunSummary(
            changed_output=self._list_output_files() != self._initial_files,
            kept_shard_count=None if runner.is_remote else monitor.kept_shard_count,
            changes=monitor.changes,
        )

    def _list_output_files(self) -> set[files.FileInfo]:
        entries = files.walk_files(self._output.directory)
        return {entry for entry in entries if not entry.name.startswith(naming.STAGING_DIRECTORY)}


def _create_transform(job: AnyJob) -> Any:
    from beam_jobs.pipeline.transforms import ConvertImages  # imports Beam

    return job.transform_name >> ConvertImages(job)

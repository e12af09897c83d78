"""The Python entry points of a conversion: from the user's options to the report."""

import copy
import functools
import inspect
import tempfile
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from beam_jobs import executor
from beam_jobs.option import Option
from beam_jobs.output.directory import SCRATCH_DIRECTORY, OutputDirectory
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.pipeline.convert_job import ConvertJob
from beam_jobs.pipeline.error_transport import convert_user_errors
from beam_jobs.pipeline.run_job import JobLauncher, RunSummary
from beam_jobs.reports import REJECTED_EXAMPLE_COUNT, ConvertReport, FinishedConvertReport, PreviewReport
from beam_jobs.runners.base import JobPaths
from beam_jobs.runners.flags import BeamOptions
from beam_jobs.settings import Settings
from beam_jobs.sources.image_directory import FILE_OPEN_COST_BYTES
from beam_jobs.tasks.preview import preview_conversion
from schemas import naming
from schemas.errors import UsageError, check_choice
from schemas.manifest import Manifest, read_rejections
from schemas.storage import files


def _accept_options_of[**Options, Parsed, Result](
    settings_class: Callable[Options, Parsed],
) -> Callable[[Callable[[Parsed], Result]], Callable[Options, Result]]:
    """Turns a function of a settings object into a function of that class's arguments, for editors and `help` too."""

    def unwrap_option_type(parameter: inspect.Parameter) -> inspect.Parameter:
        if typing.get_origin(parameter.annotation) is not Option:
            return parameter
        return parameter.replace(annotation=typing.get_args(parameter.annotation)[0])

    parameters = [unwrap_option_type(parameter) for parameter in inspect.signature(settings_class).parameters.values()]

    def wrap_function(function: Callable[[Parsed], Result]) -> Callable[Options, Result]:
        @functools.wraps(function)
        def call_with_settings(*arguments: Options.args, **options: Options.kwargs) -> Result:
            for option_name in options:
                check_choice("an option", option_name, [parameter.name for parameter in parameters])
            return function(settings_class(*arguments, **options))

        signature = inspect.signature(function).replace(parameters=parameters)
        call_with_settings.__signature__ = signature  # type: ignore[attr-defined]
        return call_with_settings

    return wrap_function


@dataclass(frozen=True, kw_only=True)
class _ConvertArguments(Settings):
    beam_options: Sequence[str] = ()
    quiet: bool = False


@_accept_options_of(_ConvertArguments)
def convert(arguments: _ConvertArguments) -> ConvertReport:
    """Does what `tfshard convert` does, and returns what it prints with `--json`. Raises `TfshardError`.

    The options are the command's, with `_` for `-`; `--from` is `from_path`. `beam_options` are Beam's flags.
    """
    return run_conversion(arguments, BeamOptions.from_flags(arguments.beam_options), arguments.quiet)


@_accept_options_of(Settings)
def prepare(settings: Settings) -> ConvertJob:
    """Returns the job that the public transforms take. All workers must be able to reach the source and the output."""
    if settings.preview:
        raise UsageError(
            "A job always publishes its dataset. For a preview, call convert(..., preview=True).",
            "preview_not_supported",
        )
    overwrite_policy = OverwritePolicy.from_settings(settings)
    with convert_user_errors(), _create_scratch_directory(overwrite_policy.output) as scratch_directory:
        overwrite_policy.check_existing_output()
        job = copy.replace(ConvertJob.from_policy(overwrite_policy, scratch_directory), needs_lease=True)
        return job.stage_local_inputs(scratch_directory) if files.is_remote(settings.output) else job


@convert_user_errors()
def run_conversion(settings: Settings, options: BeamOptions, quiet: bool = False) -> ConvertReport:
    overwrite_policy = OverwritePolicy.from_settings(settings)
    if settings.preview:
        return _run_preview(overwrite_policy, quiet)
    paths = JobPaths(settings.source_path, settings.output, settings.annotation_paths)
    launcher = JobLauncher(settings.name, paths, overwrite_policy, options)
    runner = launcher.runner
    with launcher.hold_output(), _create_scratch_directory(overwrite_policy.output) as scratch_directory:
        job = ConvertJob.from_policy(overwrite_policy, scratch_directory, quiet)
        if runner.is_remote:
            job = job.adapt_to_cluster(scratch_directory, runner.threads_per_worker, runner.template_directory)
        estimated_cost = (
            _estimate_source_cost(settings.source_path or job.source.root) if runner.runs_in_launcher else 0
        )
        outcome = launcher.run_job(job, quiet, estimated_cost)
        if isinstance(outcome, RunSummary):
            return _build_report(overwrite_policy.output, outcome)
        return {"name": settings.name, "output": settings.output, "status": outcome}


def _run_preview(overwrite_policy: OverwritePolicy, quiet: bool) -> PreviewReport:
    with tempfile.TemporaryDirectory(prefix="tfshard-") as scratch_directory:
        job = ConvertJob.from_policy(overwrite_policy, scratch_directory, quiet)
        return preview_conversion(job.source, job.annotation_files, overwrite_policy, job.versions)


@contextmanager
def _create_scratch_directory(output: OutputDirectory) -> Iterator[str]:
    """Yields a local directory for what must be unpacked. A local output has it in staging, which the run cleans."""
    if not files.is_remote(output.directory):
        yield output.get_staging_path(SCRATCH_DIRECTORY, output.run_id)
        return
    with tempfile.TemporaryDirectory(prefix="tfshard-") as directory:
        yield directory


def _estimate_source_cost(path: str) -> int:
    """Adds up a local source's files until they justify a process pool. The Scan step computes the real cost later."""
    cost = 0
    if files.is_remote(path):
        return cost
    with suppress(OSError):  # the scan reports it
        source_info = files.stat_path(path)
        if source_info and source_info.kind == "file":
            return source_info.size
        for entry in files.walk_files(path):
            cost += entry.size + FILE_OPEN_COST_BYTES
            if cost >= executor.MIN_PROCESS_POOL_COST:
                break
    return cost


def _build_report(output: OutputDirectory, run: RunSummary) -> FinishedConvertReport:
    manifest_path = output.get_path(naming.MANIFEST_FILE)
    manifest = Manifest.from_bytes(files.read_bytes(manifest_path), manifest_path)
    rejections = list(read_rejections(output.directory).values()) if manifest.rejected else []
    return {
        "name": manifest.name,
        "output": output.directory,
        "status": "converted" if run.changed_output else "up to date",
        **manifest.to_summary(),
        "kept_shards": run.kept_shard_count,
        "update": run.changes or None,
        "rejected_examples": {rejection.id: rejection.reason for rejection in rejections[:REJECTED_EXAMPLE_COUNT]},
    }

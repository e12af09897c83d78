"""The Python entry point of an export: from the user's options to the report. Only the launcher imports it."""

from collections import Counter
from collections.abc import Sequence

from beam_jobs.environment import EnvironmentVersions
from beam_jobs.exports.export_job import ExportJob
from beam_jobs.exports.model_garden import build_trainer_setup
from beam_jobs.exports.records import RewriteSpec
from beam_jobs.option import StrPath
from beam_jobs.output import directory
from beam_jobs.output.directory import OutputDirectory
from beam_jobs.output.overwrite_policy import ExportOverwritePolicy
from beam_jobs.pipeline.error_transport import convert_user_errors
from beam_jobs.pipeline.run_job import JobLauncher, RunSummary
from beam_jobs.reports import ExportOverview, ExportReport, FinishedExportReport, PendingExportReport
from beam_jobs.runners.base import JobPaths
from beam_jobs.runners.flags import BeamOptions
from beam_jobs.settings import ExportSettings
from readers.dataset import Dataset
from schemas.hashing import compute_checksum


def export(
    dataset: StrPath,
    output: StrPath,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    beam_options: Sequence[str] = (),
    quiet: bool = False,
) -> ExportReport:
    """Does what `tfshard export` does, and returns what it prints with `--json`. Raises `TfshardError`."""
    settings = ExportSettings(dataset, output=output, workers=workers, overwrite=overwrite)
    return run_export(settings, BeamOptions.from_flags(beam_options), quiet)


@convert_user_errors()
def run_export(settings: ExportSettings, options: BeamOptions, quiet: bool = False) -> ExportReport:
    dataset = Dataset.open(settings.dataset)
    name = dataset.manifest.name
    exported_dtype = RewriteSpec.from_manifest(
        dataset.manifest
    ).exported_dtype  # raises for a dataset that cannot be exported
    overwrite_policy = ExportOverwritePolicy.from_directories(
        name, dataset.directory, settings.output, settings.overwrite
    )
    overview = _build_overview(dataset, exported_dtype, overwrite_policy.output)
    launcher = JobLauncher(name, JobPaths(dataset.directory, settings.output), overwrite_policy, options)
    runner = launcher.runner
    job = ExportJob(
        environment=EnvironmentVersions.from_this_process() if runner.is_remote else None,
        overwrite_policy=overwrite_policy,
        workers=settings.workers or runner.threads_per_worker,
        is_remote=runner.is_remote,
        is_template=runner.runs_later,
        dataset_directory=dataset.directory,
        manifest_checksum=compute_checksum(dataset.manifest_bytes),
    )
    with launcher.hold_output():
        outcome = launcher.run_job(job, quiet)
        if isinstance(outcome, RunSummary):
            return _build_report(overview, overwrite_policy.output, outcome)
        return PendingExportReport(**overview, status=outcome)


def _build_overview(dataset: Dataset, exported_dtype: str, output: OutputDirectory) -> ExportOverview:
    manifest = dataset.manifest
    advice = build_trainer_setup(manifest, exported_dtype, output.directory)
    return {
        "name": manifest.name,
        "dataset": dataset.directory,
        "output": output.directory,
        "target": manifest.target.describe_feature(),
        "classes": list(manifest.target.classes),
        "splits": manifest.splits,
        "experiment": advice.experiment,
        "config": advice.config,
        "notes": advice.notes,
    }


def _build_report(overview: ExportOverview, output: OutputDirectory, run: RunSummary) -> FinishedExportReport:
    export_manifest = directory.read_previous_export(output)
    assert export_manifest
    return {
        **overview,
        "status": "exported" if run.changed_output else "up to date",
        "shards": dict(Counter(shard.split for shard in export_manifest.shards)),
        "bytes": sum(shard.size for shard in export_manifest.shards),
        "kept_shards": run.kept_shard_count,
        "label_maps": [output.get_path(name) for name in export_manifest.files],
    }

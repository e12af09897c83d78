"""`--preview`: scans and plans a conversion without Beam, and without writing anything."""

from collections.abc import Iterator, Mapping

import msgspec

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.planning.cache_index import PreprocessResult
from beam_jobs.planning.dataset_spec import DatasetSpec, add_sample_keys
from beam_jobs.planning.sharding import PlannedDataset, plan_dataset
from beam_jobs.reports import REJECTED_EXAMPLE_COUNT, PreviewExample, PreviewReport
from beam_jobs.sample_table import SampleTable, get_sort_keys
from beam_jobs.sources.base import Source
from beam_jobs.tasks import preprocess
from beam_jobs.tasks.commit_dataset import collect_notes
from beam_jobs.tasks.image_loader import ImageLoader
from beam_jobs.tasks.scan import scan_source
from schemas import naming
from schemas.features.base import NO_CLASS, Feature

_EXAMPLES_PER_SPLIT = 4
_UNDECODED_NOTE = (
    "A preview finds only duplicates with identical bytes, so the conversion may put a few images into another split."
)


def preview_conversion(
    source: Source, annotation_files: AnnotationFiles, overwrite_policy: OverwritePolicy, versions: Mapping[str, str]
) -> PreviewReport:
    """Decodes only the new and changed images of an update. For a new dataset, it at most hashes the files."""
    settings = overwrite_policy.settings
    previous_dataset = overwrite_policy.load_previous_dataset()
    previous_schema = previous_dataset.manifest.schema if previous_dataset else None
    annotated = scan_source(source, annotation_files, settings, previous_schema)
    dataset_spec = DatasetSpec.from_samples(annotated, settings, versions)
    samples = add_sample_keys(annotated.samples, settings.seed)

    storage_spec = dataset_spec.storage_spec
    known_hashes = preprocess.get_known_hashes(previous_dataset, storage_spec)
    loader = ImageLoader(source, storage_spec, settings.workers, known_hashes, hashes_only=not previous_dataset)
    pending_tables = []
    if previous_dataset or settings.has_sampled_splits:
        pending_tables = preprocess.split_pending_samples(samples, previous_dataset, storage_spec)
    results = (PreprocessResult(None, preprocess.preprocess_images(table, loader)) for table in pending_tables)

    report = _build_report(
        plan_dataset(dataset_spec, samples, results, overwrite_policy), settings.name, settings.output
    )
    if settings.has_sampled_splits and not previous_dataset:
        report["notes"].append(_UNDECODED_NOTE)
    return report


def _build_report(planned: PlannedDataset, name: str, output: str) -> PreviewReport:
    plan = planned.plan
    schema = plan.dataset_spec.schema
    diagnostics = plan.dataset_spec.diagnostics
    splits = planned.samples.rows["split"]
    tables = {split: planned.samples[splits == naming.SPLITS.index(split)] for split in plan.split_counts}
    stats = {split: schema.target.compute_stats(table.values[schema.target.name]) for split, table in tables.items()}
    target = schema.target.with_stats(stats)
    shown_rejections = diagnostics.rejected[:REJECTED_EXAMPLE_COUNT]
    return {
        "name": name,
        "output": output,
        "status": "preview",
        "layout": "; ".join(diagnostics.layout),
        "target": target.describe_feature(),
        "columns": {feature.name: feature.describe_feature() for feature in schema.columns},
        "classes": list(target.classes),
        "splits": plan.split_counts,
        "class_counts": target.get_class_counts(),
        "examples": [example for table in tables.values() for example in _list_examples(table, target)],
        "rejected": len(diagnostics.rejected),
        "rejected_examples": {rejection.id: rejection.reason for rejection in shown_rejections},
        "ignored": msgspec.to_builtins(diagnostics.ignored),
        "update": plan.update.changes if plan.update else None,
        "notes": collect_notes(diagnostics, target),
    }


def _list_examples(split_samples: SampleTable, target: Feature) -> Iterator[PreviewExample]:
    """Yields the records with which one split would start."""
    split = split_samples.rows["split"][0]
    samples = split_samples[get_sort_keys(split_samples.rows, split).argsort()[:_EXAMPLES_PER_SPLIT]]
    values = samples.values[target.name]
    strata = target.get_strata(values).tolist()
    for sample_id, stratum, value in zip(samples.get_stored_ids(), strata, values.tolist(), strict=True):
        yield {
            "id": sample_id,
            "split": naming.SPLITS[split],
            "label": stratum,
            "class": target.classes[stratum] if target.classes and stratum != NO_CLASS else None,
            "target": target.format_value(value),
        }

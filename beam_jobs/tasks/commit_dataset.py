"""The last step of a conversion: checks the finished shards, builds the manifest and commits the dataset."""

import copy
from collections.abc import Iterable, Sequence

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.output.commit import commit_output
from beam_jobs.output.directory import DATASET_OUTPUT, SHARDS_DIRECTORY, OutputDirectory
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.output.previous_dataset import back_up_ledgers
from beam_jobs.output.shard_checkpoints import ShardCheckpoint
from beam_jobs.planning import splitter
from beam_jobs.planning.sharding import Plan
from beam_jobs.sample_table import concatenate_rows
from beam_jobs.settings import Settings
from beam_jobs.tasks import rejection_limits
from beam_jobs.tasks.record_batch import reduce_shapes
from schemas import duplicates, naming, tfds_metadata
from schemas.errors import TfshardError, format_list
from schemas.features.base import Feature, Stats
from schemas.features.schema import Schema
from schemas.hashing import compute_checksum
from schemas.ledger import Ledger
from schemas.manifest import Manifest, Rejection, Shard, SourceIdentity, serialize_rejections
from schemas.storage import files


def commit_dataset(
    plan: Plan, checkpoints: Iterable[ShardCheckpoint], settings: Settings, overwrite_policy: OverwritePolicy
) -> Manifest:
    """Commits the shards of `checkpoints`, given in any order, and returns the new manifest. It is idempotent.

    Raises `TfshardError`, before it modifies the output, if too much of the source was rejected.
    """
    output = overwrite_policy.output
    checkpoints = sorted(checkpoints, key=_get_shard_sort_key)
    shards = [checkpoint.shard for checkpoint in checkpoints]
    schema = _add_split_stats(plan.dataset_spec.schema, checkpoints)

    rejections = list(plan.dataset_spec.diagnostics.rejected)
    for checkpoint in checkpoints:
        rejections += checkpoint.rejected
    rejections.sort()
    _check_rejection_limits(plan, shards, rejections, schema.target, settings.max_rejected)
    if plan.update:
        overwrite_policy.check_rejected([rejection.id for rejection in rejections], plan.update.previous_id_hashes)

    manifest = _build_manifest(plan, shards, schema, len(rejections), settings, overwrite_policy.source_identity)
    if not settings.has_sampled_splits and len(manifest.splits) > 1:  # otherwise the splitter has reported any leakage
        manifest.notes.extend(_describe_source_leakage(checkpoints, output))

    metadata_files = tfds_metadata.build_metadata_files(manifest, output.directory)
    metadata_files[naming.REJECTIONS_FILE] = serialize_rejections(rejections)
    if plan.serialized_tombstones:
        metadata_files[naming.TOMBSTONES_FILE] = plan.serialized_tombstones
    manifest = copy.replace(manifest, files={name: compute_checksum(data) for name, data in metadata_files.items()})
    metadata_files[naming.MANIFEST_FILE] = manifest.to_bytes()

    def back_up_previous_ledgers() -> None:
        if previous_manifest := overwrite_policy.get_previous_manifest():
            back_up_ledgers(previous_manifest, output)

    commit_output(output, DATASET_OUTPUT, checkpoints, metadata_files, before_change=back_up_previous_ledgers)
    return manifest


def collect_notes(diagnostics: Diagnostics, target: Feature) -> list[str]:
    """Returns the notes of the scan and the plan, and those that follow from the statistics of `target`."""
    notes = list(diagnostics.notes)
    train_stats = target.stats.get("train")
    if train_stats and train_stats.known:
        missing_classes = [name for index, name in enumerate(target.classes) if index not in train_stats.counts]
        if missing_classes:
            notes.append(f"These classes have no image in train: {format_list(missing_classes)}")
    if "test" in target.stats and not target.stats["test"].known:
        notes.append("The test split has no labels: its records have -1 for a class, NaN for a number, or no value.")
    return [naming.escape_non_utf8(note) for note in notes]


def _get_shard_sort_key(checkpoint: ShardCheckpoint) -> tuple[int, str]:
    return naming.SPLITS.index(checkpoint.shard.split), checkpoint.shard.name


def _add_split_stats(schema: Schema, checkpoints: Sequence[ShardCheckpoint]) -> Schema:
    """Returns `schema` with each feature's statistics merged from the shards of each split."""
    for feature in schema.features:
        stats_by_split: dict[str, Stats] = {}
        for checkpoint in checkpoints:
            split = checkpoint.shard.split
            stats_by_split[split] = stats_by_split.get(split, Stats()).merge(checkpoint.stats[feature.name])
        schema = schema.with_feature(feature.with_stats(stats_by_split))
    return schema


def _check_rejection_limits(
    plan: Plan, shards: Sequence[Shard], rejections: Sequence[Rejection], target: Feature, max_fraction: float
) -> None:
    """Raises `TfshardError` if `rejections` empty a class or a split, or exceed `max_fraction` of the images."""
    emptied_classes = []
    if not target.depends_on_image:  # A crop may remove the last object of a rare class, with no file at fault.
        scanned_counts = plan.dataset_spec.schema.target.get_total_stats().counts
        stored_counts = target.get_total_stats().counts
        emptied_classes = [target.classes[index] for index in scanned_counts if index not in stored_counts]
    non_empty_splits = {shard.split for shard in shards if shard.count}
    emptied_splits = [split for split in plan.split_counts if split not in non_empty_splits]
    rejection_limits.check_none_emptied(emptied_classes, emptied_splits, rejections)
    record_count = sum(shard.count for shard in shards)
    rejection_limits.check_rejected_fraction(rejections, record_count, max_fraction, after_work=True)


def _build_manifest(
    plan: Plan,
    shards: list[Shard],
    schema: Schema,
    rejected_count: int,
    settings: Settings,
    source_identity: SourceIdentity,
) -> Manifest:
    """Returns the manifest without the checksums of the metadata files, some of which are derived from it."""
    diagnostics = plan.dataset_spec.diagnostics
    storage_spec = plan.dataset_spec.storage_spec
    min_shape = reduce_shapes(min, [shard.smallest for shard in shards])
    max_shape = reduce_shapes(max, [shard.largest for shard in shards])
    value_bounds = [value for shard in shards for value in shard.value_range]
    return Manifest(
        name=settings.name,
        source=source_identity,
        settings=settings.to_manifest_settings(),
        listing=plan.ids_hash,
        features=list(schema.features),
        dtype=storage_spec.pixel_format.dtype,
        raw=storage_spec.is_raw,
        value_range=[min(value_bounds), max(value_bounds)],
        largest_shape=max_shape,
        shape=[high if high == low else None for high, low in zip(max_shape, min_shape, strict=True)],
        rejected=rejected_count,
        ignored=dict(diagnostics.ignored),
        notes=collect_notes(diagnostics, schema.target),
        files={},
        shards=shards,
        from_files=storage_spec.pixel_format.from_files,
        reading=[naming.escape_non_utf8(line) for line in diagnostics.layout],
    )


def _describe_source_leakage(checkpoints: Sequence[ShardCheckpoint], output: OutputDirectory) -> tuple[str, ...]:
    """Returns notes on the near-duplicates and groups that span several of the source's splits."""
    ledgers = [_read_shard_ledger(checkpoint, output) for checkpoint in checkpoints]
    entries = concatenate_rows([ledger.entries for ledger in ledgers])
    thumbnails = np.concatenate([ledger.thumbnails for ledger in ledgers])
    del ledgers  # frees their memory for the search
    duplicate_ids = duplicates.find_duplicate_groups(entries["image_hash"], thumbnails)
    duplicate_keys = splitter.get_duplicate_keys(duplicate_ids, entries["image_hash"])
    return splitter.describe_leakage(duplicate_keys, entries["group_hash"], entries["split"], entries["fold"])


def _read_shard_ledger(checkpoint: ShardCheckpoint, output: OutputDirectory) -> Ledger:
    """Reads the ledger from staging or, since an earlier attempt of this task may have moved it, from the output."""
    filename = naming.get_ledger_filename(checkpoint.shard.name)
    paths = [output.get_path(filename)]
    if filename in checkpoint.staged:
        paths.insert(0, output.get_staging_path(SHARDS_DIRECTORY, checkpoint.staged[filename]))
    for path in paths:
        if ledger := Ledger.from_bytes(files.read_if_exists(path), checkpoint.shard.ledger_checksum):
            return ledger
    output.check_lease()  # A lost lease is the likelier cause, and has its own message.
    raise TfshardError(
        f"{filename} was changed while {output.directory} was written. Run the command again.", "ledger_changed"
    )

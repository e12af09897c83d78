"""The Plan step of a conversion: decides each sample's split, fold and shard, and where its image is copied from."""

import copy
import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.output.overwrite_policy import OverwritePolicy, hash_sample_ids
from beam_jobs.output.previous_dataset import CacheFile
from beam_jobs.planning import incremental_update, splitter
from beam_jobs.planning.cache_index import CacheIndex, PreprocessResult
from beam_jobs.planning.dataset_spec import DatasetSpec, StorageSpec
from beam_jobs.planning.incremental_update import UpdateSummary
from beam_jobs.sample_table import ROW_DTYPE, SampleTable, get_sort_keys, hash_values
from beam_jobs.settings import Settings
from schemas import naming
from schemas.features.base import FOLD, Feature

# The default shard count follows from these.
_TARGET_SHARD_BYTES = 128 << 20
_MAX_SOURCE_BYTES_PER_SHARD = 1 << 30  # so that large files that become small records are spread over workers too
_MAX_RECORDS_PER_SHARD = 65_536  # and likewise tiny records
_PREFERRED_MIN_SHARD_COUNT = 8
_MIN_RECORDS_PER_SHARD = 256  # takes precedence over the preferred count
_MAX_SHARD_COUNT_LOG2 = 16

# The slowest worker may take this much longer than an even division. Going through the cache costs about as much.
_MAX_WORKER_IMBALANCE = 1.15

_ASSIGNED_COLUMNS = ("split", "fold", "source_hash", "cache_file", "cache_entry")
_COPIED_COLUMNS = (*_ASSIGNED_COLUMNS, "size", "id_hash", "position", "version_hash", "group_hash")
_PLANNING_DTYPE = np.dtype(
    [
        ("stratum", "i4"),
        ("target_hash", "u8"),
        ("image_hash", "u8"),
        *((column, ROW_DTYPE[column]) for column in _COPIED_COLUMNS),
    ]
)


@dataclass(frozen=True, eq=False)
class Plan:
    """What the Commit step needs besides the shards. It refers to no staged file, so the commit can be repeated."""

    dataset_spec: DatasetSpec
    split_counts: dict[str, int]  # of the samples in each split
    ids_hash: str
    update: UpdateSummary | None
    serialized_tombstones: bytes | None  # the ledger of the images that the dataset no longer has


class PlannedDataset(NamedTuple):
    plan: Plan
    samples: SampleTable  # with their final splits, folds and cache entries
    cache_files: list[CacheFile]  # new cache files and previous shards; the samples' column `cache_file` indexes them


def plan_dataset(
    dataset_spec: DatasetSpec,
    samples: SampleTable,
    preprocess_results: Iterable[PreprocessResult],
    overwrite_policy: OverwritePolicy,
) -> PlannedDataset:
    """Gives each sample its split and fold, and the cache file or previous shard that holds its converted image.

    In an update, each previous record keeps its split and fold, or else `overwrite_policy` raises an error.
    """
    settings = overwrite_policy.settings
    target = dataset_spec.schema.target
    rows = _build_planning_rows(samples, target)
    previous_dataset = overwrite_policy.load_previous_dataset()
    cache_index = CacheIndex(rows, preprocess_results, previous_dataset, dataset_spec.storage_spec)

    update = None
    tombstones = None
    has_fixed_split = np.zeros(len(rows), bool)
    if previous_dataset:
        matches = incremental_update.match_records(previous_dataset.entries, rows)
        overwrite_policy.check_update(previous_dataset, rows, matches, splitter.get_sampled_splits(settings))
        update = UpdateSummary.from_matches(rows, matches, previous_dataset)
        if settings.has_sampled_splits:
            has_fixed_split = incremental_update.restore_splits(rows, matches, previous_dataset, settings)
            tombstones = incremental_update.collect_tombstones(rows, previous_dataset, settings)
    del previous_dataset  # frees its entries before the splitter needs memory

    if settings.has_sampled_splits:
        assignment = splitter.assign_splits(
            rows, cache_index.thumbnails, has_fixed_split, tombstones, settings, bool(target.classes)
        )
        rows["split"] = assignment.splits
        rows["fold"] = assignment.folds
        diagnostics = dataset_spec.diagnostics + Diagnostics(notes=assignment.notes)
        dataset_spec = copy.replace(dataset_spec, diagnostics=diagnostics)
    if settings.has_sampled_splits or cache_index.cache_files:
        samples = samples.with_columns(**{column: rows[column] for column in _ASSIGNED_COLUMNS})
    if FOLD in samples.values:
        samples = samples.with_values(FOLD, samples.rows["fold"].copy())

    counts = {naming.SPLITS[split]: len(indices) for split, indices in _group_by_split(samples)}
    serialized_tombstones = tombstones.to_bytes() if tombstones else None
    plan = Plan(dataset_spec, counts, hash_sample_ids(rows["id_hash"]), update, serialized_tombstones)
    return PlannedDataset(plan, samples, cache_index.cache_files)


def _build_planning_rows(samples: SampleTable, target: Feature) -> np.ndarray:
    values = samples.values[target.name]
    rows = np.zeros(len(samples), _PLANNING_DTYPE)
    rows["stratum"] = target.get_strata(values)
    rows["target_hash"] = hash_values(target, values)
    for column in _COPIED_COLUMNS:
        rows[column] = samples.rows[column]
    return rows


def _group_by_split(samples: SampleTable) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index of each split that has samples, and the indices of those."""
    splits = samples.rows["split"].copy()  # contiguous, and so faster to compare
    for split in range(len(naming.SPLITS)):
        indices = np.flatnonzero(splits == split)
        if len(indices):
            yield split, indices


def assign_shards(samples: SampleTable, storage_spec: StorageSpec, settings: Settings) -> dict[str, np.ndarray]:
    """Divides each split into shards with nearly equal record counts, each a range of the split's sort keys.

    Returns the indices of each shard's samples by the shard's file name. An empty shard is omitted.
    """
    shards = {}
    for split, indices in _group_by_split(samples):
        shard_count = _choose_shard_count(samples.rows["size"][indices], storage_spec, settings)
        sort_keys = get_sort_keys(samples.rows, split)[indices]
        first_keys = np.sort(sort_keys)[np.arange(1, shard_count) * len(indices) // shard_count]
        shard_indices = np.searchsorted(first_keys, sort_keys, side="right").astype(np.min_scalar_type(shard_count))
        indices_by_shard = indices[np.argsort(shard_indices, kind="stable")]
        shard_ends = np.cumsum(np.bincount(shard_indices))
        for shard_index, members in enumerate(np.split(indices_by_shard, shard_ends[:-1])):
            if len(members):  # equal sort keys can leave a shard empty
                filename = naming.get_shard_filename(settings.name, naming.SPLITS[split], shard_index, shard_count)
                shards[filename] = members
    return shards


def _choose_shard_count(source_sizes: np.ndarray, storage_spec: StorageSpec, settings: Settings) -> int:
    """The default is a power of two, so that it divides evenly among the usual numbers of training hosts."""
    record_count = len(source_sizes)
    if settings.shards:
        return min(record_count, settings.shards)
    ideal_count = max(
        storage_spec.estimate_stored_sizes(source_sizes).sum() / _TARGET_SHARD_BYTES,
        source_sizes.sum() / _MAX_SOURCE_BYTES_PER_SHARD,
        record_count / _MAX_RECORDS_PER_SHARD,
        min(_PREFERRED_MIN_SHARD_COUNT, record_count / _MIN_RECORDS_PER_SHARD),
        1,
    )
    return min(record_count, 2 ** min(_MAX_SHARD_COUNT_LOG2, round(math.log2(ideal_count))))


def can_shards_occupy_workers(
    samples: SampleTable, storage_spec: StorageSpec, settings: Settings, worker_count: int
) -> bool:
    """Returns whether one task for each shard keeps `worker_count` workers busy until nearly the end of the run."""
    costs = storage_spec.estimate_costs(samples)
    worker_loads = [0.0] * worker_count  # a heap: each shard goes to the worker that is free first
    for _, indices in _group_by_split(samples):
        shard_count = _choose_shard_count(samples.rows["size"][indices], storage_spec, settings)
        shard_cost = float(costs[indices].sum()) / shard_count
        for _ in range(shard_count):
            heapq.heapreplace(worker_loads, worker_loads[0] + shard_cost)
    return max(worker_loads) <= _MAX_WORKER_IMBALANCE * sum(worker_loads) / worker_count

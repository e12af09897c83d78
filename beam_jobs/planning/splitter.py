"""Samples validation and test from train, and divides train into k folds, without data leakage.

Samples that must stay together are the connected components, found by union-find, of a graph whose edges join
identical files, near-duplicate images and samples with the same group name. Each component is one group of the
stratified group split in `partitioner`.

In an update, the previous dataset's records are pinned: they keep their split and fold, and their components follow
them. So are tombstones, the images that earlier updates removed, so that a removed test image cannot return in train.
"""

from dataclasses import dataclass

import numpy as np

from beam_jobs.planning.partitioner import PARTITION_INPUT_DTYPE, UNASSIGNED, PartitionSpec, assign_partitions
from beam_jobs.sample_table import TEST, TRAIN, VALIDATION
from beam_jobs.settings import Settings
from schemas import duplicates, naming
from schemas.duplicates import Edges
from schemas.errors import TfshardError
from schemas.ledger import NO_FOLD, Ledger

# A sample of the new dataset, or a tombstone.
_CANDIDATE_DTYPE = np.dtype(
    [
        ("source_hash", "u8"),
        ("image_hash", "u8"),  # 0 for an image that was rejected or not decoded
        ("group_hash", "u8"),  # 0 for a sample without a group name
        ("stratum", "i4"),
        ("split", "u1"),  # the source's split, unless `is_pinned`
        ("fold", "i1"),
        ("is_pinned", "?"),
        ("is_tombstone", "?"),
    ]
)
_SPLIT_BY_PARTITION = np.array([TEST, VALIDATION, TRAIN], np.uint8)  # train is last, as the default partition
_PARTITION_BY_SPLIT = np.argsort(_SPLIT_BY_PARTITION)


@dataclass(frozen=True, eq=False)
class SampledSplits:
    """The split index and the fold of each sample, with notes for the report."""

    splits: np.ndarray
    folds: np.ndarray
    notes: tuple[str, ...]


def get_sampled_splits(settings: Settings) -> dict[int, float]:
    """Returns the fraction of each split that is sampled from train, by split index."""
    fractions = {TEST: settings.test, VALIDATION: settings.validation}
    return {split: fraction for split, fraction in fractions.items() if fraction}


def get_pooled_splits(settings: Settings) -> list[int]:
    """Returns the splits whose records come from the source's train split: train and the sampled splits."""
    return [TRAIN, *get_sampled_splits(settings)]


def check_splits_can_be_sampled(source_splits: np.ndarray, settings: Settings) -> None:
    """Raises `TfshardError` if the options sample a split that the source already has."""
    for split in get_sampled_splits(settings):
        if (source_splits == split).any():
            name = naming.SPLITS[split]
            raise TfshardError(
                f"The source already has a {name} split, so none can be sampled from train. "
                f"Pass --{name} 0, or omit the source's split with --exclude.",
                "split_exists",
            )


def assign_splits(
    rows: np.ndarray,
    thumbnails: np.ndarray,
    is_pinned: np.ndarray,
    tombstones: Ledger | None,
    settings: Settings,
    has_classes: bool,
) -> SampledSplits:
    """Assigns each sample its final split and fold.

    Args:
        rows: One row for each sample, in the source's order, with its hashes, `stratum`, `split` and `fold`.
        thumbnails: The thumbnail of each sample, by which near-duplicates are found.
        is_pinned: Whether each sample keeps the `split` and `fold` of its row.
        tombstones: Removed images. They count toward no fraction, but pin their near-duplicates and groups.
        settings: Gives `validation`, `test` and `folds`.
        has_classes: Whether the strata are classes, each of which must keep a sample in train.
    """
    candidates = _build_candidates(rows, is_pinned, tombstones)
    if tombstones:
        thumbnails = np.concatenate([thumbnails, tombstones.thumbnails])
    duplicate_ids = duplicates.find_duplicate_groups(candidates["image_hash"], thumbnails)
    duplicate_ids = _merge_components(duplicate_ids, candidates["source_hash"])

    is_sample = ~candidates["is_tombstone"]
    partition_input = np.zeros(len(candidates), PARTITION_INPUT_DTYPE)
    partition_input["group_id"] = _merge_components(duplicate_ids, candidates["group_hash"])
    partition_input["stratum"] = candidates["stratum"]
    partition_input["source_hash"] = candidates["source_hash"]
    partition_input["is_counted"] = is_sample

    duplicate_keys = get_duplicate_keys(duplicate_ids, candidates["image_hash"])
    is_pooled_sample = is_sample & np.isin(candidates["split"], get_pooled_splits(settings))
    notes = _describe_groups(duplicate_keys[is_pooled_sample], "Near-duplicates")
    notes += _describe_groups(candidates["group_hash"][is_pooled_sample], "The records of a group")

    splits = candidates["split"].copy()
    if get_sampled_splits(settings):
        has_conflict = _find_label_conflicts(duplicate_ids, candidates["stratum"], is_pooled_sample)
        splits = _sample_splits(candidates, partition_input, has_conflict, settings, has_classes)
        _check_no_split_is_empty(splits[is_pooled_sample], candidates["stratum"][is_pooled_sample], settings)
        if conflict_count := len(np.unique(duplicate_ids[has_conflict & (splits == TRAIN)])):
            notes += (f"Images whose near-duplicates have another label stay in train: {conflict_count:,}",)

    folds = candidates["fold"].copy()
    is_train = splits == TRAIN
    folds[~is_train] = NO_FOLD  # The source may supply folds, and only train has them.
    if settings.folds:
        folds[is_train] = _assign_folds(partition_input[is_train], folds[is_train], settings.folds)

    splits = splits[is_sample]
    folds = folds[is_sample]
    notes += describe_leakage(duplicate_keys[is_sample], candidates["group_hash"][is_sample], splits, folds)
    return SampledSplits(splits, folds, notes)


def _build_candidates(rows: np.ndarray, is_pinned: np.ndarray, tombstones: Ledger | None) -> np.ndarray:
    """Returns an array of `_CANDIDATE_DTYPE` with the samples, followed by the tombstones."""
    tombstone_count = len(tombstones.entries) if tombstones else 0
    candidates = np.zeros(len(rows) + tombstone_count, _CANDIDATE_DTYPE)
    sample_rows = candidates[: len(rows)]
    tombstone_rows = candidates[len(rows) :]
    for column in ("source_hash", "image_hash", "group_hash", "split", "fold"):
        sample_rows[column] = rows[column]
        if tombstones:
            tombstone_rows[column] = tombstones.entries[column]
    sample_rows["stratum"] = rows["stratum"]
    sample_rows["is_pinned"] = is_pinned
    tombstone_rows["is_pinned"] = True
    tombstone_rows["is_tombstone"] = True
    return candidates


def _merge_components(component_ids: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Returns the component ids after joining all components that share a non-zero hash."""
    return duplicates.find_components(
        len(component_ids), Edges.from_components(component_ids), Edges.from_equal_values(hashes)
    )


def _sample_splits(
    candidates: np.ndarray, partition_input: np.ndarray, has_conflict: np.ndarray, settings: Settings, has_classes: bool
) -> np.ndarray:
    """Returns the split of each candidate. Those outside the pooled splits keep the source's."""
    splits = candidates["split"].copy()
    is_pooled = np.isin(splits, get_pooled_splits(settings))
    group_ids = partition_input["group_id"]
    is_group_pinned = np.isin(group_ids, group_ids[candidates["is_pinned"] & is_pooled])
    # An image with conflicting labels would distort evaluation, so it stays in train unless its group is pinned.
    keeps_split = candidates["is_pinned"] | (has_conflict & ~is_group_pinned)

    pooled_input = partition_input[is_pooled]
    pooled_input["partition"] = np.where(keeps_split, _PARTITION_BY_SPLIT[splits], UNASSIGNED)[is_pooled]
    fractions = (settings.test, settings.validation, 1 - settings.test - settings.validation)
    spec = PartitionSpec(fractions, has_default_partition=True, keeps_classes_in_default=has_classes)
    splits[is_pooled] = _SPLIT_BY_PARTITION[assign_partitions(pooled_input, spec)]
    return splits


def _check_no_split_is_empty(splits: np.ndarray, strata: np.ndarray, settings: Settings) -> None:
    for split, fraction in get_sampled_splits(settings).items():
        if not (splits == split).any():
            name = naming.SPLITS[split]
            raise TfshardError(
                f"--{name} {fraction} samples no image from {len(splits):,} train images in "
                f"{len(np.unique(strata)):,} classes, because near-duplicates and groups stay together. "
                f"Raise the fraction, or pass --{name} 0.",
                "empty_sampled_split",
            )


def _assign_folds(train_input: np.ndarray, existing_folds: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns the fold of each train candidate. Sets the `partition` column of `train_input`."""
    train_input["partition"] = np.where(existing_folds == NO_FOLD, UNASSIGNED, existing_folds)
    folds = assign_partitions(train_input, PartitionSpec.from_fold_count(fold_count))
    non_empty_count = len(np.unique(folds[train_input["is_counted"]]))
    if non_empty_count < fold_count:
        raise TfshardError(
            f"--folds {fold_count} is too many: train fills only {non_empty_count:,} folds, because near-duplicates "
            "and groups stay together. Pass a smaller number.",
            "too_many_folds",
        )
    return folds


def _find_label_conflicts(duplicate_ids: np.ndarray, strata: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Returns whether each included candidate has an included near-duplicate in another stratum."""
    has_conflict = np.zeros(len(duplicate_ids), bool)
    component_ids = _find_first_occurrences(duplicate_ids[is_included])
    has_conflict[is_included] = duplicates.find_leaking_samples(component_ids, strata[is_included])
    return has_conflict


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Returns, for each element, the index of the first element with the same value."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def get_duplicate_keys(duplicate_ids: np.ndarray, image_hashes: np.ndarray) -> np.ndarray:
    """Returns keys that are equal for near-duplicates, and 0 for the samples that have no stored image."""
    return np.where(image_hashes, duplicate_ids + 1, 0)


def _describe_groups(keys: np.ndarray, subject: str) -> tuple[str, ...]:
    """Returns a note that counts the samples that share a non-zero key, if any do."""
    _, group_sizes = np.unique(keys[keys != 0], return_counts=True)
    group_sizes = group_sizes[group_sizes > 1]
    if not len(group_sizes):
        return ()
    return (f"{subject} stay together: {group_sizes.sum():,} records in {len(group_sizes):,} groups",)


def describe_leakage(
    duplicate_keys: np.ndarray, group_hashes: np.ndarray, splits: np.ndarray, folds: np.ndarray
) -> tuple[str, ...]:
    """Returns notes that count the near-duplicates and groups that span several splits or folds.

    Sampling never causes that, but the source's splits or pinned records can. A key or hash of 0 is ignored.
    """
    notes = []
    for subject, keys in (("Images with near-duplicates", duplicate_keys), ("Groups with records", group_hashes)):
        has_key = keys != 0
        has_key_in_train = has_key & (splits == TRAIN)
        leak_counts = {
            "split": _count_leaking_keys(keys[has_key], splits[has_key]),
            "fold": _count_leaking_keys(keys[has_key_in_train], folds[has_key_in_train]),
        }
        notes += [
            f"{subject} in more than one {partition_kind}, as the source or an earlier run assigned them: {count:,}. "
            "This data leakage may inflate evaluation scores."
            for partition_kind, count in leak_counts.items()
            if count
        ]
    return tuple(notes)


def _count_leaking_keys(keys: np.ndarray, partitions: np.ndarray) -> int:
    """Returns the number of distinct keys that occur in more than one partition."""
    if not len(keys) or not np.ptp(partitions):
        return 0
    component_ids = _find_first_occurrences(keys)
    return len(np.unique(component_ids[duplicates.find_leaking_samples(component_ids, partitions)]))

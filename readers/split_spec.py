"""Resolves a split expression, such as `"train[:10%]+val"`, to ranges of records in shards."""

import itertools
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from readers.dataset import Dataset
from schemas.errors import UsageError, check_integer
from schemas.manifest import Shard

_SPLIT_ALIASES = {"val": "validation"}
_BOUND = r"-?\d+|-?\d+(?:\.\d+)?%"
_TERM = re.compile(rf"(?P<split>[^\[\]]*?)\s*(?:\[\s*(?P<start>{_BOUND})?\s*:\s*(?P<stop>{_BOUND})?\s*\])?")


class ShardSlice(NamedTuple):
    """Consecutive records of one shard."""

    shard: Shard
    indices: range  # within the shard


def select_records(dataset: Dataset, expression: str, fold: int | None = None) -> list[ShardSlice]:
    """Returns the records of each term of `expression` in turn, each in stored order.

    With `fold`, "validation" is that fold of the train split, and "train" is the other folds. A repeated term counts
    once. Raises `UsageError` if different terms overlap.
    """
    slices = [shard_slice for term in _parse_terms(expression) for shard_slice in _select_term(dataset, term, fold)]
    sorted_slices = sorted(slices, key=lambda shard_slice: (shard_slice.shard.name, shard_slice.indices.start))
    for first, second in itertools.pairwise(sorted_slices):
        if first.shard.name == second.shard.name and second.indices.start < first.indices.stop:
            message = f"The terms of split={expression!r} overlap, so some records would be read twice."
            raise UsageError(message, "overlapping_slices")
    return slices


def includes_train(expression: str) -> bool:
    """Returns whether a term is named "train". The shards cannot tell, because a validation fold is stored in train."""
    return any(term.partition("[")[0].strip() == "train" for term in _parse_terms(expression))


def count_records(slices: Sequence[ShardSlice]) -> int:
    return sum(len(shard_slice.indices) for shard_slice in slices)


def take_range(slices: Sequence[ShardSlice], indices: range) -> list[ShardSlice]:
    """Returns the records at `indices` of the concatenation of `slices`."""
    selected_slices = []
    offset = 0
    for shard, shard_indices in slices:
        start = max(0, indices.start - offset)
        stop = max(0, indices.stop - offset)
        if selected_indices := shard_indices[start:stop]:
            selected_slices.append(ShardSlice(shard, selected_indices))
        offset += len(shard_indices)
    return selected_slices


def _parse_terms(expression: str) -> list[str]:
    """Returns the distinct terms between the plus signs, in order."""
    return list(dict.fromkeys(term.strip() for term in str(expression).split("+")))


def _select_term(dataset: Dataset, term: str, fold: int | None) -> list[ShardSlice]:
    match = _TERM.fullmatch(term)
    if not match:
        message = f"split must be a name, or a slice such as 'train[:10%]' or 'train[100:200]', got {term!r}."
        raise UsageError(message, "invalid_split_expression")
    split = _SPLIT_ALIASES.get(match["split"], match["split"])
    slices = _select_split(dataset, split) if fold is None else _select_fold(dataset, split, fold)

    record_count = count_records(slices)
    start = _parse_bound(match["start"], record_count)
    stop = _parse_bound(match["stop"], record_count)
    indices = range(record_count)[start:stop]
    if not indices:
        raise UsageError(f"{term!r} selects none of the split's {record_count:,} records.", "empty_slice")
    return take_range(slices, indices)


def _select_split(dataset: Dataset, split: str) -> list[ShardSlice]:
    return [ShardSlice(shard, range(shard.count)) for shard in dataset.list_shards(split)]


def _select_fold(dataset: Dataset, split: str, fold: int) -> list[ShardSlice]:
    """Returns the records of `split` when `fold` is held out for validation."""
    fold_feature = dataset.manifest.fold
    if not fold_feature:
        message = f"{dataset.manifest.name} has no folds. Convert it again with --folds 5 --overwrite."
        raise UsageError(message, "no_folds")
    check_integer("fold", fold, 0, len(fold_feature.classes) - 1)
    if split not in ("train", "validation"):
        return _select_split(dataset, split)

    train_slices = _select_split(dataset, "train")
    fold_sizes = fold_feature.get_class_counts()["train"]
    fold_start = sum(fold_sizes[:fold])
    fold_stop = fold_start + fold_sizes[fold]
    if split == "validation":
        return take_range(train_slices, range(fold_start, fold_stop))
    earlier_folds = take_range(train_slices, range(fold_start))
    later_folds = take_range(train_slices, range(fold_stop, count_records(train_slices)))
    return earlier_folds + later_folds


def _parse_bound(bound: str | None, record_count: int) -> int | None:
    """Returns a slice bound as an index. A percentage is rounded, so that `[:10%]` and `[10%:]` meet exactly."""
    if bound is None:
        return None
    if not bound.endswith("%"):
        return int(bound)
    percent = Fraction(bound.removesuffix("%"))
    if abs(percent) > 100:
        raise UsageError(f"A slice bound must be from -100% to 100%, got {bound}.", "invalid_slice_bound")
    if percent < 0:
        percent += 100
    return round(record_count * percent / 100)

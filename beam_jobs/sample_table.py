"""`SampleTable`, which stands for the images between the pipeline's steps, and array helpers for its columns."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from schemas import naming
from schemas.features.base import Feature
from schemas.ledger import NO_FOLD

TRAIN, VALIDATION, TEST = range(len(naming.SPLITS))
NOT_CACHED = -1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio; ledgers store hashes made with it

ROW_DTYPE = np.dtype(
    [
        # Set by the Scan step
        ("split", "u1"),  # an index into `naming.SPLITS`
        ("size", "i8"),  # of the image in the source, in bytes
        ("id_hash", "u8"),  # a seeded hash of the id
        ("position", "u8"),  # the sample's index in the source's order
        ("group_hash", "u8"),  # a hash of its group's name, or 0 for no group
        ("version_hash", "u8"),  # changes whenever the image may have changed, as a file's modification time does
        ("file_index", "i4"),  # for a source of arrays or records, which of its files has the image
        ("offset", "i8"),  # and where in that file: a row of the array, or the byte at which the record starts
        # Set by the Plan step
        ("fold", "i1"),
        ("source_hash", "u8"),  # a seeded hash of the image's bytes in the source, or 0 if they were not read yet
        ("cache_file", "i4"),  # the plan's cache file that already has the stored image, or `NOT_CACHED`
        ("cache_entry", "i4"),  # the image's entry in that file's ledger
    ]
)


@dataclass(frozen=True, eq=False)
class SampleTable:
    """One row for each image, in NumPy arrays of equal length. It holds locations, never pixels."""

    ids: np.ndarray  # of str objects
    rows: np.ndarray  # of `ROW_DTYPE`
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # by the name of their feature

    @classmethod
    def from_ids(cls, ids: Sequence[str], **columns: Any) -> SampleTable:
        """Each of `columns` is a field of `ROW_DTYPE`, with one value for each id or one for all."""
        rows = np.zeros(len(ids), ROW_DTYPE)
        for name, values in {"fold": NO_FOLD, "cache_file": NOT_CACHED, **columns}.items():
            rows[name] = values
        return cls(np.array(ids, object), rows)

    @classmethod
    def concatenate_tables(cls, tables: Iterable[SampleTable]) -> SampleTable:
        tables = list(tables)
        return cls(
            ids=np.concatenate([table.ids for table in tables]),
            rows=concatenate_rows([table.rows for table in tables]),
            values={name: np.concatenate([table.values[name] for table in tables]) for name in tables[0].values},
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: slice | np.ndarray) -> SampleTable:
        rows = _view_as_bytes(self.rows)[selection].view(ROW_DTYPE)
        return SampleTable(self.ids[selection], rows, {name: values[selection] for name, values in self.values.items()})

    def with_columns(self, **columns: Any) -> SampleTable:
        """Returns a copy in which those fields of `ROW_DTYPE` have new values."""
        rows = _view_as_bytes(self.rows).copy().view(ROW_DTYPE)
        for name, values in columns.items():
            rows[name] = values
        return replace(self, rows=rows)

    def with_values(self, feature_name: str, values: np.ndarray) -> SampleTable:
        return replace(self, values={**self.values, feature_name: values})

    def get_stored_ids(self) -> list[str]:
        """Returns the ids as records store them, with the bytes of file names that are not UTF-8 escaped."""
        ids = self.ids.tolist()
        if "".join(ids).isascii():
            return ids
        return [id if id.isascii() else naming.escape_non_utf8(id) for id in ids]


def get_sort_keys(rows: np.ndarray, split: int) -> np.ndarray:
    """Returns the keys that order the records of `split`, across its shards and within them.

    Test keeps the source's order, so that predictions line up with it. The other splits are shuffled by their ids'
    hashes. If there are folds, they are stored one after another, and each is shuffled.
    """
    if split == TEST:
        return rows["position"]
    keys_by_fold = rows["fold"].astype(np.uint64) << 56 | rows["id_hash"] >> 8
    return np.where(rows["fold"] == NO_FOLD, rows["id_hash"], keys_by_fold)


def _view_as_bytes(rows: np.ndarray) -> np.ndarray:
    """NumPy copies a structured array field by field, but an array of opaque items in one pass."""
    return rows.view(f"V{rows.itemsize}")


def concatenate_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A faster `np.concatenate` for structured arrays of one dtype."""
    return np.concatenate([_view_as_bytes(array) for array in arrays]).view(arrays[0].dtype)


def split_by_cost(costs: np.ndarray, target_cost: int) -> Iterator[slice]:
    """Splits `costs` into contiguous, non-empty slices that each sum to about `target_cost`."""
    batch_indices = (np.cumsum(costs) - costs) // target_cost
    starts = np.flatnonzero(np.diff(batch_indices, prepend=-1)).tolist()
    return itertools.starmap(slice, itertools.pairwise([*starts, len(costs)]))


def hash_strings(texts: Iterable[str], seed: int = 0) -> np.ndarray:
    """Returns the 64-bit XXH3 hash of each text."""
    encoded_texts = map(str.encode, texts)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded_texts, itertools.repeat(seed), strict=False), np.uint64)


def combine_hashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns one 64-bit hash for each pair of hashes. The order of the two matters."""
    product = first * _HASH_MULTIPLIER
    return product ^ (product >> np.uint64(29)) ^ second


def hash_values(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Returns a hash of each sample's value of `feature`. Ledgers store it as the target hash, so it cannot change."""
    if values.dtype.kind not in "iuf":
        serialized_values = (feature.serialize_values(values[index : index + 1]) for index in range(len(values)))
        return np.fromiter(map(xxhash.xxh3_64_intdigest, serialized_values), np.uint64)
    bit_patterns = values.astype(np.float64).reshape(len(values), -1).view(np.uint64)
    return functools.reduce(combine_hashes, bit_patterns.T, np.ones(len(values), np.uint64))


class ValueIndex:
    """Looks up many values in an array at once, by binary search."""

    def __init__(self, values: np.ndarray) -> None:
        self._sort_order = np.argsort(values, kind="stable")
        self._sorted_values = values[self._sort_order]

    def find_indices(self, queries: np.ndarray) -> np.ndarray:
        """Returns the index of the first occurrence of each of `queries`, or -1 for one that does not occur."""
        if not len(self._sorted_values):
            return np.full(len(queries), -1)
        ranks = np.minimum(np.searchsorted(self._sorted_values, queries), len(self._sorted_values) - 1)
        return np.where(self._sorted_values[ranks] == queries, self._sort_order[ranks], -1)

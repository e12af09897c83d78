"""Finds each sample's hashes, thumbnail and cached image, in the Preprocess step's results and the previous dataset."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from beam_jobs.output.previous_dataset import CacheFile, PreviousDataset
from beam_jobs.planning.dataset_spec import StorageSpec
from beam_jobs.sample_table import ValueIndex
from schemas.images import thumbnail
from schemas.ledger import Ledger


class PreprocessResult(NamedTuple):
    cache_file: CacheFile | None  # None in a preview, which writes no image
    ledger: Ledger


class CacheIndex:
    """Fills in the columns `source_hash`, `image_hash`, `cache_file` and `cache_entry` of `rows`, in place."""

    def __init__(
        self,
        rows: np.ndarray,
        preprocess_results: Iterable[PreprocessResult],
        previous_dataset: PreviousDataset | None,
        storage_spec: StorageSpec,
    ) -> None:
        self.thumbnails = np.zeros((len(rows), thumbnail.LENGTH if storage_spec.needs_thumbnails else 0), np.uint8)
        self.cache_files: list[CacheFile] = []  # that the column `cache_file` indexes
        self._rows = rows

        id_index = None  # built only if there is a result, because that sorts all rows
        is_preprocessed = np.zeros(len(rows), bool)
        for cache_file, ledger in preprocess_results:
            id_index = id_index or ValueIndex(rows["id_hash"])
            row_indices = id_index.find_indices(ledger.entries["id_hash"])
            self._add_entries(row_indices, cache_file, ledger, np.arange(len(row_indices)))
            is_preprocessed[row_indices] = True
        if previous_dataset:
            self._add_previous_dataset(previous_dataset, storage_spec, is_preprocessed)

    def _add_previous_dataset(
        self, previous_dataset: PreviousDataset, storage_spec: StorageSpec, is_preprocessed: np.ndarray
    ) -> None:
        """Adds the files that are unchanged, and those that only have a new name or modification time."""
        rows = self._rows
        entry_indices = previous_dataset.find_unchanged_entries(rows, storage_spec.config_hash)
        usable_entries = np.flatnonzero(previous_dataset.has_config_hash(storage_spec.config_hash))
        if storage_spec.pixel_format.is_encoded and len(usable_entries):
            undecoded_rows = np.flatnonzero(is_preprocessed & (rows["image_hash"] == 0))
            source_index = ValueIndex(previous_dataset.entries["source_hash"][usable_entries])
            matches = source_index.find_indices(rows["source_hash"][undecoded_rows])
            entry_indices[undecoded_rows] = np.where(matches >= 0, usable_entries[matches], -1)

        rows_by_entry = np.argsort(entry_indices)
        shard_starts = np.searchsorted(entry_indices[rows_by_entry], previous_dataset.shard_offsets)
        for shard_index, cache_file in enumerate(previous_dataset.cache_files):
            row_indices = rows_by_entry[shard_starts[shard_index] : shard_starts[shard_index + 1]]
            if len(row_indices) and (ledger := cache_file.read_ledger()):
                ledger_indices = entry_indices[row_indices] - previous_dataset.shard_offsets[shard_index]
                self._add_entries(row_indices, cache_file, ledger, ledger_indices)

    def _add_entries(
        self, row_indices: np.ndarray, cache_file: CacheFile | None, ledger: Ledger, ledger_indices: np.ndarray
    ) -> None:
        for column in ("source_hash", "image_hash"):
            self._rows[column][row_indices] = ledger.entries[column][ledger_indices]
        if ledger.thumbnails.size:
            self.thumbnails[row_indices] = ledger.thumbnails[ledger_indices]
        if cache_file:
            self._rows["cache_file"][row_indices] = len(self.cache_files)
            self._rows["cache_entry"][row_indices] = ledger_indices
            self.cache_files.append(cache_file)

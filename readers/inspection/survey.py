"""Reads a bounded sample of a dataset's records for what the manifest lacks: histograms, statistics and duplicates."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import xxhash

from readers.dataset import Dataset
from readers.inspection.reports import (
    ChannelStatistics,
    DuplicateRecord,
    DuplicateSummary,
    HistogramBin,
    ImageSizeCount,
    ImageSizeStatistics,
    SurveyFindings,
)
from schemas import concurrency, duplicates, example, naming
from schemas.example import StoredRecord
from schemas.images import preprocess, thumbnail
from schemas.images.codecs import png
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_file
from schemas.ledger import Ledger
from schemas.manifest import Shard
from schemas.shard_io import ShardReader
from schemas.storage import files

MAX_READ_BYTES = 4 << 30
_PREFETCHED_BLOCKS_PER_CORE = 4

# The sample for the channel statistics
_MIN_DECODED_RECORDS = 8
_MAX_DECODED_RECORDS = 4000
_MAX_DECODED_VALUES = 200_000_000
_VALUES_PER_CHUNK = 2**18  # bounds the float64 copy of a large image

_HISTOGRAM_BIN_COUNT = 24
_COMMON_SIZE_COUNT = 5
_MAX_LISTED_GROUPS = 24
_MAX_LISTED_GROUP_MEMBERS = 6

_ROW_FIELDS = [
    ("image_hash", "u8"),
    ("shard_index", "i4"),
    ("record_index", "i4"),
    ("stratum", "i4"),  # see `Feature.get_strata`; negative without a target
    ("height", "i4"),
    ("width", "i4"),
]


class RecordLocation(NamedTuple):
    shard_index: int
    record_index: int  # within the shard


class DuplicateGroups(NamedTuple):
    """The groups of near-duplicates of one kind."""

    total_count: int
    examples: list[list[RecordLocation]]  # a few members of each of the first groups


class _ScannedRecords(NamedTuple):
    """Parallel arrays with one row for each record."""

    rows: np.ndarray
    thumbnails: np.ndarray


class DatasetSurvey:
    """A table with one row for each sampled record. The constructor reads about `MAX_READ_BYTES` at most."""

    def __init__(self, dataset: Dataset) -> None:
        self.manifest = dataset.manifest
        self.target = self.manifest.target
        self._regression_names = self.target.field_specs[0].value_names  # empty for other kinds of target
        self._row_dtype = np.dtype([*_ROW_FIELDS, ("regression_values", "f4", (len(self._regression_names),))])

        shards = [shard for split in self.manifest.splits for shard in dataset.list_shards(split)]
        self._readers = [ShardReader(dataset.directory, shard) for shard in shards]
        self._shard_split_indices = np.array([naming.SPLITS.index(shard.split) for shard in shards])
        self._rows, thumbnails = self._scan_shards(dataset.directory)
        group_ids = duplicates.find_duplicate_groups(self._rows["image_hash"], thumbnails)
        self.duplicate_groups = self._classify_duplicate_groups(group_ids)

    def read_record(self, location: RecordLocation) -> StoredRecord:
        return example.decode_record(self._readers[location.shard_index].read_record(location.record_index))

    def get_split(self, location: RecordLocation) -> str:
        return self._readers[location.shard_index].shard.split

    def select_examples(self, count_per_stratum: int) -> dict[int, list[RecordLocation]]:
        """Returns the first records of each stratum, in ascending order of the strata."""
        rows = self._rows[np.argsort(self._rows["stratum"], kind="stable")]
        strata, starts, counts = np.unique(rows["stratum"], return_index=True, return_counts=True)
        ends = starts + np.minimum(counts, count_per_stratum)
        return {
            stratum: _get_locations(rows[start:end])
            for stratum, start, end in zip(strata.tolist(), starts, ends, strict=True)
        }

    def compute_findings(self) -> SurveyFindings:
        regression_columns = zip(self._regression_names, self._rows["regression_values"].T, strict=True)
        return SurveyFindings(
            records_read=len(self._rows),
            sampled=len(self._rows) < sum(self.manifest.splits.values()),
            channels=self._compute_channel_statistics(),
            sizes=_compute_size_statistics(self._rows["height"], self._rows["width"]),
            numbers={name: _compute_regression_histogram(values) for name, values in regression_columns},
            duplicates={kind: self._summarize_duplicates(groups) for kind, groups in self.duplicate_groups.items()},
        )

    def _scan_shards(self, directory: str) -> _ScannedRecords:
        # Records are stored shuffled, so the first blocks of each shard are an unbiased sample.
        sampled_fraction = min(1, MAX_READ_BYTES / sum(reader.shard.size for reader in self._readers))
        blocks = []
        for shard_index, reader in enumerate(self._readers):
            ledger_thumbnails = _load_ledger_thumbnails(directory, reader.shard)
            sampled_block_count = math.ceil(sampled_fraction * (len(reader.block_boundaries) - 1))
            blocks += [(shard_index, block_index, ledger_thumbnails) for block_index in range(sampled_block_count)]
        max_pending = _PREFETCHED_BLOCKS_PER_CORE * concurrency.count_usable_cores()
        thread_pool = concurrency.get_thread_pool()
        scans = list(concurrency.map_ordered(thread_pool, lambda block: self._scan_block(*block), blocks, max_pending))
        return _ScannedRecords(
            rows=np.concatenate([scan.rows for scan in scans]),
            thumbnails=np.concatenate([scan.thumbnails for scan in scans]),
        )

    def _scan_block(self, shard_index: int, block_index: int, ledger_thumbnails: np.ndarray | None) -> _ScannedRecords:
        reader = self._readers[shard_index]
        records = [example.decode_record(payload) for payload in reader.read_block(block_index)]
        target_values = [self.target.decode_value(record) for record in records]

        rows = np.empty(len(records), self._row_dtype)
        # The height seeds the hash, because raw images of different shapes can have the same bytes.
        rows["image_hash"] = [xxhash.xxh3_64_intdigest(record.image, record.shape[0]) for record in records]
        rows["shard_index"] = shard_index
        rows["record_index"] = range(reader.block_boundaries[block_index], reader.block_boundaries[block_index + 1])
        rows["stratum"] = self.target.get_strata(target_values)
        rows["height"], rows["width"], _ = np.transpose([record.shape for record in records])
        if self._regression_names:
            rows["regression_values"] = target_values

        if ledger_thumbnails is not None:
            return _ScannedRecords(rows, ledger_thumbnails[rows["record_index"]])
        thumbnail_bytes = b"".join(map(self._compute_thumbnail, records))
        return _ScannedRecords(rows, np.frombuffer(thumbnail_bytes, np.uint8).reshape(-1, thumbnail.LENGTH))

    def _compute_thumbnail(self, record: StoredRecord) -> bytes:
        """Returns the thumbnail by which near-duplicates are compared."""
        is_jpeg = not self.manifest.raw and not record.image.startswith(png.SIGNATURE)
        if is_jpeg:  # `preprocess_file` decodes it at a reduced scale, which is faster
            image_options = ImageOptions(color="gray" if record.shape[2] == 1 else "rgb")
            return preprocess_file(record.image, image_options, with_thumbnail=True).thumbnail
        return thumbnail.compute_thumbnail(self._decode_image(record))

    def _decode_image(self, record: StoredRecord) -> np.ndarray:
        return preprocess.decode_stored_image(record.image, record.shape, self.manifest.raw_dtype)

    def _get_split_indices(self, rows: np.ndarray) -> np.ndarray:
        return self._shard_split_indices[rows["shard_index"]]

    def _classify_duplicate_groups(self, group_ids: np.ndarray) -> dict[str, DuplicateGroups]:
        """Returns the groups of each kind. A group can be both `across_splits` and `two_labels`."""
        order = np.argsort(group_ids, kind="stable")
        rows = self._rows[order]
        _, starts, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)

        split_indices = self._get_split_indices(rows)
        spans_splits = np.maximum.reduceat(split_indices, starts) > np.minimum.reduceat(split_indices, starts)
        # A record without a target conflicts with no other, so it must not count as its group's minimum.
        strata = rows["stratum"]
        labelled_strata = np.where(strata < 0, np.iinfo(strata.dtype).max, strata)
        spans_strata = np.maximum.reduceat(strata, starts) > np.minimum.reduceat(labelled_strata, starts)

        def collect_groups(is_selected: np.ndarray) -> DuplicateGroups:
            listed_indices = np.flatnonzero(is_selected)[:_MAX_LISTED_GROUPS]
            listed_groups = [rows[starts[index] : starts[index] + sizes[index]] for index in listed_indices]
            return DuplicateGroups(int(is_selected.sum()), [self._select_members(group) for group in listed_groups])

        return {
            "across_splits": collect_groups(spans_splits),
            "two_labels": collect_groups(spans_strata),
            "within_class": collect_groups((sizes > 1) & ~spans_splits & ~spans_strata),
        }

    def _select_members(self, group_rows: np.ndarray) -> list[RecordLocation]:
        """Returns a few members of a group, starting with one for each distinct pair of split and stratum."""
        pairs = np.stack([self._get_split_indices(group_rows), group_rows["stratum"]])
        _, distinct_indices = np.unique(pairs, axis=1, return_index=True)
        leading_indices = range(min(len(group_rows), _MAX_LISTED_GROUP_MEMBERS))
        indices = list(dict.fromkeys([*distinct_indices.tolist(), *leading_indices]))
        return _get_locations(group_rows[indices[:_MAX_LISTED_GROUP_MEMBERS]])

    def _summarize_duplicates(self, groups: DuplicateGroups) -> DuplicateSummary:
        def describe_member(location: RecordLocation) -> DuplicateRecord:
            record = self.read_record(location)
            (stratum,) = self.target.get_strata([self.target.decode_value(record)])
            return DuplicateRecord(id=record.id, split=self.get_split(location), label=int(stratum))

        examples = [[describe_member(location) for location in group] for group in groups.examples]
        return DuplicateSummary(groups=groups.total_count, examples=examples)

    def _compute_channel_statistics(self) -> ChannelStatistics:
        """Decodes a sample of the dataset's first split, which is normally train."""
        split_index = self._shard_split_indices[0]
        rows = self._rows[self._get_split_indices(self._rows) == split_index][:_MAX_DECODED_RECORDS]
        pixel_counts = rows["height"].astype(np.int64) * rows["width"]
        cumulative_value_counts = np.cumsum(pixel_counts) * self.manifest.largest_shape[2]
        rows = rows[: max(_MIN_DECODED_RECORDS, np.searchsorted(cumulative_value_counts, _MAX_DECODED_VALUES))]

        record_moments = concurrency.map_ordered(
            concurrency.get_thread_pool(),
            lambda location: _compute_moments(self._decode_image(self.read_record(location))),
            _get_locations(rows),
        )
        counts, sums, sums_of_squares = sum(record_moments, np.zeros((3, 1)))
        mean = sums / counts
        variance = np.maximum(sums_of_squares / counts - mean**2, 0)
        return ChannelStatistics(
            split=naming.SPLITS[split_index], records=len(rows), mean=mean.tolist(), std=np.sqrt(variance).tolist()
        )


def _load_ledger_thumbnails(directory: str, shard: Shard) -> np.ndarray | None:
    """Returns the thumbnail of each record that the conversion compared, or None if the ledger has none."""
    ledger_bytes = files.read_if_exists(files.join_path(directory, naming.get_ledger_filename(shard.name)))
    ledger = Ledger.from_bytes(ledger_bytes, shard.ledger_checksum)
    if ledger is None or not ledger.thumbnails.size:
        return None
    is_stored = ledger.entries["image_hash"] != 0  # a ledger also lists the rejected images
    return ledger.thumbnails[is_stored]


def _get_locations(rows: np.ndarray) -> list[RecordLocation]:
    return list(itertools.starmap(RecordLocation, rows[["shard_index", "record_index"]].tolist()))


def _compute_moments(image: np.ndarray) -> np.ndarray:
    """Returns three rows for an HWC image: the count, the sum and the sum of squares of each channel's values."""
    channel_count = image.shape[2]
    moments = np.zeros((3, channel_count))
    for chunk in np.array_split(image, image.size // _VALUES_PER_CHUNK + 1):
        planes = np.ascontiguousarray(chunk.reshape(-1, channel_count).T).astype(np.float64)
        moments[0] += planes.shape[1]
        moments[1] += planes.sum(axis=1)
        moments[2] += np.vecdot(planes, planes)
    return moments


def _compute_size_statistics(heights: np.ndarray, widths: np.ndarray) -> ImageSizeStatistics:
    size_counts = Counter(zip(heights.tolist(), widths.tolist(), strict=True))
    return ImageSizeStatistics(
        height=_compute_integer_histogram(heights),
        width=_compute_integer_histogram(widths),
        most_common=[
            ImageSizeCount(height=height, width=width, records=count)
            for (height, width), count in size_counts.most_common(_COMMON_SIZE_COUNT)
        ],
    )


def _create_bin(minimum: float, maximum: float, record_count: int) -> HistogramBin:
    return {"from": minimum, "to": maximum, "records": record_count}


def _compute_integer_histogram(values: np.ndarray) -> list[HistogramBin]:
    """Returns bins with inclusive bounds. All span equally many integers, or some would stand out for no reason."""
    minimum = int(values.min())
    bin_width = (int(values.max()) - minimum) // _HISTOGRAM_BIN_COUNT + 1
    counts = np.bincount((values - minimum) // bin_width).tolist()
    starts = itertools.count(minimum, bin_width)
    return [_create_bin(start, start + bin_width - 1, count) for start, count in zip(starts, counts, strict=False)]


def _compute_regression_histogram(values: np.ndarray) -> list[HistogramBin]:
    """Returns a histogram of the finite values, with integer bins if all of them are integers."""
    finite_values = values[np.isfinite(values)].astype(np.float64)
    if not len(finite_values):
        return []
    if np.array_equal(finite_values, finite_values.round()) and np.abs(finite_values).max() < 2**53:
        return _compute_integer_histogram(finite_values.astype(np.int64))
    if finite_values.min() == finite_values.max():
        constant = float(finite_values[0])
        return [_create_bin(constant, constant, len(finite_values))]
    counts, edges = np.histogram(finite_values, _HISTOGRAM_BIN_COUNT)
    return list(map(_create_bin, edges[:-1].tolist(), edges[1:].tolist(), counts.tolist(), strict=True))

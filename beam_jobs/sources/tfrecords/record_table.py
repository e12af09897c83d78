"""Scans TFRecord files into a table of each record's location and small values. Pixels stay in the files."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from beam_jobs.sample_table import SampleTable
from beam_jobs.sources.archive import check_expansion
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.image_field import describe_value, get_image_bytes
from beam_jobs.sources.tfrecords.metadata import ExpectedShard
from schemas import naming, record_files, tfrecord
from schemas.errors import RejectionCode, TfshardError
from schemas.example import Example
from schemas.hashing import Checksum
from schemas.images.geometry import Size
from schemas.manifest import Rejection
from schemas.storage import files

_MAX_INLINE_BYTES = 1024  # a longer value is replaced by a `ByteRange`
_REPLACE_ADVICE = "Download or write it again, or omit it with --exclude."

type Cell = tuple[Any, ...]  # one record's values under one key; empty if the record lacks the key

hash_bytes = xxhash.xxh3_64_intdigest


@dataclass(frozen=True)
class RecordFile:
    name: str  # its path within the source
    path: str  # where it is read
    size: int
    split: str
    download_url: str | None = None  # if set, the scan first copies the file from there to `path`

    def read_payloads(self) -> Iterator[bytes]:
        """Yields each record's payload after checking its CRC."""
        try:
            yield from record_files.read_payloads(self.path)
        except tfrecord.CorruptRecordError as error:
            raise TfshardError(f"{self.name} is damaged: {error}. {_REPLACE_ADVICE}", "damaged_tfrecord") from None

    def decompress_to(self, path: str) -> RecordFile:
        """Writes an uncompressed copy, in which records can be read in any order, and returns it."""
        with files.create_file(path, durable=False) as file:
            for payload in self.read_payloads():
                file.writelines(tfrecord.frame_record(payload))
                check_expansion(self.name, self.size, file.tell())
            return replace(self, path=path, size=file.tell())


def create_changed_file_error(name: str) -> TfshardError:
    return TfshardError(f"{name} was changed during the run. Run the command again.", "source_changed")


class ByteRange(NamedTuple):
    """Stands in a `Cell` for a value that stays in its file, such as a mask."""

    offset: int
    length: int
    content_hash: int


@dataclass(frozen=True)
class KeySelection:
    """Which keys a scan keeps."""

    image_key: str
    value_keys: frozenset[str]  # each becomes a column of the table
    by_reference_keys: frozenset[str]  # those of them whose bytes always become `ByteRange`s
    inline_keys: frozenset[str]  # and those whose bytes are kept at any length


@dataclass(frozen=True, eq=False)
class RecordTable:
    """One row for each record that has an image.

    A sample's id is `file#row`. Its `position` is its row in the table of all files, and `file_index`, `offset` and
    `size` locate its record.
    """

    samples: SampleTable
    columns: Mapping[str, list[Cell]]  # for the selected keys that any record has
    key_descriptions: keys.KeyDescriptions = field(default_factory=dict)  # for all keys
    rejected: Sequence[Rejection] = ()

    @classmethod
    def concatenate_tables(cls, tables: Sequence[RecordTable]) -> RecordTable:
        columns = {
            key: [cell for table in tables for cell in table.columns.get(key) or [()] * len(table.samples)]
            for key in dict.fromkeys(key for table in tables for key in table.columns)
        }
        descriptions = {key: text for table in reversed(tables) for key, text in table.key_descriptions.items()}
        rejected = [rejection for table in tables for rejection in table.rejected]
        samples = SampleTable.concatenate_tables(table.samples for table in tables)
        return cls(samples.with_columns(position=np.arange(len(samples))), columns, descriptions, rejected)

    def select_samples(self, samples: SampleTable) -> RecordTable:
        """Returns the rows of `samples`, which were selected from this table's, in their order."""
        rows = samples.rows["position"].tolist()
        columns = {key: [cells[row] for row in rows] for key, cells in self.columns.items()}
        return RecordTable(samples, columns, self.key_descriptions)

    def get_splits(self) -> list[str]:
        return [naming.SPLITS[split_index] for split_index in self.samples.rows["split"].tolist()]

    def find_present_keys(self, candidate_keys: Iterable[str]) -> list[str]:
        """Returns those of `candidate_keys` under which some record has a value."""
        return [key for key in dict.fromkeys(candidate_keys) if any(self.columns.get(key, ()))]

    def get_first_present_column(self, candidate_keys: Iterable[str]) -> list[Cell]:
        """Returns the column of the first of `candidate_keys` that has a value, or else empty cells."""
        present_keys = self.find_present_keys(candidate_keys)
        return self.columns[present_keys[0]] if present_keys else [()] * len(self.samples)

    def get_value_types(self, key: str) -> set[type]:
        """Returns which of int, float, bytes and `ByteRange` occur under `key`."""
        return {type(cell[0]) for cell in self.columns.get(key, ()) if cell}

    def are_one_to_one(self, first_key: str, second_key: str) -> bool:
        """Returns whether each value of one key always occurs with the same value of the other."""
        pairs = {pair for pair in zip(self.columns[first_key], self.columns[second_key], strict=True) if all(pair)}
        return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})

    def get_image_sizes(self) -> list[Size | None]:
        """Returns the height and width that each record states, or None where it states no valid ones."""
        heights = self.get_first_present_column(keys.HEIGHT_KEYS)
        widths = self.get_first_present_column(keys.WIDTH_KEYS)
        sizes = (height + width for height, width in zip(heights, widths, strict=True))
        return [
            size if len(size) == 2 and all(type(side) is int and side > 0 for side in size) else None for size in sizes
        ]

    def create_key_error(self, problem: str, remedy: str, code: str) -> TfshardError:
        return keys.create_key_error(problem, self.key_descriptions, remedy, code)


def format_value(value: Any) -> str:
    """Returns a value of a `Cell` as text. An integer has the same text whether it is an int, a float or bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


class _ColumnBuilder:
    """Collects the selected values of one file's records."""

    def __init__(self, selection: KeySelection) -> None:
        self._selection = selection
        self._columns: dict[str, list[Cell]] = {}
        self._interned_cells: dict[str, dict[Cell, Cell]] = {}  # by key; most values recur, so they share memory
        self._row_count = 0
        self.key_descriptions: dict[str, str] = {}

    def add_record(self, record: Example, payload: bytes, payload_offset: int) -> None:
        selection = self._selection
        for key in record:
            if key not in self.key_descriptions:
                self.key_descriptions[key] = describe_value(record, key)
            if key not in selection.value_keys:
                continue
            cell = tuple(record.get_values(key))
            if cell and type(cell[0]) is bytes and key not in selection.inline_keys:
                if key in selection.by_reference_keys or max(map(len, cell)) > _MAX_INLINE_BYTES:
                    cell = tuple(
                        ByteRange(payload_offset + payload.find(value), len(value), hash_bytes(value)) for value in cell
                    )
            column = self._columns.setdefault(key, [])
            column += itertools.repeat((), self._row_count - len(column))
            column.append(self._interned_cells.setdefault(key, {}).setdefault(cell, cell))
        self._row_count += 1

    def finish_columns(self) -> dict[str, list[Cell]]:
        for column in self._columns.values():
            column += itertools.repeat((), self._row_count - len(column))
        return self._columns


def scan_file(
    file: RecordFile, file_index: int, selection: KeySelection, expected: ExpectedShard | None
) -> RecordTable:
    """Reads `file` once, checking every record, and the whole against `expected` if its dataset describes it."""
    if file.download_url:
        files.copy_file(file.download_url, file.path)
    ids = []
    offsets = []
    sizes = []
    image_hashes = []
    rejected = []
    column_builder = _ColumnBuilder(selection)
    file_checksum = Checksum() if expected and expected.checksum else None
    next_offset = 0
    for row, payload in enumerate(file.read_payloads()):
        offset = next_offset
        next_offset += tfrecord.HEADER_BYTES + len(payload) + tfrecord.FOOTER_BYTES
        if file_checksum:
            file_checksum.update(b"".join(tfrecord.frame_record(payload)))
        record = Example.from_bytes(payload)
        image = get_image_bytes(record, selection.image_key) if record else None
        if not image:
            reason = f"has no image under {selection.image_key}" if record else "is no tf.train.Example"
            rejected.append(Rejection(naming.escape_non_utf8(f"{file.name}#{row}"), reason, RejectionCode.NOT_AN_IMAGE))
            continue
        column_builder.add_record(record, payload, offset + tfrecord.HEADER_BYTES)
        ids.append(f"{file.name}#{row}")
        offsets.append(offset)
        sizes.append(next_offset - offset)
        image_hashes.append(hash_bytes(image))

    if expected:
        _check_shard(file, expected, len(ids) + len(rejected), file_checksum.hexdigest() if file_checksum else None)
    samples = SampleTable.from_ids(
        ids,
        split=naming.SPLITS.index(file.split),
        size=sizes,
        version_hash=np.array(image_hashes, np.uint64),
        file_index=file_index,
        offset=offsets,
    )
    return RecordTable(samples, column_builder.finish_columns(), column_builder.key_descriptions, rejected)


def _check_shard(file: RecordFile, expected: ExpectedShard, record_count: int, checksum: str | None) -> None:
    if record_count != expected.record_count:
        difference = f"it has {record_count:,} records, not {expected.record_count:,}"
    elif checksum != expected.checksum:
        difference = "its checksum differs"
    else:
        return
    raise TfshardError(
        f"{file.name} is not the shard that its dataset lists: {difference}. {_REPLACE_ADVICE}", "unexpected_shard"
    )

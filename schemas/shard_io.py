"""Writes a shard and its index, and reads them with verification.

A *block* consists of the records that start within the same mebibyte of the file. The manifest has a checksum for each
block, so a reader can read blocks in any order and still verify every byte. TensorFlow has no op for that checksum, so
the manifest also has a *block sum* of each block's payloads, which needs only integer arithmetic.

`Shard.block_checksums` is 8 hex digits for each block's checksum, a space, and 16 hex digits for each block's sum.
Format 1 has no sums. The index file has one line for each record, with its byte offset and its size.
"""

import bisect
import io
import itertools
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from schemas import naming, tfrecord
from schemas.errors import DatasetError
from schemas.hashing import Checksum, compute_checksum
from schemas.manifest import Shard
from schemas.storage import files

BLOCK_BYTES = 1 << 20
REPAIR_ADVICE = "Run the same `tfshard convert` command again to repair it."
SUM_WORDS = 4093  # a prime, so that the same byte of equally sized records falls into different columns
_SUM_WEIGHTS = np.arange(1, 2 * SUM_WORDS, 2, dtype=np.int64)
_WORD_BYTES = 8
_BLOCK_CHECKSUM_DIGITS = 8
_WRITEBACK_INTERVAL_BYTES = 8 << 20
_REMOTE_READ_BYTES = 16 << 20


def compute_block_sum(words: Any, reduce_sum: Callable[[Any, int], Any]) -> Any:
    """Computes a block sum with NumPy or TensorFlow, whose int64 arithmetic wraps around in the same way.

    `words` are the block's concatenated payloads, padded with zeros, as int64 in rows of `SUM_WORDS`.
    `reduce_sum` is that library's function for summing along an axis.
    """
    column_sums = reduce_sum(words, 0)
    return reduce_sum((column_sums ^ (column_sums // 2**32)) * _SUM_WEIGHTS, 0)


def _encode_block_sum(payloads: list[memoryview]) -> bytes:
    padding = bytes(-sum(map(len, payloads)) % (_WORD_BYTES * SUM_WORDS))
    words = np.frombuffer(b"".join([*payloads, padding]), "<i8").reshape(-1, SUM_WORDS)
    return int(compute_block_sum(words, np.sum)).to_bytes(_WORD_BYTES, "little", signed=True)


def _find_block_boundaries(offsets: np.ndarray) -> list[int]:
    """Returns the index of each block's first record, then the record count. `offsets` includes the end offset."""
    block_indices = offsets[:-1] // BLOCK_BYTES
    first_records = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
    return [*first_records, len(block_indices)]


def _slice_payloads[Bytes: (bytes, memoryview)](records: Bytes, offsets: list[int]) -> list[Bytes]:
    """Strips the framing from concatenated records. `offsets` are relative to `records` and include the end offset."""
    return [
        records[start + tfrecord.HEADER_BYTES : end - tfrecord.FOOTER_BYTES]
        for start, end in itertools.pairwise(offsets)
    ]


def append_records(file: IO[bytes], records: bytes) -> None:
    """Writes `records`, and starts a writeback every few mebibytes so that the final fsync has little to wait for."""
    file.write(records)
    if file.tell() % _WRITEBACK_INTERVAL_BYTES < len(records):
        files.start_writeback(file)


class ShardWriter:
    """Appends framed records to a file, and computes the offsets and checksums for its index and the manifest."""

    def __init__(self, file: IO[bytes]) -> None:
        self.offsets = [0]  # the byte offset of each record, then the file size
        self._file = file
        self._file_checksum = Checksum()
        self._block_checksums: list[Checksum] = []  # including the current block's
        self._finished_block_sums: list[bytes] = []
        self._current_mebibyte = -1
        self._current_payloads: list[memoryview] = []

    def append_records(self, records: bytes, lengths: list[int]) -> None:
        """Appends concatenated records. `lengths` has the size of each."""
        append_records(self._file, records)
        self._file_checksum.update(records)
        base_offset = self.offsets.pop()
        offsets = list(itertools.accumulate(lengths, initial=base_offset))
        self.offsets += offsets
        for start, stop in itertools.pairwise(_find_block_boundaries(np.array(offsets))):
            start_offset = offsets[start]
            if start_offset // BLOCK_BYTES != self._current_mebibyte:
                self._start_block(start_offset // BLOCK_BYTES)
            data = memoryview(records)[start_offset - base_offset : offsets[stop] - base_offset]
            self._block_checksums[-1].update(data)
            relative_offsets = [offset - start_offset for offset in offsets[start : stop + 1]]
            self._current_payloads += _slice_payloads(data, relative_offsets)

    def _start_block(self, mebibyte: int) -> None:
        if self._current_payloads:
            self._finished_block_sums.append(_encode_block_sum(self._current_payloads))
        self._current_payloads = []
        self._current_mebibyte = mebibyte
        self._block_checksums.append(Checksum())

    def get_checksum(self) -> str:
        """Returns the value of `Shard.checksum`."""
        return self._file_checksum.hexdigest()

    def get_block_checksums(self) -> str:
        """Returns the value of `Shard.block_checksums`."""
        checksums = "".join(checksum.hexdigest()[:_BLOCK_CHECKSUM_DIGITS] for checksum in self._block_checksums)
        sums = b"".join(self._finished_block_sums)
        if self._current_payloads:
            sums += _encode_block_sum(self._current_payloads)
        return f"{checksums} {sums.hex()}"


def serialize_index(offsets: list[int]) -> bytes:
    """Returns the content of an index file for `ShardWriter.offsets`."""
    return "".join([f"{start} {end - start}\n" for start, end in itertools.pairwise(offsets)]).encode()


def is_intact(path: str, expected_checksum: str) -> bool:
    """Returns whether `path` is a file with that checksum."""
    file_info = files.stat_path(path)
    if not file_info or file_info.kind != "file":
        return False
    checksum = Checksum()
    chunk_size = _REMOTE_READ_BYTES if files.is_remote(path) else BLOCK_BYTES
    for offset in range(0, file_info.size, chunk_size):
        checksum.update(files.read_bytes(path, offset, chunk_size))
    return checksum.hexdigest() == expected_checksum


def _read_dataset_file(path: str, offset: int = 0, length: int | None = None) -> bytes:
    try:
        return files.read_bytes(path, offset, length)
    except FileNotFoundError:
        raise DatasetError(f"{path} is missing. {REPAIR_ADVICE}", "missing_file") from None


class ShardReader:
    """Reads verified payloads from one shard, and raises `DatasetError` if it differs from the manifest.

    It keeps no file open, so it can be pickled, inherited by a forked process and shared between threads.
    """

    def __init__(self, directory: str, shard: Shard) -> None:
        index_path = files.join_path(directory, naming.get_index_filename(shard.name))
        index_data = _read_dataset_file(index_path)
        if compute_checksum(index_data) != shard.index_checksum:
            raise DatasetError(f"{index_path} was changed or replaced. {REPAIR_ADVICE}", "damaged_index")
        self.shard = shard
        self.path = files.join_path(directory, shard.name)
        # The byte offset of each record, then the file size.
        self.offsets = np.append(np.array(index_data.split()[::2], np.int64), shard.size)
        # The index of each block's first record, then the record count.
        self.block_boundaries = _find_block_boundaries(self.offsets)
        # For each block that `read_record` has verified, the status that the file had then.
        self._verified_blocks: dict[int, files.FileInfo | None] = {}

    def _read_framed_records(self, start: int, stop: int) -> bytes:
        start_offset = int(self.offsets[start])
        length = int(self.offsets[stop]) - start_offset
        data = _read_dataset_file(self.path, start_offset, length)
        if len(data) < length:
            raise DatasetError(f"{self.path} is truncated or was replaced. {REPAIR_ADVICE}", "truncated_shard")
        return data

    def read_block(self, block_index: int) -> list[bytes]:
        """Returns the payloads of one block."""
        start, stop = self.block_boundaries[block_index : block_index + 2]
        data = self._read_framed_records(start, stop)
        first_digit = _BLOCK_CHECKSUM_DIGITS * block_index
        expected_checksum = self.shard.block_checksums[first_digit : first_digit + _BLOCK_CHECKSUM_DIGITS]
        if compute_checksum(data)[:_BLOCK_CHECKSUM_DIGITS] != expected_checksum:
            message = f"{self.path} was changed or replaced, within records {start} to {stop - 1}. {REPAIR_ADVICE}"
            raise DatasetError(message, "damaged_shard")
        return _slice_payloads(data, (self.offsets[start : stop + 1] - self.offsets[start]).tolist())

    def get_block_sums(self) -> list[int]:
        """Returns the expected sum of each block, or an empty list for a dataset of format 1."""
        hex_sums = self.shard.block_checksums.partition(" ")[2]
        return np.frombuffer(bytes.fromhex(hex_sums), "<i8").tolist()

    def read_record(self, record_index: int) -> bytes:
        """Returns one payload.

        The whole block is verified on its first access and after any change to the file. Otherwise only the record's
        CRCs are, which would not detect a different shard with valid records.
        """
        framed_record = self._read_framed_records(record_index, record_index + 1)
        block_index = bisect.bisect_right(self.block_boundaries, record_index) - 1
        file_info = files.stat_path(self.path)
        if block_index not in self._verified_blocks or self._verified_blocks[block_index] != file_info:
            payloads = self.read_block(block_index)
            self._verified_blocks[block_index] = file_info
            return payloads[record_index - self.block_boundaries[block_index]]
        try:
            offset = int(self.offsets[record_index])
            return next(tfrecord.read_payloads(io.BytesIO(framed_record).read, record_index, offset))
        except tfrecord.CorruptRecordError as error:
            message = f"{self.path} was changed or replaced: {error}. {REPAIR_ADVICE}"
            raise DatasetError(message, "damaged_shard") from None

    def find_blocks(self, records: range) -> Iterator[tuple[int, slice]]:
        """Yields the index of each block that overlaps `records`, and the overlap as a slice of its payloads."""
        for block_index, (block_start, block_stop) in enumerate(itertools.pairwise(self.block_boundaries)):
            start = max(records.start, block_start)
            stop = min(records.stop, block_stop)
            if start < stop:
                yield block_index, slice(start - block_start, stop - block_start)

    def read_payloads(self, records: range) -> Iterator[bytes]:
        for block_index, overlap in self.find_blocks(records):
            yield from self.read_block(block_index)[overlap]

    def __iter__(self) -> Iterator[bytes]:
        return self.read_payloads(range(self.shard.count))

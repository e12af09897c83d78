"""Writes and parses the framing of TFRecord files.

A record is the payload's length (8 bytes), the CRC of that length (4 bytes), the payload, and its CRC (4 bytes).
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from fastcrc.crc32 import iscsi as crc32c

HEADER_BYTES = 12
FOOTER_BYTES = 4
_MAX_PAYLOAD_BYTES = 2**31  # protobuf's limit
_CRC_MASK_DELTA = 0xA282EAD8
_LENGTH_STRUCT = struct.Struct("<Q")
_CRC_STRUCT = struct.Struct("<I")

type CorruptionCode = Literal["truncated", "damaged_length", "checksum_mismatch", "damaged_stream", "not_tfrecord"]


class CorruptRecordError(Exception):
    """A record cannot be read.

    `code` names the cause for programs, and `problem` describes it for users. `record` is the index of the record in
    its file, and `offset` is the position of its header in bytes.
    """

    def __init__(self, code: CorruptionCode, problem: str, record: int = 0, offset: int = 0) -> None:
        super().__init__(code, problem, record, offset)
        self.code = code
        self.problem = problem
        self.record = record
        self.offset = offset

    def __str__(self) -> str:
        return f"record {self.record} at offset {self.offset} {self.problem}"


def _compute_masked_crc(data: bytes) -> bytes:
    """Returns the CRC-32C of `data`, rotated and offset as the format requires."""
    crc = crc32c(data)
    return _CRC_STRUCT.pack((((crc >> 15) | (crc << 17)) + _CRC_MASK_DELTA) & 0xFFFFFFFF)


@functools.lru_cache(1024)
def _encode_header(payload_size: int) -> bytes:
    length = _LENGTH_STRUCT.pack(payload_size)
    return length + _compute_masked_crc(length)


def frame_record(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns the header, the payload and the footer separately, so that joining many records copies each only once."""
    return _encode_header(len(payload)), payload, _compute_masked_crc(payload)


def frame_records(payloads: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """Returns the concatenated records of `payloads`, and the size of each record."""
    records = b"".join(itertools.chain.from_iterable(map(frame_record, payloads)))
    return records, [HEADER_BYTES + len(payload) + FOOTER_BYTES for payload in payloads]


def is_header(data: bytes) -> bool:
    """Returns whether `data` starts with a length and its correct CRC."""
    length = data[: _LENGTH_STRUCT.size]
    return len(data) >= HEADER_BYTES and data[_LENGTH_STRUCT.size : HEADER_BYTES] == _compute_masked_crc(length)


def read_payloads(read: Callable[[int], bytes], record: int = 0, offset: int = 0) -> Iterator[bytes]:
    """Yields the payloads of a stream, and raises `CorruptRecordError` at the first record that fails a check.

    `record` and `offset` are the record index and the byte offset at which the stream starts in its file.
    """
    while header := read(HEADER_BYTES):
        if len(header) < HEADER_BYTES:
            raise CorruptRecordError("truncated", "is truncated", record, offset)
        (payload_size,) = _LENGTH_STRUCT.unpack_from(header)
        if header != _encode_header(payload_size) or payload_size > _MAX_PAYLOAD_BYTES:
            raise CorruptRecordError("damaged_length", "has a damaged length", record, offset)
        payload = read(payload_size)
        footer = read(FOOTER_BYTES)
        if len(footer) < FOOTER_BYTES:
            raise CorruptRecordError("truncated", "is truncated", record, offset)
        if footer != _compute_masked_crc(payload):
            raise CorruptRecordError("checksum_mismatch", "fails its checksum", record, offset)
        yield payload
        record += 1
        offset += HEADER_BYTES + payload_size + FOOTER_BYTES

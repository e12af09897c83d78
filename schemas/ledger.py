"""Reads and writes ledgers, which describe each image of a shard or cache file so that an update need not open it.

A ledger file is a checksum followed by the MessagePack map that it covers. Readers of records never need a ledger.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from schemas.hashing import CHECKSUM_DIGITS, compute_checksum
from schemas.images import thumbnail
from schemas.images.geometry import Geometry

NO_FOLD = -1
# One entry for each image. The order and the types of the fields are part of the format. An unknown hash is 0.
ENTRY_DTYPE = np.dtype(
    [
        ("id_hash", "<u8"),  # a seeded hash of the sample's id
        ("size", "<i8"),  # the size of the source file or array row, in bytes
        ("version_hash", "<u8"),  # a hash of metadata that changes whenever the source's content may have changed
        ("source_hash", "<u8"),  # a seeded hash of the source's content
        ("image_hash", "<u8"),  # a seeded hash of the stored image; 0 if the image was rejected
        ("target_hash", "<u8"),  # a hash of the target's value
        ("group_hash", "<u8"),  # a hash of the group's name
        ("offset", "<i8"),  # the byte offset of the stored image in the shard or cache file
        ("length", "<u4"),  # the size of the stored image in bytes; 0 if it cannot be copied from that file
        ("image_info", "<u4"),  # an index into `Ledger.image_infos`
        ("split", "u1"),  # an index into `naming.SPLITS`
        ("fold", "i1"),  # the fold index, or `NO_FOLD`
    ]
)


class ImageInfo(NamedTuple):
    """The metadata of a stored image. Images with equal metadata share one. It is stored as a list, in this order."""

    shape: tuple[int, int, int]  # height, width and channel count
    encoding: str
    geometry: Geometry  # the transform from the source image to the stored one
    changes: tuple[str, ...]  # the descriptions of what preprocessing changed
    value_range: tuple[float, float]  # the minimum and maximum pixel value


class _LedgerContent(msgspec.Struct):
    """The MessagePack map. Its keys are the attribute names, except where `name` gives another."""

    config_hash: str = msgspec.field(name="making")
    entries: bytes  # an array of `ENTRY_DTYPE`
    thumbnails: bytes = msgspec.field(name="likenesses")  # `thumbnail.LENGTH` bytes for each entry, or none at all
    encoded_ids: bytes = msgspec.field(name="ids")  # MessagePack of a list with each entry's id
    encoded_image_infos: bytes = msgspec.field(name="forms")  # MessagePack of a list of `ImageInfo`


@dataclass(frozen=True, eq=False)
class Ledger:
    """The entries of one shard or cache file. `ids` and `image_infos` are decoded lazily, since few steps need them."""

    config_hash: str  # a hash of everything except their sources that determines the stored images
    entries: np.ndarray  # of `ENTRY_DTYPE`
    thumbnails: np.ndarray  # one row for each entry; it has no columns if no thumbnails were computed
    _encoded_ids: bytes
    _encoded_image_infos: bytes

    @classmethod
    def from_entries(
        cls,
        config_hash: str,
        entries: np.ndarray,
        thumbnails: bytes,
        ids: Sequence[str],
        image_infos: Sequence[Any] = (),
    ) -> Ledger:
        """`thumbnails` are concatenated. `image_infos` may be plain tuples with the fields of `ImageInfo`."""
        thumbnail_rows = _to_thumbnail_rows(thumbnails, len(entries))
        encoded_ids = msgspec.msgpack.encode(ids)
        return cls(config_hash, entries, thumbnail_rows, encoded_ids, msgspec.msgpack.encode(image_infos))

    @functools.cached_property
    def ids(self) -> list[str]:
        return msgspec.msgpack.decode(self._encoded_ids)

    @functools.cached_property
    def image_infos(self) -> list[ImageInfo]:
        return [_parse_image_info(*fields) for fields in msgspec.msgpack.decode(self._encoded_image_infos)]

    def to_bytes(self) -> bytes:
        content = _LedgerContent(
            self.config_hash,
            self.entries.tobytes(),
            self.thumbnails.tobytes(),
            self._encoded_ids,
            self._encoded_image_infos,
        )
        body = msgspec.msgpack.encode(content)
        return compute_checksum(body).encode() + body

    @classmethod
    def from_bytes(cls, data: bytes | None, expected_checksum: str | None = None) -> Ledger | None:
        """Returns None if `data` is missing or damaged, or if the whole of it does not have `expected_checksum`."""
        if not data:
            return None
        body = memoryview(data)[CHECKSUM_DIGITS:]
        if not data.startswith(compute_checksum(body).encode()):
            return None
        if expected_checksum is not None and compute_checksum(data) != expected_checksum:
            return None
        try:
            content = msgspec.msgpack.decode(body, type=_LedgerContent)
            entries = np.frombuffer(content.entries, ENTRY_DTYPE)
            thumbnail_rows = _to_thumbnail_rows(content.thumbnails, len(entries))
        except ValueError, msgspec.DecodeError:
            return None
        return cls(content.config_hash, entries, thumbnail_rows, content.encoded_ids, content.encoded_image_infos)


def _to_thumbnail_rows(thumbnails: bytes, row_count: int) -> np.ndarray:
    return np.frombuffer(thumbnails, np.uint8).reshape(row_count, thumbnail.LENGTH if thumbnails else 0)


def _parse_image_info(shape: Any, encoding: str, geometry: Any, changes: Any, value_range: Any) -> ImageInfo:
    """Converts lists to tuples. A typed decode would turn integers into floats, and so change the manifest's text."""
    geometry_fields: list[Any] = [tuple(value) if isinstance(value, list) else value for value in geometry]
    return ImageInfo(tuple(shape), encoding, Geometry(*geometry_fields), tuple(changes), tuple(value_range))

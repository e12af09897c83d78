"""Finds, recognizes and reads the TFRecord files of any tool: plain, GZIP or ZLIB, local or in an object store."""

import fnmatch
import glob
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from schemas import tfrecord
from schemas.storage import files

HEAD_BYTES = 1024  # the start of a file that suffices to recognize it, called `head` below
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB_WBITS = 32 + zlib.MAX_WBITS  # makes zlib detect which of the two headers a stream has
_COMPRESSED_CHUNK_BYTES = 64 << 10
_TFRECORD_FILENAME = re.compile(
    r".*\.(tfrecords?|tfrecs?|records?)([-._]\d+(-of-\d+)?)?(\.(gz|gzip|z|zz|zlib))?", re.IGNORECASE | re.DOTALL
)


def has_tfrecord_name(name: str) -> bool:
    """Returns whether `name` has a TFRecord extension. Such a file is damaged if it does not start with a record."""
    return _TFRECORD_FILENAME.fullmatch(name) is not None


def is_compressed(head: bytes) -> bool:
    """Returns whether a file starts with a GZIP or ZLIB header. A plain record's length can resemble either."""
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0  # RFC 1950
    return (is_zlib or head.startswith(_GZIP_MAGIC)) and not tfrecord.is_header(head)


def starts_with_record(head: bytes) -> bool:
    """Returns whether a file starts with a record header, after decompression if it is compressed."""
    if not is_compressed(head):
        return tfrecord.is_header(head)
    try:
        return tfrecord.is_header(zlib.decompressobj(_GZIP_OR_ZLIB_WBITS).decompress(head, tfrecord.HEADER_BYTES))
    except zlib.error:
        return False


class _DecompressingReader(io.RawIOBase):
    """Decompresses GZIP or ZLIB. Concatenated streams are read as one."""

    def __init__(self, compressed_file: IO[bytes]) -> None:
        self._compressed_file = compressed_file
        self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            is_end_of_stream = self._decompressor.eof
            pending_input = self._decompressor.unused_data if is_end_of_stream else self._decompressor.unconsumed_tail
            compressed_data = pending_input or self._compressed_file.read(_COMPRESSED_CHUNK_BYTES)
            if is_end_of_stream:
                if not compressed_data:
                    return 0
                self._decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
            if data := self._decompressor.decompress(compressed_data, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed_data and not self._decompressor.eof:
                raise zlib.error("it is truncated")


def read_payloads(path: str) -> Iterator[bytes]:
    """Yields the payloads of a file. The offset of a `CorruptRecordError` counts decompressed bytes."""
    record_index = 0
    offset = 0
    with files.open_read(path) as file:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        stream = io.BufferedReader(_DecompressingReader(file)) if is_compressed(head) else file
        try:
            for payload in tfrecord.read_payloads(stream.read):
                yield payload
                record_index += 1
                offset += tfrecord.HEADER_BYTES + len(payload) + tfrecord.FOOTER_BYTES
        except zlib.error as error:
            problem = f"is in a damaged gzip or zlib stream ({error})"
            raise tfrecord.CorruptRecordError("damaged_stream", problem, record_index, offset) from None
        except tfrecord.CorruptRecordError:
            if starts_with_record(head):
                raise
            problem = "does not start a TFRecord file, plain or compressed"
            raise tfrecord.CorruptRecordError("not_tfrecord", problem) from None


def get_pattern_root(pattern: str) -> str:
    """Returns the directory above the first wildcard of a glob pattern."""
    literal_prefix = re.split(r"[*?\[]", pattern.replace(os.sep, "/"))[0]
    return literal_prefix.rpartition("/")[0] or "/"


def matches_pattern(name: str, component: str) -> bool:
    """Returns whether `name` matches one path component of a glob pattern.

    As in a shell, a wildcard does not match a leading dot. A name that contains brackets also matches itself.
    """
    if name == component:
        return True
    return fnmatch.fnmatchcase(name, component) and (component.startswith(".") or not name.startswith("."))


def find_matching_files(pattern: str) -> list[files.FileInfo]:
    """Returns the files that a glob pattern matches, sorted and named by their paths relative to `get_pattern_root`.

    `**` matches any number of directories. A pattern without wildcards matches nothing.
    """
    if not glob.has_magic(pattern):
        return []
    root = get_pattern_root(pattern)
    components = pattern.replace(os.sep, "/")[len(root) :].strip("/").split("/")
    return sorted(set(_expand_pattern(root, "", components)))


def _expand_pattern(root: str, prefix: str, components: list[str]) -> Iterator[files.FileInfo]:
    """Yields the files below `root/prefix` that match `components`. `prefix` is empty or ends with a slash."""
    component, *remaining_components = components
    is_recursive = component == "**"
    if is_recursive:
        yield from _expand_pattern(root, prefix, remaining_components or ["*"])
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in files.scan_directory(files.join_path(root, prefix.rstrip("/"))):
            if not matches_pattern(entry.name, component):
                continue
            if entry.kind == "file" and not remaining_components:
                yield entry._replace(name=prefix + entry.name)
            elif entry.kind == "directory":
                if is_recursive and not entry.is_link:  # a link could form a cycle
                    yield from _expand_pattern(root, f"{prefix}{entry.name}/", components)
                elif not is_recursive and remaining_components:
                    yield from _expand_pattern(root, f"{prefix}{entry.name}/", remaining_components)

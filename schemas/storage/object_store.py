"""Presents the objects in S3 and Google Cloud Storage as files in directories.

As on a disk, consecutive slashes count as one, so the key `data//cat/1.jpg` is the file `data/cat/1.jpg`. The URLs that
denote the same path in this way are its *aliases*.
"""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from schemas.errors import UsageError
from schemas.storage.client import (
    BACKENDS,
    ObjectInfo,
    ObjectPage,
    Request,
    make_not_found_error,
    parse_url,
    send_request,
)

_STREAM_BUFFER_BYTES = 8 << 20
# For a directory's URL, the prefixes with extra trailing slashes under which this process has seen objects.
_extra_prefixes: dict[str, set[str]] = {}


def check_url(url: str) -> None:
    """Raises `UsageError` for an unknown scheme or embedded credentials, without quoting a URL that may be secret."""
    scheme, bucket, _ = parse_url(url)
    if scheme not in BACKENDS:
        message = f"{scheme}:// is not a file system that tfshard reads. Give a local path, gs:// or s3://."
        raise UsageError(message, "unsupported_url_scheme")
    if "@" in bucket or ":" in bucket or "Signature=" in url:
        message = f"A {scheme}:// URL must not contain credentials. Set them in the environment instead."
        raise UsageError(message, "credentials_in_url")


def _is_bucket(url: str) -> bool:
    return url.count("/") == 2


def _get_parent(url: str) -> str:
    return url.rpartition("/")[0]


def _get_aliases(url: str) -> list[str]:
    """Returns the known aliases of a file or directory, shortest first."""
    if _is_bucket(url) or not _extra_prefixes:
        return [url]
    directory, _, name = url.rpartition("/")
    return [prefix + name for prefix in _get_prefixes(directory)]


def _get_prefixes(directory: str) -> list[str]:
    """Returns the known prefixes of the objects in `directory`, shortest first. Each ends with a slash."""
    prefixes = {f"{alias}/" for alias in _get_aliases(directory)} | _extra_prefixes.get(directory, set())
    return sorted(prefixes, key=lambda prefix: (len(prefix), prefix))


def _iterate_prefixes(directory: str) -> Iterator[str]:
    """Yields the prefixes of `directory`, including those that are registered during the iteration."""
    visited_prefixes: set[str] = set()
    while remaining_prefixes := [prefix for prefix in _get_prefixes(directory) if prefix not in visited_prefixes]:
        visited_prefixes.add(remaining_prefixes[0])
        yield remaining_prefixes[0]


def _register_prefix(directory: str, prefix: str) -> None:
    _extra_prefixes.setdefault(directory, set()).add(prefix)


def _discover_prefixes(directory: str) -> None:
    """Registers the extra prefixes of `directory` and its ancestors, for a process that has not scanned them."""
    if not _is_bucket(directory):
        _discover_prefixes(_get_parent(directory))
    for prefix in _iterate_prefixes(directory):
        with suppress(PermissionError, FileNotFoundError):
            if any(_list_prefix(f"{prefix}/")):
                _register_prefix(directory, f"{prefix}/")


def _request_page(prefix: str, page_token: str | None) -> ObjectPage:
    return send_request(prefix, lambda client, bucket, key: client.list_objects(bucket, key, page_token))


def _list_prefix(prefix: str) -> Iterator[ObjectInfo]:
    """Yields the objects and directories under the URL `prefix`, with names that are relative to it."""
    key_prefix_length = len(parse_url(prefix).key)
    page_token = None
    while True:
        items, page_token = _request_page(prefix, page_token)
        for item in items:
            yield item._replace(name=item.name[key_prefix_length:])
        if not page_token:
            return


def list_directory(directory: str) -> Iterator[ObjectInfo]:
    """Yields the entries of `directory`. A name is yielded once for each alias, and reads use the first."""
    for prefix in _iterate_prefixes(directory):
        for item in _list_prefix(prefix):
            if item.name == "/":
                _register_prefix(directory, f"{prefix}/")
            elif item.name:  # an empty name is the placeholder object that web consoles create for a directory
                yield item


def _is_absent(url: str) -> bool:
    """Returns whether list requests show that no object has this URL, although access to it was denied.

    Credentials that are limited to a directory are denied access to a missing key, and to the directory's own name.
    """
    with suppress(PermissionError):
        key = parse_url(url).key
        return all(item.name != key for item in _request_page(url, None).items)
    with suppress(PermissionError):
        next(_list_prefix(f"{url}/"), None)
        return True
    return False


def _request_object[Result](
    url: str, request: Request[Result], should_exist: bool = False, is_write: bool = False
) -> Result:
    """Sends `request` for the first alias of `url` that exists, or raises `FileNotFoundError`.

    If `should_exist` is set and no known alias exists, further requests search for unknown aliases.
    """
    if _is_bucket(url):
        raise make_not_found_error(url)
    for alias in _get_aliases(url):
        try:
            return send_request(alias, request, is_write)
        except FileNotFoundError:
            continue
        except PermissionError:
            if not _is_absent(alias):
                raise
    if should_exist:
        _discover_prefixes(_get_parent(url))
        if len(_get_aliases(url)) > 1:
            return _request_object(url, request)
    raise make_not_found_error(url)


def stat_object(url: str, should_exist: bool = False) -> ObjectInfo:
    return _request_object(url, lambda client, bucket, key: client.stat_object(bucket, key), should_exist)


def read_object(url: str, offset: int = 0, length: int | None = None, should_exist: bool = True) -> bytes:
    """Reads at most `length` bytes. As with a file, reading beyond the end returns no bytes."""
    if length == 0:  # an HTTP range cannot be empty
        return b""
    last_byte = None if length is None else offset + length - 1
    try:
        return _request_object(
            url, lambda client, bucket, key: client.read_object(bucket, key, offset, last_byte), should_exist
        )
    except EOFError:
        return b""


class _ObjectReader(io.RawIOBase):
    """A seekable stream that reads an object with range requests."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._size = stat_object(url, should_exist=True).size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = read_object(self._url, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_object(url: str) -> IO[bytes]:
    return io.BufferedReader(_ObjectReader(url), _STREAM_BUFFER_BYTES)


def download_object(url: str, file: IO[bytes]) -> None:
    _request_object(url, lambda client, bucket, key: client.download_object(bucket, key, file), should_exist=True)


def upload_object(url: str, file: IO[bytes]) -> None:
    send_request(url, lambda client, bucket, key: client.upload_object(bucket, key, file), is_write=True)


def move_object(url: str, target_url: str) -> None:
    """Both URLs must be in the same bucket."""
    new_key = parse_url(target_url).key
    _request_object(url, lambda client, bucket, key: client.move_object(bucket, key, new_key), is_write=True)


def delete_object(url: str) -> None:
    _request_object(url, lambda client, bucket, key: client.delete_object(bucket, key), is_write=True)

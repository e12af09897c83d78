"""Finds a pinned file in the local caches, or downloads it. A file is used only if its SHA-256 matches the pin."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from io import BufferedIOBase, BufferedRandom
from typing import IO

from schemas import naming
from schemas.errors import TfshardError
from schemas.storage import files

TIMEOUT_SECONDS = 8
MAX_OUTAGE_SECONDS = 60  # how long a download is retried after it last made progress
INITIAL_BACKOFF_SECONDS = 0.25
_READ_BYTES = 1 << 20
_MAX_UNPINNED_BYTES = 1 << 30  # limits a download whose size is not pinned
# Keras saves `cifar-10-python.tar.gz` as `cifar-10-batches-py-target_archive`, so only a name's prefix is reliable.
_NAME_PREFIX_LENGTH = 9

_sha256_cache: dict[tuple[str, str], str] = {}  # by path and file version


@dataclass(frozen=True)
class PinnedFile:
    """A file at a URL, with its expected content."""

    url: str
    size: int | None  # in bytes, if known
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class DownloadError(TfshardError):
    def __init__(self, pinned_file: PinnedFile, cause: object) -> None:
        super().__init__(f"{pinned_file.url} could not be downloaded: {cause}.", "download_failed")


def get_download_directory() -> str:
    """Returns the directory for downloads, which is local even if the data root is remote."""
    data_root = naming.get_data_root()
    if files.is_remote(data_root):
        data_root = files.get_absolute_path("~/tfshard_data")
    return files.join_path(data_root, "downloads")


def find_cached_file(pinned_file: PinnedFile) -> str | None:
    """Returns the path of a valid copy in the downloads of tfshard, Keras or TFDS, where it may have another name."""
    name_prefix = pinned_file.name[:_NAME_PREFIX_LENGTH]
    for path, entry in _list_cached_files():
        may_match = entry.name.startswith(name_prefix) if pinned_file.size is None else entry.size == pinned_file.size
        if not may_match:
            continue
        cache_key = (path, entry.version)
        if cache_key not in _sha256_cache:
            with open(path, "rb") as file:
                _sha256_cache[cache_key] = _compute_sha256(file)
        if _sha256_cache[cache_key] == pinned_file.sha256:
            return path
    return None


def fetch_file(pinned_file: PinnedFile, quiet: bool) -> str:
    """Returns the path of a valid local copy, which is downloaded unless it is cached.

    A failed download raises `DownloadError` and leaves a partial file, from which the next call resumes.
    """
    if cached_path := find_cached_file(pinned_file):
        return cached_path
    directory = get_download_directory()
    final_path = files.join_path(directory, pinned_file.name)
    partial_path = files.join_path(directory, f".{pinned_file.sha256[:16]}.partial")
    os.makedirs(directory, exist_ok=True)
    try:
        # Without append mode, concurrent runs write the same bytes at the same offsets.
        descriptor = os.open(partial_path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        with open(descriptor, "r+b") as file:
            _download_and_verify(pinned_file, file, quiet)
    except DownloadError:
        with suppress(OSError):
            if not os.path.getsize(partial_path):
                os.remove(partial_path)
        raise
    with suppress(FileNotFoundError):  # a concurrent run has already renamed it
        os.replace(partial_path, final_path)
    return final_path


def _list_cached_files() -> Iterator[tuple[str, files.FileInfo]]:
    """Yields the path and metadata of each file in the cache directories and their direct subdirectories."""
    keras_home = files.get_absolute_path(os.environ.get("KERAS_HOME") or "~/.keras")
    tfds_home = os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    roots = (get_download_directory(), files.join_path(keras_home, "datasets"), files.join_path(tfds_home, "downloads"))
    queue = [(root, True) for root in roots if not files.is_remote(root)]
    for directory, is_root in queue:
        with suppress(OSError):  # another tool's cache may be missing or unreadable
            for entry in files.scan_directory(directory):
                path = files.join_path(directory, entry.name)
                if entry.kind == "file":
                    yield path, entry
                elif entry.kind == "directory" and is_root:
                    queue.append((path, False))


def _compute_sha256(file: BufferedIOBase) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def _download_and_verify(pinned_file: PinnedFile, file: BufferedRandom, quiet: bool) -> None:
    """Resumes at the end of `file`. If the hash is then wrong, the old part may be at fault, so it restarts once."""
    resume_offset = file.seek(0, os.SEEK_END)
    start_offsets = [resume_offset, 0] if resume_offset else [0]
    for start_offset in start_offsets:
        file.seek(start_offset)
        _download_with_retries(pinned_file, file, quiet)
        size = file.truncate()
        file.seek(0)
        if _compute_sha256(file) == pinned_file.sha256:
            return
    file.truncate(0)
    raise DownloadError(pinned_file, f"the {size:,} bytes received do not have the pinned SHA-256")


def _download_with_retries(pinned_file: PinnedFile, file: IO[bytes], quiet: bool) -> None:
    """Downloads from the position of `file` to the end, and retries transient errors with exponential backoff."""
    from http.client import HTTPException
    from urllib.error import HTTPError, URLError

    start_offset = file.tell()
    max_offset = start_offset
    deadline = time.monotonic() + TIMEOUT_SECONDS
    backoff_seconds = INITIAL_BACKOFF_SECONDS
    while True:
        try:
            _download_remainder(pinned_file, file, quiet)
            return
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError):
                if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return  # the file is already complete
                is_transient = (
                    error.code in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or error.code >= 500
                )
            else:
                # A host that was never reached is not retried.
                is_transient = max_offset > start_offset or not isinstance(error, URLError)
            if file.tell() > max_offset:
                max_offset = file.tell()
                deadline = time.monotonic() + MAX_OUTAGE_SECONDS
                backoff_seconds = INITIAL_BACKOFF_SECONDS
            if not is_transient or time.monotonic() + backoff_seconds > deadline:
                raise DownloadError(pinned_file, getattr(error, "reason", error)) from None
        time.sleep(backoff_seconds)
        backoff_seconds *= 2


def _download_remainder(pinned_file: PinnedFile, file: IO[bytes], quiet: bool) -> None:
    """Makes one request for the bytes from the position of `file` to the end, and writes them to `file`."""
    from urllib.request import Request, urlopen

    from beam_jobs import progress_bars  # imported late because worker processes do not need it

    headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    with urlopen(Request(pinned_file.url, headers=headers), timeout=TIMEOUT_SECONDS) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            file.seek(0)  # the server sends the whole file
        total_size = pinned_file.size or file.tell() + (response.length or 0)
        max_size = pinned_file.size or _MAX_UNPINNED_BYTES
        with progress_bars.create_progress_bar(f"Downloading {pinned_file.name}:", total_size, "bytes", quiet) as bar:
            bar.update(file.tell())
            while file.tell() <= max_size and (data := response.read1(_READ_BYTES)):
                bar.update(file.write(data))
        # `response.length` counts the announced bytes that have not arrived.
        if file.tell() < total_size and response.length != 0:
            raise ConnectionError(f"the connection closed after {file.tell():,} of {total_size:,} bytes")

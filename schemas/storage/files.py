"""File operations that work alike on local paths and on `gs://` and `s3://` URLs.

Paths are always literal, never glob patterns, and every I/O failure is an `OSError` that names the path.
"""

import atexit
import errno
import functools
import os
import shutil
import stat
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import IO, Literal, NamedTuple

from schemas import concurrency
from schemas.storage import client, object_store

_PREFETCH_BYTES = 16 << 20
_COPY_BUFFER_BYTES = 1 << 20
_READ_ONLY_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_FSYNC_UNSUPPORTED_ERRNOS = {
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
}
_download_lock = threading.Lock()

# The kinds other than "file" and "directory" can become keys of a report's `ignored`, so their text must not change.
type FileKind = Literal["file", "directory", "broken link", "second key that differs only by //", "other"]


class FileInfo(NamedTuple):
    """A directory entry. For a symbolic link, `kind`, `size` and `version` describe the link's target."""

    name: str
    kind: FileKind
    size: int = 0
    version: str = ""  # changes whenever the content may have changed
    is_link: bool = False


# Paths


def is_remote(path: str) -> bool:
    return "://" in path


def is_public(path: str) -> bool:
    """Returns whether `path` is in a bucket that this process reads without credentials."""
    return is_remote(path) and client.is_public(path)


def get_absolute_path(path: str | os.PathLike[str]) -> str:
    """Normalizes a path or URL that a user gave. Raises `UsageError` for a URL that is not supported."""
    text = os.fspath(path).removeprefix("file://")
    if is_remote(text):
        object_store.check_url(text)
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text))


def get_real_path(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def join_path(directory: str, *names: str) -> str:
    """Joins with `/` on every platform, and skips empty names."""
    return "/".join([directory.rstrip("/"), *filter(None, names)]) or "/"


def is_within(path: str, directory: str) -> bool:
    """Returns whether `path` is `directory` or is below it. Links are not resolved."""
    path_prefix = path.replace(os.sep, "/").rstrip("/") + "/"
    directory_prefix = directory.replace(os.sep, "/").rstrip("/") + "/"
    return path_prefix.startswith(directory_prefix)


# Metadata and directories


def _to_file_info(name: str, status: os.stat_result, is_link: bool = False) -> FileInfo:
    if stat.S_ISREG(status.st_mode):
        # The change time also advances when a tool restores the modification time.
        return FileInfo(name, "file", status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}", is_link)
    return FileInfo(name, "directory" if stat.S_ISDIR(status.st_mode) else "other", is_link=is_link)


def _is_broken_link(path: str, stat_error: OSError) -> bool:
    """Returns whether a broken link explains why `stat` failed on a directory entry."""
    return not isinstance(stat_error, PermissionError) and os.path.islink(path)


def stat_path(path: str) -> FileInfo | None:
    """Returns None if nothing exists at `path`. In an object store, a directory exists if it is not empty."""
    name = os.path.basename(path)
    try:
        if not is_remote(path):
            return _to_file_info(name, os.stat(path))
        with suppress(FileNotFoundError):
            object_info = object_store.stat_object(path)
            return FileInfo(name, "file", object_info.size, object_info.version)
        return FileInfo(name, "directory") if any(object_store.list_directory(path)) else None
    except FileNotFoundError, NotADirectoryError:
        return None


def stat_scanned_file(path: str) -> FileInfo:
    """Returns the size and version of a local file that `scan_directory` listed without them. The name is empty."""
    try:
        return _to_file_info("", os.stat(path))
    except OSError as error:
        if not _is_broken_link(path, error):
            raise
        return FileInfo("", "broken link")


def scan_directory(directory: str, with_sizes: bool = True, prefix: str = "") -> Iterator[FileInfo]:
    """Yields the entries of `directory` in no fixed order, with `prefix` prepended to each name.

    Omitting the sizes saves a system call for each local file, whose entry then has only its name and kind.
    """
    if is_remote(directory):
        yield from _scan_remote_directory(directory, prefix)
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            name = prefix + entry.name
            try:
                if not with_sizes and entry.is_file():
                    yield FileInfo(name, "file")
                else:
                    yield _to_file_info(name, entry.stat(), entry.is_symlink())
            except OSError as error:
                if not _is_broken_link(entry.path, error):
                    raise
                yield FileInfo(name, "broken link")


def _scan_remote_directory(directory: str, prefix: str) -> Iterator[FileInfo]:
    seen_names: set[str] = set()
    for name, size, version in object_store.list_directory(directory):
        is_directory = name.endswith("/")
        if name not in seen_names:
            seen_names.add(name)
            yield FileInfo(prefix + name.rstrip("/"), "directory" if is_directory else "file", size, version)
        elif not is_directory:
            yield FileInfo(f"{prefix}/{name}", "second key that differs only by //")


def walk_files(directory: str) -> Iterator[FileInfo]:
    """Yields every entry below `directory` except subdirectories, named by its relative path.

    A link to a directory is yielded and not followed. A missing directory counts as empty.
    """
    pending_prefixes = [""]
    while pending_prefixes:
        prefix = pending_prefixes.pop()
        with suppress(FileNotFoundError):
            for entry in scan_directory(join_path(directory, prefix.rstrip("/")), prefix=prefix):
                if entry.kind == "directory" and not entry.is_link:
                    pending_prefixes.append(f"{entry.name}/")
                else:
                    yield entry


# Reading


@contextmanager
def _add_path_to_errors(path: str) -> Iterator[None]:
    """Sets the `filename` of an `OSError`, which a failed read or write leaves empty."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def read_bytes(path: str, offset: int = 0, length: int | None = None) -> bytes:
    """Reads at most `length` bytes from `offset`, or up to the end if `length` is None."""
    if is_remote(path):
        return object_store.read_object(path, offset, length)
    with _add_path_to_errors(path), open(path, "rb", buffering=0 if length is None else -1) as file:
        if offset:
            file.seek(offset)
        return file.read(-1 if length is None else length)


def read_if_exists(path: str) -> bytes | None:
    try:
        return object_store.read_object(path, should_exist=False) if is_remote(path) else read_bytes(path)
    except FileNotFoundError, NotADirectoryError:
        return None


def read_scanned_file(path: str, size: int) -> bytes:
    """Reads a whole file whose `size` is known from a scan. The result is also correct if the size has changed.

    It makes three system calls where `read_bytes` makes seven. Each call releases the GIL, and reacquiring it is most
    of the cost of reading a tiny file.
    """
    if is_remote(path):
        return read_bytes(path)
    descriptor = os.open(path, _READ_ONLY_FLAGS)
    try:
        data = os.read(descriptor, size + 1)  # the extra byte reveals a file that has grown
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)
    return data if len(data) == size else read_bytes(path)


def open_read(path: str) -> IO[bytes]:
    """Opens a buffered, seekable stream. A remote object is read with range requests, and is not copied to disk."""
    return object_store.open_object(path) if is_remote(path) else open(path, "rb")


def prefetch_files(paths: list[str]) -> None:
    """Asks the kernel to read local files concurrently, unless the first of them is already in the page cache."""
    if not hasattr(os, "RWF_NOWAIT") or not paths or is_remote(paths[0]):
        return
    with suppress(OSError):  # the read that follows reports any error
        with suppress(BlockingIOError), open(paths[0], "rb", buffering=0) as file:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)  # raises unless the byte is cached
            return
        for path in paths:
            descriptor = os.open(path, _READ_ONLY_FLAGS)
            os.posix_fadvise(descriptor, 0, _PREFETCH_BYTES, os.POSIX_FADV_WILLNEED)
            os.close(descriptor)


def map_paths[Result](function: Callable[[str], Result], paths: list[str]) -> Iterator[Result]:
    """Applies `function` to each path, and returns an iterator over the results in order.

    For URLs all calls are submitted at once and run concurrently. For local paths each call runs on demand.
    """
    if paths and is_remote(paths[0]):
        pool = concurrency.get_thread_pool(client.MAX_CONNECTIONS, "requests")
        return _iterate_results(deque(pool.submit(function, path) for path in paths))
    return map(function, paths)


def _iterate_results[Result](futures: deque[Future[Result]]) -> Iterator[Result]:
    """Yields the results in order, and cancels the remaining futures if the iteration ends early."""
    try:
        while futures:
            yield concurrency.wait_for_result(futures.popleft())
    finally:
        for future in futures:
            future.cancel()


def get_local_copy(path: str, version: str) -> str:
    """Returns a local path, which can be memory-mapped, with the content of `path`.

    A remote object is downloaded once for each `version`, to a temporary file that is deleted at exit.
    """
    if not is_remote(path):
        return path
    with _download_lock:
        return _download_to_temporary_file(path, version)


@functools.cache
def _download_to_temporary_file(url: str, version: str) -> str:
    """`version` is only a part of the cache key."""
    descriptor, path = tempfile.mkstemp(prefix="tfshard-")
    atexit.register(delete_file, path)
    with open(descriptor, "wb") as file:
        object_store.download_object(url, file)
    return path


# Writing


@contextmanager
def create_file(path: str, durable: bool = True) -> Iterator[IO[bytes]]:
    """Opens a new file for writing, and creates its parent directories.

    When the `with` block ends, a remote file is uploaded, and a local file is synced to disk if `durable` is set.
    """
    with _add_path_to_errors(path):
        if is_remote(path):
            with tempfile.TemporaryFile() as temporary_file:
                yield temporary_file
                temporary_file.seek(0)
                object_store.upload_object(path, temporary_file)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())


def start_writeback(file: IO[bytes]) -> None:
    """Starts writing the file's dirty pages to disk without waiting, and evicts its clean pages from the page cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_bytes(path: str, data: bytes, durable: bool = True) -> None:
    with create_file(path, durable) as file:
        file.write(data)


def copy_file(source: str, target: str) -> None:
    with create_file(target, durable=False) as target_file:
        if is_remote(source):
            object_store.download_object(source, target_file)
        else:
            with open(source, "rb") as source_file:
                shutil.copyfileobj(source_file, target_file, _COPY_BUFFER_BYTES)


def copy_tree(source: str, target: str) -> None:
    """Copies a local file, or a local directory recursively and following links, to a path or URL."""
    sources_by_target = {}
    if os.path.isfile(source):
        sources_by_target[target] = source
    else:
        for directory, _, names in os.walk(source, followlinks=True, onerror=_raise_error):
            relative_directory = directory[len(source) + 1 :].replace(os.sep, "/")
            for name in names:
                sources_by_target[join_path(target, relative_directory, name)] = join_path(directory, name)
    list(map_paths(lambda path: copy_file(sources_by_target[path], path), list(sources_by_target)))


def _raise_error(error: OSError) -> None:
    raise error


def move_file(source: str, target: str) -> None:
    """Moves a file within one file system or bucket, and replaces `target` atomically."""
    if is_remote(source):
        object_store.move_object(source, target)
    else:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)


def sync_directory(directory: str) -> None:
    """Makes renames into and out of `directory` durable. Windows, object stores and SMB shares have no such call."""
    if os.name != "posix" or is_remote(directory):
        return
    descriptor = os.open(directory, _READ_ONLY_FLAGS)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED_ERRNOS:
            raise OSError(error.errno, error.strerror, directory) from None
    finally:
        os.close(descriptor)


def delete_file(path: str) -> None:
    """Deletes a file if it exists."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            object_store.delete_object(path)
        else:
            os.remove(path)


def delete_tree(directory: str) -> None:
    """Deletes a directory recursively if it exists."""
    if is_remote(directory):
        list(map_paths(delete_file, [join_path(directory, entry.name) for entry in walk_files(directory)]))
    else:
        with suppress(FileNotFoundError):
            shutil.rmtree(directory)

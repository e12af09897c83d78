"""The worker's side of the process pool: its start-up, its watchdog, its status files and its share of memory.

A task never sends the launcher a message. Each thread of a worker keeps its progress and its current file in a
memory-mapped *status file*, which the launcher reads for the progress bar and after a crash.
"""

import importlib
import math
import mmap
import os
import signal
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from beam_jobs import allocation
from beam_jobs.pipeline.error_transport import convert_user_errors
from schemas.images import limits

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.context import BaseContext

_PRELOADED_MODULE = "beam_jobs.tasks.write_shard"  # imported while the launcher is still importing Beam

# A status file has two counters, and then the name of the current file up to a zero byte.
_STATUS_FILE_BYTES = 4096
_COUNTERS = struct.Struct("=QQ")
_NAME_OFFSET = _COUNTERS.size
_MAX_NAME_BYTES = _STATUS_FILE_BYTES - _NAME_OFFSET - 1


class WorkerStatus(NamedTuple):
    """The content of one thread's status file. The counts are totals since the worker started."""

    process_id: int
    image_count: int
    kept_shard_count: int
    current_file: str  # empty between images


class _StatusFile(threading.local):
    """Each thread that uses the instance gets its own file."""

    def __init__(self, directory: str) -> None:
        path = Path(directory, f"{os.getpid()}-{threading.get_native_id()}.status")
        with path.open("w+b", buffering=0) as file:
            file.write(bytes(_STATUS_FILE_BYTES))
            self.content = mmap.mmap(file.fileno(), _STATUS_FILE_BYTES)


_status_file: _StatusFile | None = None  # None in every process but a worker


def is_worker() -> bool:
    """Returns whether this process belongs to the pool of a local run."""
    return _status_file is not None


def set_current_file(name: str) -> None:
    """Records which file this thread is about to process. Does nothing outside a worker."""
    if _status_file is not None:
        encoded_name = name.encode(errors="replace")[:_MAX_NAME_BYTES] + b"\0"
        _status_file.content[_NAME_OFFSET : _NAME_OFFSET + len(encoded_name)] = encoded_name


def add_progress(image_count: int, kept_shard_count: int) -> None:
    """Adds to the counters in this thread's status file. Does nothing outside a worker."""
    if _status_file is not None:
        content = _status_file.content
        image_total, kept_shard_total = _COUNTERS.unpack_from(content)
        content[:_NAME_OFFSET] = _COUNTERS.pack(image_total + image_count, kept_shard_total + kept_shard_count)


def read_statuses(directory: str) -> list[WorkerStatus]:
    statuses = []
    for path in Path(directory).glob("*.status"):
        content = path.read_bytes().ljust(_STATUS_FILE_BYTES, b"\0")  # a new file may still be empty
        process_id = int(path.name.partition("-")[0])
        image_count, kept_shard_count = _COUNTERS.unpack_from(content)
        current_file = content[_NAME_OFFSET:].partition(b"\0")[0].decode(errors="replace")
        statuses.append(WorkerStatus(process_id, image_count, kept_shard_count, current_file))
    return statuses


def _get_log_path(directory: str, process_id: int) -> Path:
    return Path(directory, f"{process_id}.log")


def read_log(directory: str, process_id: int) -> str:
    """Returns what a worker has written to its standard output and error."""
    with suppress(FileNotFoundError):  # it may have died before its initialization
        return _get_log_path(directory, process_id).read_text(errors="replace")
    return ""


class SharedMemoryLimiter:
    """A memory budget that all workers share, so that huge images are not decoded all at once.

    A reservation above the whole budget waits until it can run alone.
    """

    _UNIT_BYTES = 64 << 20  # what one count of the semaphore stands for
    _MAX_UNRESERVED_BYTES = 256 << 20  # every worker may use this much without a reservation

    def __init__(self, context: BaseContext, total_bytes: int) -> None:
        self._total_units = math.ceil(total_bytes / self._UNIT_BYTES)
        self._free_units = context.Semaphore(self._total_units)
        self._acquisition_lock = context.Lock()  # two partial reservations would wait for each other forever

    def reserve_bytes(self, size: int) -> AbstractContextManager[None]:
        if size <= self._MAX_UNRESERVED_BYTES:
            return nullcontext()
        return self._reserve_units(min(math.ceil(size / self._UNIT_BYTES), self._total_units))

    @contextmanager
    def _reserve_units(self, unit_count: int) -> Iterator[None]:
        with self._acquisition_lock:
            for _ in range(unit_count):
                self._free_units.acquire()
        try:
            yield
        finally:
            for _ in range(unit_count):
                self._free_units.release()


def initialize_worker(directory: str, liveness_reader: Connection, memory_limiter: SharedMemoryLimiter) -> None:
    """Runs once in each new worker. `directory` receives its status files and its log."""
    global _status_file
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to all processes; the launcher handles it
    threading.Thread(target=_exit_with_launcher, args=(liveness_reader,), daemon=True).start()
    with _get_log_path(directory, os.getpid()).open("wb") as log:  # what a codec prints must not reach the user
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    _status_file = _StatusFile(directory)
    allocation.reduce_gc_frequency()
    allocation.configure_malloc()
    limits.set_memory_limiter(memory_limiter.reserve_bytes)
    importlib.import_module(_PRELOADED_MODULE)


def _exit_with_launcher(liveness_reader: Connection) -> None:
    """The watchdog. Nothing is ever written to the pipe, so the wait ends only when the launcher does."""
    try:
        liveness_reader.poll(None)
    finally:
        os._exit(1)


def call_in_worker[Result](function: Callable[[], Result]) -> Result:
    """Calls `function`. An error that the user can act on becomes a `TfshardError`, which can always be pickled."""
    try:
        with convert_user_errors():
            return function()
    finally:
        set_current_file("")

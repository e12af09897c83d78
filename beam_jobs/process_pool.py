"""The launcher's side of the process pool of a large local run. `worker_process` is the other side.

loky starts each worker as a new interpreter, so a worker inherits neither the caller's script nor the threads of a
loaded TensorFlow. It communicates through pipes, and detects a worker that dies.
"""

import functools
import multiprocessing
import multiprocessing.resource_tracker
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, override

import loky
from loky.backend import get_context, resource_tracker
from loky.process_executor import TerminatedWorkerError

from beam_jobs import worker_process
from beam_jobs.worker_process import SharedMemoryLimiter, WorkerStatus
from schemas.errors import TfshardError

MEMORY_BYTES_PER_WORKER = 512 << 20  # each worker's contribution to the pool's budget for decoding huge images
_MAX_WINDOWS_PROCESS_COUNT = 60  # Windows cannot wait for more handles at once
_LOG_LINE_COUNT = 3  # of a crashed worker's output, in the error message

# Python would otherwise import modules from the working directory, which may be a downloaded dataset.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_WORKER_ENVIRONMENT = {
    **_SAFE_PATH,
    **dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # loky would take a huge image for a leak, restart the worker and warn
    "PYTHONFAULTHANDLER": "",  # its traceback would displace the crashing library's own last lines
}
# A resource tracker deletes the semaphores of a launcher that was killed. That is expected and needs no warning.
_TRACKER_ENVIRONMENT = {**_SAFE_PATH, "PYTHONWARNINGS": "ignore:resource_tracker"}


def create_process_pool(process_count: int) -> ProcessPool | None:
    """Starts a pool. Returns None where the system does not allow one, so that the run uses threads."""
    if multiprocessing.current_process().daemon:  # such a process may not have children
        return None
    if sys.platform == "win32":
        process_count = min(process_count, _MAX_WINDOWS_PROCESS_COUNT)
    _start_resource_trackers()
    try:
        memory_limiter = SharedMemoryLimiter(get_context("loky"), process_count * MEMORY_BYTES_PER_WORKER)
    except ImportError, OSError:  # no named semaphores, as in a container without /dev/shm
        return None
    return ProcessPool(process_count, memory_limiter)


class ProcessPool(Executor):
    """A loky executor whose workers start at once and end with the launcher.

    If a worker dies, every pending future fails with a `TfshardError` that names the file it was processing.
    """

    def __init__(self, process_count: int, memory_limiter: SharedMemoryLimiter) -> None:
        self.process_count = process_count
        self.max_pending_tasks = 2 * process_count  # so that a worker never waits for its next task
        self._crash_error: TfshardError | None = None
        with ExitStack() as cleanup:
            self._directory = cleanup.enter_context(_create_tracked_directory())
            # Only this process has the writing end, so the workers see end-of-file however this process ends.
            liveness_reader, _ = map(cleanup.enter_context, multiprocessing.Pipe(duplex=False))
            self._executor = loky.ProcessPoolExecutor(
                process_count,
                context=get_context("loky"),
                initializer=worker_process.initialize_worker,
                initargs=(self._directory, liveness_reader, memory_limiter),
                env={**_WORKER_ENVIRONMENT, "TMPDIR": self._directory},
            )
            cleanup.callback(self._executor.shutdown, kill_workers=True)
            other_children = set(multiprocessing.active_children())
            with _block_sigint():
                self._executor.submit(os.getpid)  # loky starts the workers for the first call
            self._processes = set(multiprocessing.active_children()) - other_children
            self._cleanup = cleanup.pop_all()

    @override
    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        future: Future[Result] = Future()
        call = functools.partial(function, *arguments, **options)
        try:
            loky_future = self._executor.submit(worker_process.call_in_worker, call)
        except TerminatedWorkerError:  # a worker died while no call was pending
            raise self._crash_error or _create_crash_error("cause unknown") from None
        loky_future.add_done_callback(functools.partial(self._copy_outcome, future))
        return future

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kills the workers whatever they are doing, waits for them, and deletes their temporary files."""
        self._cleanup.close()

    def read_statuses(self) -> list[WorkerStatus]:
        return worker_process.read_statuses(self._directory)

    def _copy_outcome(self, future: Future[Any], loky_future: Future[Any]) -> None:
        error = loky_future.exception()
        if isinstance(error, TerminatedWorkerError):
            self._crash_error = self._crash_error or self._diagnose_crash()
            future.set_exception(self._crash_error)
        elif error:
            future.set_exception(error)
        else:
            future.set_result(loky_future.result())

    def _diagnose_crash(self) -> TfshardError:
        """Must run in a future's callback: loky kills the surviving workers right after it has failed the futures."""
        for process in self._processes:
            exit_code = process.exitcode
            if exit_code is None or process.pid is None:
                continue
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
            with suppress(OSError):  # an exception in a callback would leave the futures pending forever
                statuses = [status for status in self.read_statuses() if status.process_id == process.pid]
                current_files = " or ".join(status.current_file for status in statuses if status.current_file)
                log_lines = worker_process.read_log(self._directory, process.pid).splitlines()
                return _create_crash_error(str(cause), current_files, *log_lines[-_LOG_LINE_COUNT:])
        return _create_crash_error("cause unknown")


def _create_crash_error(cause: str, current_files: str = "", *log_lines: str) -> TfshardError:
    activity = "it was not processing an image"
    remedy = "If memory ran out, pass a lower --workers."
    if current_files:
        activity = f"it was processing {current_files}"
        remedy += " If it crashes on that file again, repair the file or leave it out with --exclude."
    lines = [
        f"A worker process ended ({cause}) while {activity}.",
        *(f"  {line}" for line in log_lines),
        f"Finished shards are kept, and the same command resumes from there. {remedy}",
    ]
    return TfshardError("\n".join(lines), "worker_crashed")


def _start_resource_trackers() -> None:
    """Starts the two helper processes that loky needs, unless they run already. They end with this process.

    They take their settings only from this process's environment, which is therefore changed while they are spawned.
    """
    original_values = {name: os.environ.get(name) for name in _TRACKER_ENVIRONMENT}
    os.environ.update(_TRACKER_ENVIRONMENT)
    try:
        resource_tracker.ensure_running()
        if os.name == "posix":
            multiprocessing.resource_tracker.ensure_running()
    finally:
        for name, value in original_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _create_tracked_directory() -> Iterator[str]:
    """Yields a temporary directory that the resource tracker deletes if this process is killed."""
    directory = tempfile.mkdtemp(prefix="tfshard-workers-")
    resource_tracker.register(directory, "folder")
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        resource_tracker.unregister(directory, "folder")


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Blocks SIGINT in this thread. A worker inherits that, so Ctrl-C cannot raise a traceback while it starts."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)

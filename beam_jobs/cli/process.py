"""Settings of the `tfshard` command's own process, for a fast start and a prompt exit.

None of this is applied to a program that calls the Python API.
"""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from beam_jobs import allocation

# After Ctrl-C, the time for an orderly stop, and then the time for the main thread to abandon what it waits for.
_STOP_TIMEOUT_SECONDS = 1.0
_ABANDON_TIMEOUT_SECONDS = 0.4
_THREAD_JOIN_TIMEOUT_SECONDS = 0.1  # at exit, for threads that are still decoding a huge image or waiting for a store

# Beam imports its connector for each of these if it can, and works without them. The pipeline uses none, and with the
# `gcp` and `s3` extras installed they more than double the time to import Beam.
_UNUSED_BEAM_CONNECTORS = (
    "apache_beam.io.aws.s3filesystem",
    "apache_beam.io.azure.blobstoragefilesystem",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.gcp.gcsio",
    "apache_beam.io.gcp.pubsub",
    "apache_beam.io.hadoopfilesystem",
    "apitools",
    "google.cloud.dataflow",
    "pandas",
    "pymongo",
)
_TESTED_BEAM_VERSIONS = ("2.79.",)  # another version may need one of the connectors

_signal_received = threading.Event()
_wait_abandoned = threading.Event()  # the next signal is from `_abandon_current_wait`
_exit_requested = threading.Event()
_exit_handlers_started = threading.Event()
_exit_status = 0


def configure_process(report_interrupt: Callable[[], int]) -> None:
    """Installs the signal and exit handlers. Call it first, in the main thread.

    The first SIGINT or SIGTERM raises `KeyboardInterrupt`, and later ones are ignored. If the command then does not
    stop in time, `report_interrupt` prints the message and returns the exit status.
    """

    def enforce_stop_timeout() -> None:
        if _exit_requested.wait(_STOP_TIMEOUT_SECONDS):
            return
        _abandon_current_wait()
        if not _exit_requested.wait(_ABANDON_TIMEOUT_SECONDS):  # the main thread is stuck in a library's C code
            _exit_immediately(report_interrupt())

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if _exit_handlers_started.is_set():
            return
        if _wait_abandoned.is_set():
            _wait_abandoned.clear()
            raise KeyboardInterrupt
        if not _signal_received.is_set() and not _exit_requested.is_set():
            _signal_received.set()
            threading.Thread(target=enforce_stop_timeout, daemon=True).start()
            raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    atexit.register(_skip_module_teardown)  # exit handlers run in reverse order, so this one comes last
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin while NumPy is imported
    allocation.reduce_gc_frequency()


def tune_for_local_run(has_beam_flags: bool) -> None:
    """Call it before Beam is imported. With `has_beam_flags`, Beam keeps its connectors, which a flag may need."""
    import importlib.metadata

    allocation.configure_malloc()
    if not has_beam_flags and importlib.metadata.version("apache-beam").startswith(_TESTED_BEAM_VERSIONS):
        for module_name in _UNUSED_BEAM_CONNECTORS:
            sys.modules.setdefault(module_name, None)  # type: ignore[arg-type]  # importing it raises ImportError


def was_interrupted() -> bool:
    """Returns whether the process has received SIGINT or SIGTERM."""
    return _signal_received.is_set()


def exit_process(exit_status: int) -> NoReturn:
    """Exits. The exit handlers run, but the process neither waits for busy threads nor tears down its modules."""
    global _exit_status
    _exit_status = exit_status
    _exit_requested.set()
    if logging := sys.modules.get("logging"):
        logging.disable()  # Beam logs each service that it stops
    sys.unraisablehook = lambda unraisable: None  # Python would print the interruption of its wait for threads
    atexit.register(_exit_handlers_started.set)
    threading.Thread(target=_limit_thread_joining, daemon=True).start()
    sys.exit(exit_status)


def _limit_thread_joining() -> None:
    """Python waits for all threads before it runs the exit handlers, which delete files and stop Beam's services."""
    while not _exit_handlers_started.wait(_THREAD_JOIN_TIMEOUT_SECONDS):
        _abandon_current_wait()


def _abandon_current_wait() -> None:
    """Raises `KeyboardInterrupt` in the main thread. Windows has no call for that."""
    main_thread_id = threading.main_thread().ident
    if main_thread_id and hasattr(signal, "pthread_kill"):
        _wait_abandoned.set()
        signal.pthread_kill(main_thread_id, signal.SIGINT)


def _skip_module_teardown() -> None:
    if _exit_requested.is_set():  # else a bug ends the process, with Python's own exit status
        _exit_immediately(_exit_status)


def _exit_immediately(exit_status: int) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(exit_status)

"""Chooses the executor that runs tasks: a process pool for a large local run, and threads everywhere else.

The amount of work is given as a *cost*: the bytes to read or produce, plus an allowance for each file that is opened.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

from schemas import concurrency

if TYPE_CHECKING:
    from beam_jobs.process_pool import ProcessPool

# Below this cost, threads finish before processes would have made up for their start. Tests set it to 0.
MIN_PROCESS_POOL_COST = 128 << 20
MAX_WORKER_COUNT = 256

_task_thread = threading.local()


class TaskThreadPool(ThreadPoolExecutor):
    """Runs tasks in this process. Each task decodes on the process's image threads, and so uses all cores."""

    max_pending_tasks = 2  # while one task flushes or uploads its file, the other keeps the cores busy

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        super().__init__(self.max_pending_tasks, "tfshard-tasks", _bind_cancellation_event, (self._cancelled,))

    @override
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """With `cancel_futures`, running tasks end too, at their next `raise_if_cancelled`."""
        if cancel_futures:
            self._cancelled.set()
        super().shutdown(wait, cancel_futures=cancel_futures)


def _bind_cancellation_event(cancelled: threading.Event) -> None:
    _task_thread.cancelled = cancelled


def raise_if_cancelled() -> None:
    """Raises `CancelledError` in a task whose `TaskThreadPool` was cancelled. Worker processes are killed instead."""
    cancelled = getattr(_task_thread, "cancelled", None)
    if cancelled and cancelled.is_set():
        raise CancelledError


@dataclass
class _LocalRun:
    worker_count: int
    process_pool: ProcessPool | None = None


_local_run: ContextVar[_LocalRun | None] = ContextVar("local_run", default=None)


@contextmanager
def allow_process_pool(workers: int | None) -> Iterator[None]:
    """Lets the steps that run in this thread start a process pool, and shuts that down when the block ends.

    `workers` is the number of processes; None means one for each usable core.
    """
    run = _LocalRun(min(workers or concurrency.count_usable_cores(), MAX_WORKER_COUNT))
    token = _local_run.set(run)
    try:
        yield
    finally:
        _local_run.reset(token)
        if run.process_pool:
            run.process_pool.shutdown()


def get_process_pool() -> ProcessPool | None:
    """Returns the process pool of the run in this thread, or None if it has not started one."""
    run = _local_run.get()
    return run.process_pool if run else None


def start_process_pool(total_cost: int) -> ProcessPool | None:
    """Starts the run's process pool if that is allowed and `total_cost` justifies it. Returns `get_process_pool()`."""
    run = _local_run.get()
    if run and not run.process_pool and total_cost >= MIN_PROCESS_POOL_COST:
        from beam_jobs import process_pool  # imports loky, which a cluster's workers do not have

        run.process_pool = process_pool.create_process_pool(run.worker_count)
    return get_process_pool()


def get_threads_per_task(task_count: int, workers: int | None) -> int | None:
    """Returns the number of image threads for each of a step's tasks; None means one for each core.

    On threads, all tasks share the `workers` image threads of their process. In the process pool, a task has more
    than one thread only if there are too few tasks to occupy all processes.
    """
    pool = get_process_pool()
    return max(1, pool.process_count // max(1, task_count)) if pool else workers


def map_in_workers[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], total_cost: int
) -> list[Result]:
    """Like `map`, but in the process pool if the run has one or `total_cost` justifies starting it."""
    pool = start_process_pool(total_cost)
    if not pool:
        return list(map(function, items))
    futures = [pool.submit(functools.partial(function, item)) for item in items]
    return list(map(concurrency.wait_for_result, futures))

"""Shared thread pools, and ordered maps with bounded prefetch. The image codecs release the GIL, so threads scale."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

_POLL_INTERVAL_SECONDS = 0.2
_CGROUP_CPU_LIMIT_PATH = "/sys/fs/cgroup/cpu.max"  # "QUOTA PERIOD", where QUOTA is "max" if there is no limit


@functools.cache
def count_usable_cores() -> int:
    """Returns the number of cores that this process's affinity mask and its container's CPU quota allow."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError), open(_CGROUP_CPU_LIMIT_PATH) as file:
        quota, period = map(int, file.read().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


def get_thread_pool(thread_count: int | None = None, purpose: str = "images") -> ThreadPoolExecutor:
    """Returns this process's pool for `purpose`, by default with one thread for each core.

    A task that waits for other tasks must run in a pool with a different `purpose`, or it can deadlock.
    """
    return _create_thread_pool(thread_count or count_usable_cores(), purpose, os.getpid())


@functools.cache
def _create_thread_pool(thread_count: int, purpose: str, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, because a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix=f"tfshard-{purpose}")


def wait_for_first[Result](futures: Collection[Future[Result]]) -> Future[Result]:
    """Returns a future as soon as it is done. It polls, because on Windows Ctrl-C does not interrupt a wait."""
    while True:
        if done_futures := wait(futures, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
            return done_futures.pop()


def wait_for_result[Result](future: Future[Result]) -> Result:
    """Like `future.result()`, but Ctrl-C interrupts it on every platform."""
    if not future.done():
        wait_for_first([future])
    return future.result()


def prefetch_items[Item](
    items: Iterable[Item], max_weight: float, get_weight: Callable[[Item], float]
) -> Iterator[Item]:
    """Yields `items` in order, reading ahead until the buffered items have a total weight of `max_weight`."""
    buffered_items: deque[tuple[Item, float]] = deque()
    buffered_weight = 0.0
    for item in items:
        weight = get_weight(item)
        buffered_items.append((item, weight))
        buffered_weight += weight
        while buffered_items and buffered_weight >= max_weight:
            buffered_weight -= buffered_items[0][1]
            yield buffered_items.popleft()[0]  # bound to no variable, so that the consumer can free it
    while buffered_items:
        yield buffered_items.popleft()[0]


def map_ordered[Item, Result](
    executor: ThreadPoolExecutor,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_weight: float = math.inf,
    get_weight: Callable[[Item], float] = lambda item: 1,
) -> Iterator[Result]:
    """Like `executor.map`, but submits items only until those in flight have a total weight of `max_weight`.

    Closing the iterator cancels the calls that have not started.
    """
    futures: deque[Future[Result]] = deque()

    def submit_item(item: Item) -> float:
        futures.append(executor.submit(function, item))
        return get_weight(item)

    try:
        # Only the weights are buffered, so an item is freed as soon as its call ends.
        for _ in prefetch_items(map(submit_item, items), max_weight, float):
            yield wait_for_result(futures.popleft())
    finally:
        for future in futures:
            future.cancel()

"""Spread independent stacks over threads: `eigh` gains little from BLAS's own threading."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import Any

_MAX_STACK_ENTRIES = 2**20  # Larger stacks fall out of the cache.
_this_thread = threading.local()


def stack_entries(total: int, flops: float, least: float) -> float:
    """A stack for each core that can get `least` flops. Many small ones would queue for the GIL."""
    workers = min(max(round(flops / least), 1), os.cpu_count() or 1)
    return min(total / workers, _MAX_STACK_ENTRIES)


def count_workers(flops: Sequence[float], least: float, threads: Callable[[], int]) -> int:
    """How many of the user's threads these items can give `least` flops each."""
    if len(flops) < 2 or getattr(_this_thread, "is_worker", False):
        return 1
    busy = round(sum(flops) / max(*flops, least))
    return min(busy, threads()) if busy > 1 else 1


def spread[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    flops: Sequence[float],
    workers: int,
    worker_scope: Callable[[], AbstractContextManager[Any]],
) -> list[R]:
    """Map `function` over `items`, costliest first. The calling thread is one of the workers."""
    pending = iter(sorted(range(len(items)), key=lambda index: -flops[index]))
    lock = threading.Lock()
    results: dict[int, R] = {}

    def take() -> int | None:
        with lock:
            return next(pending, None)

    def work() -> None:
        _this_thread.is_worker = True
        try:
            with worker_scope():
                for index in iter(take, None):
                    results[index] = function(items[index])
        finally:
            _this_thread.is_worker = False
            with lock:  # After an error or Ctrl-C, leave the other workers nothing to take.
                list(pending)

    helpers = []
    try:
        # No thread starts if memory is short, or the main one has ended. This one can do it all.
        with suppress(RuntimeError):
            for _ in range(workers - 1):
                helpers.append(_pool(os.getpid()).submit(work))
        work()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="shampoo-ref")

"""Spread independent stacks over threads: `eigh` gains little from BLAS's own threading."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Below this, waking a thread and sharing the GIL cost more than they save.
_MIN_FLOPS_PER_WORKER = 5e6
_this_thread = threading.local()


def stack_entries(total: int) -> float:
    """A stack for each core, within limits. Many small ones would queue for the GIL."""
    return min(max(total / (os.cpu_count() or 1), 2**17), 2**20)


def count_workers(flops: Sequence[float], threads: Callable[[], int]) -> int:
    """How many workers these items can keep busy, of the threads that the user allows."""
    if len(flops) < 2 or getattr(_this_thread, "is_worker", False):
        return 1
    busy = round(sum(flops) / max(*flops, _MIN_FLOPS_PER_WORKER))
    return min(busy, threads()) if busy > 1 else 1


def spread(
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

    helpers = [_pool(os.getpid()).submit(work) for _ in range(workers - 1)]
    try:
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

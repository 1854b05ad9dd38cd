"""What was measured of the hardware: when the iteration pays, and how to share out the work."""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from typing import Any

from shampoo_ref.backend import Shape

# What the adapters know of a CPU, mostly by measurement.

# From n = 32 up, `eigh` takes as long as a + b/n products: (a, b) by library and bits.
_EIGH_IN_PRODUCTS = {
    ("numpy", 32): (17, 2300),
    ("numpy", 64): (5, 850),
    ("torch", 32): (14, 550),
    ("torch", 64): (6, 500),
    ("jax", 32): (20, 1800),
    ("jax", 64): (12, 1500),
}
# A product's calls take as long as this many multiplications. JAX's allows for compiling them.
_CALL_OVERHEAD = {"numpy": 1.3e5, "torch": 2.6e5, "jax": 2e5}
_MAX_ITERATED_ENTRIES = 2**20  # The iteration holds nearly twenty arrays of this size.


def cpu_eigh_cost(library: str, bits: int, shape: Shape) -> float:
    """How many products of a stack of this shape take as long as its `eigh`. 0 rules them out."""
    if math.prod(shape) >= _MAX_ITERATED_ENTRIES:
        return 0
    constant, slope = _EIGH_IN_PRODUCTS[library, bits]
    work = math.prod(shape) * shape[1]
    return (constant + slope / max(shape[1], 32)) * work / (work + _CALL_OVERHEAD[library])


# What the adapters assume of a CUDA GPU.

# A GPU wants few, large kernels. This keeps the root solver's scratch under 2 GB in float64.
GPU_STACK_ENTRIES = 2**24
# A screened step waits for the GPU once for each stack, where a staged one waits once in all.
GPU_SMALL_MODEL = 2**26

# NVIDIA's compute capabilities with half-rate float64. The others have 1/32 or 1/64.
_FAST_FLOAT64 = ("6.0", "7.0", "8.0", "9.0", "10.0")

# Up to this size, every library decomposes a whole stack in one quick call.
MOST_FOR_JACOBI = 32
_FILLS_THE_GPU = 2048


def gpu_eigh_cost(compute_capability: str, bits: int, size: int) -> float:
    """In batched products. Where those are fast, the longest iteration beats `eigh`."""
    fast_products = bits == 32 or compute_capability in _FAST_FLOAT64
    return math.inf if fast_products and MOST_FOR_JACOBI < size <= _FILLS_THE_GPU else 0


# Spread independent stacks over threads: `eigh` gains little from BLAS's own threading.

_MAX_STACK_ENTRIES = 2**20  # Larger stacks fall out of the cache.
_this_thread = threading.local()


def cpu_stack_entries(total: int, flops: float, least: float) -> float:
    """A stack for each core that can get `least` flops. Many small ones would queue for the GIL."""
    workers = min(max(round(flops / least), 1), os.cpu_count() or 1)
    return min(total / workers, _MAX_STACK_ENTRIES)


def count_workers(flops: Sequence[float], least: float, threads: Callable[[], int]) -> int:
    """How many of the user's threads these items can give `least` flops each."""
    if len(flops) < 2 or getattr(_this_thread, "is_worker", False):
        return 1
    busy = round(sum(flops) / max(*flops, least))
    return min(busy, threads()) if busy > 1 else 1


def spread_over_threads[T, R](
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

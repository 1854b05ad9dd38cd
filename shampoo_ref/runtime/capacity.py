"""Whether the state, and the scratch memory of a step, fit on a device."""

import math
import mmap
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.runtime import screen
from shampoo_ref.runtime.balance import arithmetic
from shampoo_ref.runtime.layout import Slot, factor_entries
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.placement import state_devices
from shampoo_ref.runtime.state import StackState, most_blocks, templates
from shampoo_ref.runtime.summary import format_bytes, summarize

# Beside its new state, a step holds about this many copies of a block, and of each factor.
_COPIES = 6
_THREAD_BYTES = 2**27  # Of address space: a new thread's stack, its heap, and BLAS's buffer.
_COSTLY_FLOPS = 1e11  # A few seconds on a CPU.
_started: set[tuple[Backend, int]] = set()  # The numbers of threads that have those already.


def check(
    backend: Backend,
    methods: Sequence[Method],
    slots: Sequence[Slot],
    params: Sequence[Array],
    in_place: bool = True,
) -> None:
    """Refuse, without allocating anything, what a method or a device cannot hold."""
    devices = state_devices(backend, methods, slots, params)
    for device in {repr(device): device for device in devices}.values():
        here = {slots[at]: params[at].dtype for at, other in enumerate(devices) if other == device}
        summary, memory = summarize(methods, list(here)), backend.memory(device)
        scratch = _scratch_bytes(backend, methods, here, device, in_place)
        if summary.state_bytes + scratch > memory:
            largest = max(summary.parameters, key=lambda parameter: parameter.state_bytes)
            raise MemoryError(
                f"the state needs {format_bytes(summary.state_bytes)}, of which parameter "
                f"{largest.name!r} takes {format_bytes(largest.state_bytes)}, and a step needs "
                f"{format_bytes(scratch)} more, but this process may use only "
                f"{format_bytes(memory)}. Lower block_size or max_dim"
            )
    if sum(_flops_at_the_defaults(methods[slot.group], slot) for slot in slots) > _COSTLY_FLOPS:
        warnings.warn(  # Python shows a warning once for each text and place.
            f"each step needs over {_COSTLY_FLOPS:.0e} flops, since the defaults decompose every "
            "whole factor on every step, as the papers do. To train a real model, use recommended "
            "from shampoo_ref.adapters.torch or .jax, or set block_size and refresh_every",
            stacklevel=1,
        )


def _flops_at_the_defaults(method: Method, slot: Slot) -> float:
    if method.block_size or getattr(method, "refresh_every", None) != 1:
        return 0
    return sum(region.blocks * arithmetic(method, region.block) for region in slot.tiling.regions)


def reserve(model: Model, stacks: Sequence[StackState], device: Any) -> None:
    """Ask for the scratch of these stacks, and give it back, while a failure changes nothing."""
    backend, workers = model.backend, model.backend.workers(device)
    working = [
        held.stack.blocks * _working_bytes(held.stack.block, held.entries) for held in stacks
    ]
    size = sum(sorted(working)[-workers:])
    size += sum(  # The updates that must wait, and the copies in which they are put together.
        3 * piece.blocks * math.prod(held.stack.block) * _itemsize(held.entries)
        for held in stacks
        for piece in held.stack.pieces
        if model.waits(piece.member)
    )
    if str(device) != "cpu":  # The library's pool keeps it for the step.
        backend.xp.empty(size, dtype=backend.xp.uint8, device=device)
        return
    size += 0 if (backend, workers) in _started else workers * _THREAD_BYTES
    try:
        mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(
            f"the step needs {format_bytes(size)} of scratch memory, which this process cannot "
            "get. Nothing has changed"
        ) from None
    _started.add((backend, workers))


def _scratch_bytes(
    backend: Backend,
    methods: Sequence[Method],
    dtypes: dict[Slot, Any],
    device: Any,
    in_place: bool,
) -> float:
    """The staged results, and the work on one stack for each thread."""
    staged, kinds = 0, {}
    counts: Counter[tuple[int, Shape]] = Counter()
    for slot, dtype in dtypes.items():
        method, regions = methods[slot.group], slot.tiling.regions
        for region, held, entries in zip(regions, slot.share, templates(method, slot), strict=True):
            counts[slot.group, region.block] += len(held)
            kinds[slot.group, region.block] = entries
            if not (in_place and screen.may_vouch(backend, method, region.block, dtype)):
                staged += len(held) * _result_bytes(region.block, entries)
    working, workers = [], backend.workers(device)
    for (group, block), count in (+counts).items():
        size = min(math.ceil(most_blocks(backend, methods[group], device, block, count)), count)
        working += [size * _working_bytes(block, kinds[group, block])] * min(count // size, workers)
    return staged + sum(sorted(working)[-workers:])


def _result_bytes(block: Shape, entries: Entries) -> int:
    """One block's new state and update."""
    numbers = math.prod(block) + sum(math.prod(array.shape[1:]) for array in entries.values())
    return numbers * _itemsize(entries)


def _working_bytes(block: Shape, entries: Entries) -> int:
    temporaries = _COPIES * (math.prod(block) + factor_entries(entries)) * _itemsize(entries)
    return _result_bytes(block, entries) + temporaries


def _itemsize(entries: Entries) -> int:
    return int(max((array.itemsize for array in entries.values()), default=8))

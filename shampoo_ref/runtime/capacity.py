"""Whether the state, and the scratch memory of a step, fit on a device."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array, Entries, Shape
from shampoo_ref.runtime import screen
from shampoo_ref.runtime.layout import Slot, factor_entries
from shampoo_ref.runtime.state import State, most_blocks, templates
from shampoo_ref.runtime.summary import format_bytes, summarize

# Beside its new state, a step holds about this many copies of a block, and of each factor.
_COPIES = 6


def check(
    backend: Backend,
    methods: Sequence[Method],
    slots: Sequence[Slot],
    params: Sequence[Array],
    in_place: bool = True,
) -> None:
    """Refuse, without allocating anything, what a method or a device cannot hold."""
    devices = [backend.device(param) for param in params]
    for device in {repr(device): device for device in devices}.values():
        here = {slots[at]: params[at].dtype for at, other in enumerate(devices) if other == device}
        for dtype in {methods[slot.group].state_dtype for slot in here}:
            if not backend.has_dtype(dtype, device):
                raise TypeError(
                    f"device {device} has no {dtype}, which exact state needs. Pass "
                    'state_dtype="float32" to trade exactness for speed'
                )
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


def reserve(backend: Backend, state: State, numbers: Container[int], device: Any) -> None:
    """Ask for the scratch of these stacks, and give it back, while a failure changes nothing."""
    sizes = [
        held.stack.blocks * _working_bytes(held.stack.block, held.entries)
        for number, held in enumerate(state.stacks)
        if number in numbers
    ]
    most = sum(sorted(sizes)[-backend.workers(device) :])
    backend.xp.empty(most, dtype=backend.xp.uint8, device=device)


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
    return int(next((array.itemsize for array in entries.values()), 8))

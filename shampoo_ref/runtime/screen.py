"""Whether a step can be taken: its numbers must stay finite, and its arrays must fit."""

import functools
import math
import mmap
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import rows_of, scatter
from shampoo_ref.runtime.layout import Slot, Stack, arithmetic, factor_entries
from shampoo_ref.runtime.model import Model, parts_of
from shampoo_ref.runtime.run import format_bytes, summarize
from shampoo_ref.runtime.state import StackState, State, most_blocks, state_devices, templates

_MARGIN = 2**10  # Covers the rounding of the norms, and of the step itself.
_FLOAT16_HEADROOM = 16


def has_ceiling(method: Method, block: Shape) -> bool:
    return method.delegate(block).has_ceiling


@functools.cache
def headroom(xp: Any, dtype: Any) -> float:
    """An update below this rounds away at the dtype's largest number, so it cannot overflow."""
    limits = xp.finfo(dtype)
    return float(limits.max) * float(limits.eps) / 4


def overflows_easily(xp: Any, dtype: Any) -> bool:
    """Whether an ordinary step can overflow a parameter, as it can in float16."""
    return headroom(xp, dtype) <= _FLOAT16_HEADROOM


def may_vouch(backend: Backend, method: Method, block: Shape, dtype: Any) -> bool:
    """Whether an ordinary step passes the screen."""
    return has_ceiling(method, block) and not overflows_easily(backend.xp, dtype)


def vouches(method: Method, block: Shape, norms: Mapping[str, Array], room: float) -> Array:
    """Whether the stages cannot overflow, and the update is below `room`. A NaN makes it false."""
    limit = float(np.finfo(method.state_dtype).max)
    with np.errstate(all="ignore"):
        largest, direction = method.delegate(block).ceiling(block, norms)
        decay = abs(method.weight_decay) * (norms["param"] + 1)
        update = abs(method.lr) * (direction + decay + 1)
        return (_MARGIN * (largest + update) < limit) & (_MARGIN * update < min(room, limit))


def unvouched(
    methods: Sequence[Method], state: State, model: Model, numbers: Sequence[int]
) -> list[int]:
    """Which of one device's stacks to stage. A gradient that is not finite refuses the step."""
    backend, stacks = model.backend, [state.stacks[number] for number in numbers]
    arrays: dict[Any, list[Array]] = {}
    for number, (stack, _, entries, known, _) in zip(numbers, stacks, strict=True):
        if not has_ceiling(methods[stack.group], stack.block):
            entries = {}
        arrays |= {(number, name): [entries[name]] for name in entries if name not in known}
        for member in {piece.member for piece in stack.pieces}:
            reads_param = methods[state.slots[member].group].needs_params
            arrays["grad", member] = parts_of(model.grads[member])
            arrays["param", member] = parts_of(model.params[member]) if reads_param else []
    measured = _measure(backend, arrays, stacks[0].device)

    found = []
    for number, (stack, _, entries, known, _) in zip(numbers, stacks, strict=True):
        members = sorted({piece.member for piece in stack.pieces})
        for member in members:
            if not math.isfinite(measured["grad", member]) and not all(
                guards.is_finite(backend, part) for part in arrays["grad", member]
            ):
                raise guards.nonfinite_gradient(state.slots[member].name)
        method = methods[stack.group]
        if not has_ceiling(method, stack.block):
            found.append(number)
            continue
        norms = {name: known[name] if name in known else measured[number, name] for name in entries}
        norms |= {of: sum(measured[of, member] for member in members) for of in ("grad", "param")}
        norms = {name: np.float64(norm) for name, norm in norms.items()}  # Floats would raise.
        if not vouches(method, stack.block, norms, _room(model, stack)):
            found.append(number)
    return found


def is_plainly_sound(model: Model, stack: Stack, norms: Mapping[str, float]) -> bool:
    return math.isfinite(sum(norms.values())) and norms["update"] < _room(model, stack)


def examine(method: Method, model: Model, stack: Stack, result: Entries) -> None:
    """Raise for the first entry that is not finite, or parameter that the update would overflow."""
    backend, xp = model.backend, model.backend.xp
    for name, array in result.items():
        parts = backend.split(array, [piece.blocks for piece in stack.pieces])
        for piece, part in zip(stack.pieces, parts, strict=True):
            if not guards.is_finite(backend, part):
                param, grad = (
                    None if array is None else rows_of(xp, array, piece)
                    for array in (model.params[piece.member], model.grads[piece.member])
                )
                culprit = model.slots[piece.member].name
                model.require_finite_extras(piece.member)
                raise guards.nonfinite_error(backend, method, culprit, param, grad, name)
    for piece, update in scatter(backend, stack, result["update"]):
        param, dtype = model.params[piece.member], model.dtypes[piece.member]
        rows = None if param is None else rows_of(xp, param, piece)
        if not backend.holds(fits(xp, rows, update * model.sharers(piece.member), dtype)):
            raise guards.overflow_error(model.slots[piece.member].name, dtype)


def fits(xp: Any, param: Array | None, update: Array, dtype: Any) -> Array:
    """Whether the update makes no entry infinite. With no parameter at hand, it must be small."""
    if param is None:
        return xp.all(xp.abs(update) < headroom(xp, dtype))
    return xp.all(xp.isfinite(xp.astype(param + update, dtype)) | ~xp.isfinite(param))


def _measure(backend: Backend, arrays: Mapping[Any, list[Array]], device: Any) -> dict[Any, float]:
    """For each key, the sum of its arrays' norms, from one read."""
    flat = [part for parts in arrays.values() for part in parts]
    norms = iter(backend.read(backend.magnitudes(flat, device)))
    return {key: sum(next(norms) for _ in parts) for key, parts in arrays.items()}


def _room(model: Model, stack: Stack) -> float:
    dtypes = {model.dtypes[piece.member] for piece in stack.pieces}
    return min(headroom(model.backend.xp, dtype) for dtype in dtypes)


# Whether the state, and the scratch memory of a step, fit on a device.

# Beside its new state, a step holds about this many copies of a block, and of each factor.
_COPIES = 6
_THREAD_BYTES = 2**27  # Of address space: a new thread's stack, its heap, and BLAS's buffer.
_COSTLY_FLOPS = 1e11  # A few seconds on a CPU.
_started: set[tuple[Backend, int]] = set()  # The numbers of threads that have those already.


def check_capacity(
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


def reserve(
    methods: Sequence[Method], model: Model, stacks: Sequence[StackState], device: Any
) -> None:
    """Ask for the scratch of these stacks, and give it back, while a failure changes nothing."""
    backend, workers = model.backend, model.backend.workers(device)
    working = [
        held.stack.blocks
        * _working_bytes(methods[held.stack.group], held.stack.block, held.entries)
        for held in stacks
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
            if not (in_place and may_vouch(backend, method, region.block, dtype)):
                staged += len(held) * _result_bytes(region.block, entries)
    working, workers = [], backend.workers(device)
    for (group, block), count in (+counts).items():
        size = min(math.ceil(most_blocks(backend, methods[group], device, block, count)), count)
        working += [size * _working_bytes(methods[group], block, kinds[group, block])] * min(
            count // size, workers
        )
    return staged + sum(sorted(working)[-workers:])


def _result_bytes(block: Shape, entries: Entries) -> int:
    """One block's new state and update."""
    numbers = math.prod(block) + sum(math.prod(array.shape[1:]) for array in entries.values())
    return numbers * _itemsize(entries)


def _working_bytes(method: Method, block: Shape, entries: Entries) -> int:
    temporaries = (
        _COPIES * (math.prod(block) + factor_entries(method, block, entries)) * _itemsize(entries)
    )
    return _result_bytes(block, entries) + temporaries


def _itemsize(entries: Entries) -> int:
    return int(max((array.itemsize for array in entries.values()), default=8))

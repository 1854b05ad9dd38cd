"""Whether a stack's step is finite: beforehand from norms alone, or afterwards from its result."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import rows_of, scatter
from shampoo_ref.runtime.layout import Stack
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.state import State

_MARGIN = 2**10  # Covers the rounding of the norms, and of the step itself.
_FLOAT16_HEADROOM = 16


def has_ceiling(method: Method, block: Shape) -> bool:
    return "_ceiling" in vars(type(method.delegate(block)))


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
        largest, direction = method.delegate(block)._ceiling(block, norms)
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
            arrays["grad", member] = _parts(model.grads[member])
            arrays["param", member] = _parts(model.params[member]) if reads_param else []
    measured = _measure(backend, arrays, stacks[0].device)

    found = []
    for number, (stack, _, entries, known, _) in zip(numbers, stacks, strict=True):
        members = sorted({piece.member for piece in stack.pieces})
        for member in members:
            if not math.isfinite(measured["grad", member]) and not all(
                guards.is_finite(backend, part) for part in arrays["grad", member]
            ):
                raise guards.nonfinite_gradient(state.slots[member].name)
        if not has_ceiling(method := methods[stack.group], stack.block):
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


def _parts(array: Array) -> list[Array]:
    """A whole array, or this process's rows of each of its regions."""
    return [part for part in array if part is not None] if isinstance(array, list) else [array]


def _measure(backend: Backend, arrays: Mapping[Any, list[Array]], device: Any) -> dict[Any, float]:
    """For each key, the sum of its arrays' norms, from one read."""
    flat = [part for parts in arrays.values() for part in parts]
    norms = iter(backend.read(backend.magnitudes(flat, device)))
    return {key: sum(next(norms) for _ in parts) for key, parts in arrays.items()}


def _room(model: Model, stack: Stack) -> float:
    dtypes = {model.dtypes[piece.member] for piece in stack.pieces}
    return min(headroom(model.backend.xp, dtype) for dtype in dtypes)

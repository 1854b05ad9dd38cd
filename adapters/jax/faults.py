"""Tell the user of a step that was skipped: by an error, or under `jit` by a warning."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax.backend import BACKEND
from shampoo_ref.adapters.jax.stacks import TOO_LONG
from shampoo_ref.adapters.jax.state import ShampooState, stacks_of
from shampoo_ref.adapters.jax.step import Given, Plan, Taken
from shampoo_ref.backend import Array
from shampoo_ref.runtime import guards


def report(plan: Plan, given: Given, taken: Taken) -> ShampooState:
    """The next state. It depends on the warning, which XLA would otherwise remove."""
    state = taken.state
    if all(method.on_nonfinite == "skip" for method in plan.methods) or not taken.faults:
        return state
    if not isinstance(state.count, jax.core.Tracer):
        for member, entry in _culprits(plan, *jax.device_get((taken.faults, taken.overflows))):
            name, param = plan.slots[member].name, given.params[member] if given.params else None
            if entry == TOO_LONG:
                raise guards.overflow_error(name, plan.dtypes[member])
            raise guards.nonfinite_error(
                BACKEND,
                plan.methods[plan.slots[member].group],
                name,
                param,
                given.grads[member],
                entry,
            )
        return state

    def warn(skipped: Array, count: Array, culprit: Array) -> Array:
        if culprit >= 0:  # Otherwise the fault is in the other part of a `mixed`.
            warnings.warn(
                f"step {int(count) + 1} was skipped, since the gradient or the step of parameter "
                f"{plan.slots[int(culprit)].name!r} is not finite. state.skipped_steps counts "
                'such steps, and on_nonfinite="skip" skips them in silence',
                RuntimeWarning,
                stacklevel=1,
            )
        return skipped

    skipped, arguments = state.skipped_steps, (state.count, taken.culprit)
    warned = call_if(skipped > given.state.skipped_steps, warn, skipped, *arguments)
    return state._replace(skipped_steps=warned)


def call_if(flag: Array, function: Callable[..., Array], value: Array, *more: Any) -> Array:
    """`value`, passed through a function on the host if `flag` holds.

    A callback with effects, such as `jax.debug.callback`, would slow down every call of the `jit`.
    """

    def choose(flag: Array, value: Array, *more: Any) -> Array:
        def call() -> Array:
            result = jax.ShapeDtypeStruct(value.shape, value.dtype)
            return jnp.maximum(value, jax.pure_callback(function, result, value, *more))

        return jax.lax.cond(flag, call, lambda: value)

    return jax.custom_batching.sequential_vmap(choose)(flag, jnp.asarray(value), *more)


def _culprits(plan: Plan, faults: Any, overflows: Any) -> list[tuple[int, str]]:
    """Each fault's parameter and entry. An update that is only too long comes last."""
    found = [(member, TOO_LONG) for member, overflowed in overflows.items() if overflowed]
    for stack, flags in zip(stacks_of(plan.slots), faults, strict=True):
        members = [piece.member for piece in stack.pieces for _ in range(piece.blocks)]
        for entry, padded in flags.items():
            found += [(members[at], entry) for at in np.flatnonzero(padded[: stack.blocks])]
    return sorted(found, key=lambda fault: fault[1] == TOO_LONG)

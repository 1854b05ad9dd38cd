"""optax's `update` around the compiled step: check the input, and report a step that failed."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shampoo_ref.adapters.jax.backend import BACKEND, precision
from shampoo_ref.adapters.jax.stacks import TOO_LONG
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    describe,
    named_leaves,
    stacks_of,
)
from shampoo_ref.adapters.jax.step import Given, Taken, step, widest
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend.aliases import Tree
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.pure import slots_of

# A method, its options that are arrays or schedules, and the gradients, state and parameters.
Call = tuple[Method, Mapping[str, Any], Tree, ShampooState, Tree]


def update(calls: Sequence[Call]) -> list[tuple[Tree, ShampooState]]:
    """Each call's updates and next state. All of them take the step, or all skip it."""
    slots = [checked_slots(call[0], call[2], "the gradient of parameter") for call in calls]
    plans = tuple((call[0], its) for call, its in zip(calls, slots, strict=True))
    given = [_given(its, *call) for call, its in zip(calls, slots, strict=True)]
    with precision(widest(plans)):
        taken = step(plans, given)
    for plan, inputs, result in zip(plans, given, taken, strict=True):
        if plan[0].on_nonfinite == "raise" and not isinstance(result.state.count, jax.core.Tracer):
            _raise_on_fault(*plan, inputs, result)
    return [
        (jax.tree.unflatten(jax.tree.structure(call[2]), result.updates), result.state)
        for call, result in zip(calls, taken, strict=True)
    ]


def checked_slots(method: Method, tree: Tree, role: str = "parameter") -> tuple[Slot, ...]:
    leaves = named_leaves(tree)
    for name, leaf in leaves.items():
        guards.check_array(BACKEND, leaf, name, role)
    return slots_of(method, leaves)


def _given(
    slots: tuple[Slot, ...],
    method: Method,
    varying: Mapping[str, Any],
    updates: Tree,
    state: ShampooState,
    params: Tree,
) -> Given:
    check_made_for(state, describe(method, slots))
    values = {
        name: jax.tree.map(jnp.asarray, value(state.count)) if callable(value) else value
        for name, value in varying.items()
    }
    grads = [jnp.asarray(grad) for grad in jax.tree.leaves(updates)]
    needs_params = method.with_traced(values).needs_params
    if params is None and needs_params:
        raise ValueError("these options read the parameters: call update(grads, state, params)")
    dtypes = (getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params))
    if not (needs_params or jnp.float16 in dtypes):
        return Given(values, state, None, grads)
    arrays = guards.in_order(slots, named_leaves(params), "arrays")
    for slot, param, grad in zip(slots, arrays, grads, strict=True):
        guards.check_pair(BACKEND, slot, param, grad)
    return Given(values, state, [jnp.asarray(param) for param in arrays], grads)


def _raise_on_fault(method: Method, slots: tuple[Slot, ...], given: Given, taken: Taken) -> None:
    faults, overflows = jax.device_get((taken.faults, taken.overflows))
    too_long = [member for member, overflowed in overflows.items() if overflowed]
    for stack, flags in zip(stacks_of(slots), faults, strict=True):
        members = [piece.member for piece in stack.pieces for _ in range(piece.blocks)]
        too_long += [members[block] for block in flags.pop(TOO_LONG).nonzero()[0]]
        for entry, blocks in flags.items():
            if blocks.any():
                member = members[blocks.argmax()]
                arrays = given.params[member] if given.params else None, given.grads[member]
                raise guards.nonfinite_error(BACKEND, method, slots[member].name, *arrays, entry)
    for member in too_long:
        raise guards.overflow_error(slots[member].name, taken.updates[member].dtype)

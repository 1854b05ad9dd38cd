"""The optax transformation behind every algorithm."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import array_api_compat.numpy
import jax
import jax.numpy as jnp
import numpy as np
import optax

from shampoo_ref import guards
from shampoo_ref.adapters.jax.backend import JaxBackend, pack, precision, unpack, x64_is_off
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    describe,
    key_of,
    layout_of,
    named_leaves,
)
from shampoo_ref.aliases import Array, Entries, Tree
from shampoo_ref.backend import Backend
from shampoo_ref.blocks import assemble, by_region
from shampoo_ref.checkpoint import Checkpoint, CheckpointError, capture, restore
from shampoo_ref.optimizer import slots_of
from shampoo_ref.pipeline import advance_stack
from shampoo_ref.stages import Method
from shampoo_ref.state import Cohort, Slot, State, initial_entries, initial_state, stack_states
from shampoo_ref.summary import Summary, summarize

_BACKEND = JaxBackend()
_HOST = Backend(array_api_compat.numpy)


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The usual `init` and `update`, with a summary and portable checkpoints beside them."""

    method: Method

    @classmethod
    def create(cls, method: Method, varying: Mapping[str, Any]) -> Self:
        """`varying` overrides options of `method` with arrays, or with schedules."""
        created = cls(functools.partial(_init, method), functools.partial(_update, method, varying))
        created.method = method
        return created

    def summary(self, params: Tree) -> Summary:
        """Each parameter's blocks, factor sizes and state memory. It allocates nothing."""
        return summarize([self.method], _slots(self.method, params))

    def checkpoint(self, state: ShampooState, params: Tree) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        slots = _slots(self.method, params)
        check_made_for(state, describe(self.method, slots))
        with precision(self.method.state_dtype):
            on_host = jax.tree.map(lambda array: np.asarray(unpack(array)), state.stacks)
        layout = layout_of(slots)
        stacks = tuple(on_host[key_of(stack)] for stack in layout.stacks)
        cohort = Cohort(tuple(range(len(slots))), int(state.count), "cpu", layout, stacks)
        return capture(_HOST, [self.method], State(slots, (cohort,), {}, int(state.skipped_steps)))

    def restore(self, saved: Checkpoint, params: Tree) -> ShampooState:
        method, slots = self.method, _slots(self.method, params)
        loose = restore(_HOST, [method], slots, ["cpu"] * len(slots), saved).loose
        states = [
            loose.get(at) or initial_state(_HOST, method, s, "cpu") for at, s in enumerate(slots)
        ]
        steps = {held.steps: slot.name for slot, held in zip(slots, states, strict=True)}
        if len(steps) > 1:
            counts = ", ".join(f"{name!r} has taken {count}" for count, name in steps.items())
            raise CheckpointError(
                f"a transformation's parameters share one step count, but {counts}. Give them "
                "their own transformations, with optax.partition"
            )
        layout, packed = layout_of(slots), x64_is_off()
        entries = stack_states(_HOST, layout, states, "cpu")
        with precision(method.state_dtype):
            stacks = {key_of(stack): of for stack, of in zip(layout.stacks, entries, strict=True)}
            stacks = jax.tree.map(
                lambda x: pack(jnp.asarray(x)) if packed else jnp.asarray(x), stacks
            )
        counts32 = jnp.int32(max(steps, default=0)), jnp.int32(saved.skipped_steps)
        return ShampooState(*counts32, stacks, describe(method, slots))


def _slots(method: Method, tree: Tree, role: str = "parameter") -> tuple[Slot, ...]:
    leaves = named_leaves(tree)
    for name, leaf in leaves.items():
        guards.check_array(_BACKEND, leaf, name, role)
    return slots_of(method, leaves)


def _init(method: Method, params: Tree) -> ShampooState:
    slots = _slots(method, params)
    guards.check_capacity(_BACKEND, [method], slots, [jax.default_backend()] * len(slots))
    packed = x64_is_off()
    with precision(method.state_dtype):
        stacks = _initial_stacks(method, slots, packed)
    return ShampooState(jnp.int32(0), jnp.int32(0), stacks, describe(method, slots))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _initial_stacks(method: Method, slots: tuple[Slot, ...], packed: bool) -> dict[str, Entries]:
    stacks = {
        key_of(stack): initial_entries(_BACKEND, method, stack.blocks, stack.block, None)
        for stack in layout_of(slots).stacks
    }
    return jax.tree.map(pack, stacks) if packed else stacks


def _update(
    method: Method,
    varying: Mapping[str, Any],
    updates: Tree,
    state: ShampooState,
    params: Tree = None,
    **extra_args: Any,
) -> tuple[Tree, ShampooState]:
    slots = _slots(method, updates, "the gradient of parameter")
    check_made_for(state, describe(method, slots))
    values = {
        name: jax.tree.map(jnp.asarray, value(state.count)) if callable(value) else value
        for name, value in varying.items()
    }
    grads = [jnp.asarray(grad) for grad in jax.tree.leaves(updates)]
    arrays = None
    if method.with_traced(values).needs_params:
        if params is None:
            raise ValueError("these options read the parameters: call update(grads, state, params)")
        arrays = guards.in_order(slots, named_leaves(params), "arrays")
        for slot, param, grad in zip(slots, arrays, grads, strict=True):
            guards.check_pair(_BACKEND, slot, param, grad)
        arrays = [jnp.asarray(param) for param in arrays]
    with precision(method.state_dtype):
        steps, state, faults = _step(method, slots, values, state, arrays, grads)
    if method.on_nonfinite == "raise" and not isinstance(state.count, jax.core.Tracer):
        _raise_on_fault(method, slots, faults, arrays, grads)
    return jax.tree.unflatten(jax.tree.structure(updates), steps), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    method: Method,
    slots: tuple[Slot, ...],
    values: Mapping[str, Any],
    state: ShampooState,
    params: list[Array],
    grads: list[Array],
) -> tuple[list[Array], ShampooState, list[Entries]]:
    """The updates, the next state, and for each stack's entries, which blocks are not finite."""
    method = method.with_traced(jax.tree.map(lambda x: jnp.asarray(x, method.state_dtype), values))
    layout, k = layout_of(slots), optax.safe_increment(state.count)
    stacked_updates, stacks, faults = [], {}, []
    for stack in layout.stacks:
        old = jax.tree.map(unpack, state.stacks[key_of(stack)])
        update, new = advance_stack(_BACKEND, method, layout, stack, old, k, params, grads)
        stacked_updates.append(update)
        stacks[key_of(stack)] = new
        faults.append(jax.tree.map(_nonfinite_blocks, new | {"update": update}))
    skip = jnp.any(jnp.concatenate([jnp.zeros(1, bool), *jax.tree.leaves(faults)]))

    def unless_skipped(old: Array, new: Array) -> Array:
        return jnp.where(skip, old, pack(new) if old.dtype == "uint32" else new)

    regions = by_region(_BACKEND, layout, [jnp.where(skip, 0, each) for each in stacked_updates])
    updates = [
        assemble(jnp, slot.tiling, rows).astype(grad.dtype) if rows else grad
        for slot, rows, grad in zip(slots, regions, grads, strict=True)
    ]
    next_state = state._replace(
        count=unless_skipped(state.count, k),
        skipped_steps=state.skipped_steps + skip,
        stacks=jax.tree.map(unless_skipped, state.stacks, stacks),
    )
    return updates, next_state, faults


def _nonfinite_blocks(stack: Array) -> Array:
    return ~jnp.all(jnp.isfinite(stack), axis=tuple(range(1, stack.ndim)))


def _raise_on_fault(
    method: Method,
    slots: tuple[Slot, ...],
    faults: list[Entries],
    params: list[Array] | None,
    grads: list[Array],
) -> None:
    for stack, flags in zip(layout_of(slots).stacks, jax.device_get(faults), strict=True):
        for entry, blocks in flags.items():
            if blocks.any():
                members = [piece.member for piece in stack.pieces for _ in range(piece.blocks)]
                member = members[blocks.argmax()]
                arrays = params[member] if params else None, grads[member]
                raise guards.nonfinite_error(_BACKEND, method, slots[member].name, *arrays, entry)

"""The optax transformation behind every algorithm."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import array_api_compat.numpy
import jax
import jax.numpy as jnp
import numpy as np
import optax

from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, unpack, x64_is_off
from shampoo_ref.adapters.jax.mesh import mesh_of, place
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    describe,
    key_of,
    layout_of,
    named_leaves,
)
from shampoo_ref.adapters.jax.step import Faults, step
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array, Entries, Tree
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError, capture, restore
from shampoo_ref.runtime.pure import slots_of
from shampoo_ref.runtime.state import (
    Cohort,
    Slot,
    State,
    initial_entries,
    initial_state,
    stack_states,
)
from shampoo_ref.runtime.summary import Summary, summarize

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
        layout = layout_of(slots)
        entries = stack_states(_HOST, layout, states, "cpu")
        stacks = dict(zip(map(key_of, layout.stacks), entries, strict=True))
        return _new_state(method, slots, params, stacks, max(steps, default=0), saved.skipped_steps)


def _slots(method: Method, tree: Tree, role: str = "parameter") -> tuple[Slot, ...]:
    leaves = named_leaves(tree)
    for name, leaf in leaves.items():
        guards.check_array(BACKEND, leaf, name, role)
    return slots_of(method, leaves)


def _init(method: Method, params: Tree) -> ShampooState:
    slots = _slots(method, params)
    guards.check_capacity(BACKEND, [method], slots, [jax.default_backend()] * len(slots))
    return _new_state(method, slots, params, None, 0, 0)


def _new_state(
    method: Method, slots: tuple[Slot, ...], params: Tree, saved: Any, count: int, skipped: int
) -> ShampooState:
    on_mesh = [
        leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array) and mesh_of(leaf)
    ]
    packed = x64_is_off()
    with precision(method.state_dtype):
        arrays = _new_arrays(
            method, slots, packed, on_mesh[:1], saved, np.array([count, skipped], np.int32)
        )
    return ShampooState._make((*arrays, describe(method, slots)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def _new_arrays(
    method: Method, slots: tuple[Slot, ...], packed: bool, on_mesh: Tree, saved: Any, counts: Array
) -> tuple[Array, Array, dict[str, Entries]]:
    """`on_mesh` is there only to bring its devices into the computation."""

    def make() -> Tree:
        stacks = saved or {
            key_of(stack): initial_entries(BACKEND, method, stack.blocks, stack.block, None)
            for stack in layout_of(slots).stacks
        }
        return jax.tree.map(pack, stacks) if packed else stacks

    return counts[0], counts[1], place(make, mesh_of(on_mesh))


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
            guards.check_pair(BACKEND, slot, param, grad)
        arrays = [jnp.asarray(param) for param in arrays]
    with precision(method.state_dtype):
        steps, state, faults = step(method, slots, values, state, arrays, grads)
    if method.on_nonfinite == "raise" and not isinstance(state.count, jax.core.Tracer):
        _raise_on_fault(method, slots, faults, arrays, grads)
    return jax.tree.unflatten(jax.tree.structure(updates), steps), state


def _raise_on_fault(
    method: Method,
    slots: tuple[Slot, ...],
    faults: Faults,
    params: list[Array] | None,
    grads: list[Array],
) -> None:
    for stack, flags in zip(layout_of(slots).stacks, jax.device_get(faults), strict=True):
        for entry, blocks in flags.items():
            if blocks.any():
                members = [piece.member for piece in stack.pieces for _ in range(piece.blocks)]
                member = members[blocks.argmax()]
                arrays = params[member] if params else None, grads[member]
                raise guards.nonfinite_error(BACKEND, method, slots[member].name, *arrays, entry)

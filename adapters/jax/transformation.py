"""The optax transformation behind every algorithm."""

import functools
from collections.abc import Mapping
from typing import Any, Self, cast

import array_api_compat.numpy
import jax
import numpy as np
import optax

from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, unpack, x64_is_off
from shampoo_ref.adapters.jax.mesh import mesh_of, place
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    describe,
    is_placeholder,
    key_of,
    named_leaves,
    stacks_of,
)
from shampoo_ref.adapters.jax.update import checked_slots, update
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Entries, Tree
from shampoo_ref.runtime import capacity
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError, capture, restore
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import StackState, State, initial_entries, take_stack
from shampoo_ref.runtime.summary import Summary, summarize

_HOST = Backend(array_api_compat.numpy)


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The usual `init` and `update`, with a summary and portable checkpoints beside them."""

    method: Method
    varying: Mapping[str, Any]

    @classmethod
    def create(cls, method: Method, varying: Mapping[str, Any]) -> Self:
        """`varying` overrides options of `method` with arrays, or with schedules."""
        created = cls(
            functools.partial(_init, method, set()), functools.partial(_update, method, varying)
        )
        created.method, created.varying = method, varying
        return created

    def summary(self, params: Tree) -> Summary:
        """Each parameter's blocks, factor sizes and state memory. It allocates nothing."""
        return summarize([self.method], checked_slots(self.method, params))

    def checkpoint(self, state: ShampooState, params: Tree) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        slots = checked_slots(self.method, params)
        check_made_for(state, describe(self.method, slots))
        with precision(self.method.state_dtype):
            on_host = jax.tree.map(lambda array: np.asarray(unpack(array)), state.stacks)
        held = [StackState(stack, "cpu", on_host[key_of(stack)], {}) for stack in stacks_of(slots)]
        steps = dict.fromkeys(range(len(slots)), int(state.count))
        whole = State(slots, steps, held, skipped_steps=int(state.skipped_steps))
        return capture(_HOST, [self.method], whole)

    def restore(self, saved: Checkpoint, params: Tree) -> ShampooState:
        method, slots = self.method, checked_slots(self.method, params)
        state = restore(_HOST, [method], slots, ["cpu"] * len(slots), saved)
        steps = {state.steps.get(member, 0): slot.name for member, slot in enumerate(slots)}
        if len(steps) > 1:
            counts = ", ".join(f"{name!r} has taken {count}" for count, name in steps.items())
            raise CheckpointError(
                f"a transformation's parameters share one step count, but {counts}. Give them "
                "their own transformations, with optax.partition"
            )
        stacks = {key_of(s): take_stack(state, _HOST, method, s, "cpu") for s in stacks_of(slots)}
        return _new_state(method, slots, params, stacks, max(steps, default=0), saved.skipped_steps)


def _init(method: Method, structures: set[Any], params: Tree) -> ShampooState:
    """`structures` collects those of the states made so far."""
    if is_placeholder(params):
        # `optax.tree.map_params` asks which parts of a state are shaped like the parameters. None
        # is. If the state's structure is not known, each of its fields counts as one leaf.
        fields = jax.tree.structure(ShampooState._make([0] * len(ShampooState._fields)))
        structure = min(structures) if len(structures) == 1 else fields
        return cast(ShampooState, structure.unflatten([0] * structure.num_leaves))
    slots = checked_slots(method, params)
    leaves = named_leaves(params)
    capacity.check(BACKEND, [method], slots, [leaves[slot.name] for slot in slots])
    state = _new_state(method, slots, params, None, 0, 0)
    structures.add(jax.tree.structure(state))
    return state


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
            for stack in stacks_of(slots)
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
    return update([(method, varying, updates, state, params)])[0]

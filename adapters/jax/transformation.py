"""The optax transformation behind every algorithm."""

import functools
from typing import Any, Self, cast

import jax
import numpy as np
import optax

from shampoo_ref.adapters.jax import inspection
from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, x64_is_off
from shampoo_ref.adapters.jax.facts import check_made_for, describe
from shampoo_ref.adapters.jax.groups import Options
from shampoo_ref.adapters.jax.mesh import mesh_of, place
from shampoo_ref.adapters.jax.saving import HOST, as_checkpoint
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    is_placeholder,
    key_of,
    named_leaves,
    stacks_of,
)
from shampoo_ref.adapters.jax.update import update
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Entries, Tree
from shampoo_ref.runtime import capacity
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError
from shampoo_ref.runtime.fork import fork
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.resume import restore
from shampoo_ref.runtime.state import initial_entries, take_stack
from shampoo_ref.runtime.summary import Summary, summarize

Methods = tuple[Method, ...]


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The usual `init` and `update`, with a summary and portable checkpoints beside them."""

    options: Options

    @classmethod
    def create(cls, options: Options) -> Self:
        created = cls(functools.partial(_init, options, set()), functools.partial(_update, options))
        created.options = options
        return created

    def summary(self, params: Tree) -> Summary:
        """Each parameter's blocks, factor sizes, state memory and flops. It allocates nothing."""
        methods, _, slots = self.options.resolve(params)
        return summarize(methods, slots)

    def checkpoint(self, state: ShampooState, params: Tree) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        methods, _, slots = self.options.resolve(params)
        check_made_for(state, methods, slots)
        return as_checkpoint(state, methods[0], params)

    def read(self, state: ShampooState, params: Tree, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        methods, _, slots = self.options.resolve(params)
        check_made_for(state, methods, slots)
        return inspection.read(methods, slots, state, name, entry)

    def metrics(self, state: ShampooState, params: Tree) -> dict[str, Array]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        methods, _, slots = self.options.resolve(params)
        check_made_for(state, methods, slots)
        found: dict[str, Array] = inspection.metrics(slots, state)
        return found

    def restore(self, saved: Any, params: Tree, strict: bool = True) -> Any:
        """The state, from a `Checkpoint` or from a state that Orbax or Flax read with no target.

        Without `strict`, it forks a run that had other options, and gives the report too.
        """
        methods, _, slots = self.options.resolve(params)
        saved = as_checkpoint(saved, methods[0], params)
        if not strict:
            saved, report = fork(methods, slots, saved)
            return self.restore(saved, params), report
        state = restore(HOST, methods, slots, ["cpu"] * len(slots), saved)
        steps = {state.steps.get(member, 0): slot.name for member, slot in enumerate(slots)}
        if len(steps) > 1:
            taken = ", ".join(f"{name!r} has taken {count}" for count, name in steps.items())
            raise CheckpointError(
                f"a transformation's parameters share one step count, but {taken}. Give them "
                "their own transformations, with optax.partition"
            )
        stacks = {
            key_of(stack): take_stack(state, HOST, methods[stack.group], stack, "cpu")
            for stack in stacks_of(slots)
        }
        counts = max(steps, default=0), saved.skipped_steps
        return _new_state(methods, slots, params, stacks, *counts)


def _init(options: Options, structures: set[Any], params: Tree) -> ShampooState:
    """`structures` collects those of the states made so far."""
    if is_placeholder(params):
        # `optax.tree.map_params` asks which parts of a state are shaped like the parameters. None
        # is. If the state's structure is not known, each of its fields counts as one leaf.
        fields = jax.tree.structure(ShampooState._make([0] * len(ShampooState._fields)))
        structure = min(structures) if len(structures) == 1 else fields
        return cast(ShampooState, structure.unflatten([0] * structure.num_leaves))
    methods, _, slots = options.resolve(params)
    leaves = named_leaves(params)
    capacity.check(BACKEND, methods, slots, [leaves[slot.name] for slot in slots])
    state = _new_state(methods, slots, params, None, 0, 0)
    structures.add(jax.tree.structure(state))
    return state


def _new_state(
    methods: Methods, slots: tuple[Slot, ...], params: Tree, saved: Any, count: int, skipped: int
) -> ShampooState:
    on_mesh = [
        leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array) and mesh_of(leaf)
    ]
    packed = x64_is_off()
    with precision(max(method.state_dtype for method in methods)):
        arrays = _new_arrays(
            methods, slots, packed, on_mesh[:1], saved, np.array([count, skipped], np.int32)
        )
    return ShampooState._make((*arrays, describe(methods, slots)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def _new_arrays(
    methods: Methods,
    slots: tuple[Slot, ...],
    packed: bool,
    on_mesh: Tree,
    saved: Any,
    counts: Array,
) -> tuple[Array, Array, dict[str, Entries]]:
    """`on_mesh` is there only to bring its devices into the computation."""

    def make() -> Tree:
        stacks = {}
        for stack in stacks_of(slots):
            method, key = methods[stack.group], key_of(stack)
            new = BACKEND, method, stack.blocks, stack.block, stack.narrow, None
            stacks[key] = saved[key] if saved else initial_entries(*new)
            stacks[key] |= inspection.no_logs(method, slots, stack, stacks[key])
        return jax.tree.map(pack, stacks) if packed else stacks

    return counts[0], counts[1], place(make, mesh_of(on_mesh))


def _update(
    options: Options,
    updates: Tree,
    state: ShampooState,
    params: Tree = None,
    **extra_args: Any,
) -> tuple[Tree, ShampooState]:
    return update([(options, updates, state, params)])[0]

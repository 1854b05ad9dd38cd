"""The compiled step over all stacks. It is taken whole, or skipped and counted."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax import mesh as meshes
from shampoo_ref.adapters.jax.backend import BACKEND, precision
from shampoo_ref.adapters.jax.stacks import advance_stack, is_large
from shampoo_ref.adapters.jax.state import ShampooState, key_of, layout_of
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.runtime.blocks import assemble, by_region, gather
from shampoo_ref.runtime.layout import Layout
from shampoo_ref.runtime.state import Slot

# For each stack and entry, which blocks are not finite.
Faults = list[Entries]


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(
    method: Method,
    slots: tuple[Slot, ...],
    values: Mapping[str, Any],
    state: ShampooState,
    params: list[Array] | None,
    grads: list[Array],
) -> tuple[list[Array], ShampooState, Faults]:
    """`values` are the traced options. `params` is None unless the method reads them."""
    mesh = meshes.mesh_of((grads, state))
    shardings = meshes.sharding_like((grads, state, state.count), mesh)
    run = meshes.let_compiler_shard(functools.partial(_step, method, slots, mesh), mesh, shardings)

    def one_run(*arrays: Any) -> Any:
        with precision(method.state_dtype):
            return run(*arrays)

    # One run at a time under `vmap`. Batching the operations themselves would happen outside the
    # float64 scope, refresh on every step, and put batched `eigh` calls side by side.
    in_turn = jax.custom_batching.sequential_vmap(one_run)
    result: tuple[list[Array], ShampooState, Faults] = in_turn(values, state, params, grads)
    return result


def _step(
    method: Method,
    slots: tuple[Slot, ...],
    mesh: Any,
    values: Mapping[str, Any],
    state: ShampooState,
    params: list[Array] | None,
    grads: list[Array],
) -> tuple[list[Array], ShampooState, Faults]:
    layout, k = layout_of(slots), optax.safe_increment(state.count)
    take = functools.partial(_take, method, layout, mesh, (values, k), params, grads)
    due = [method.delegate(stack.block).refreshes(k) for stack in layout.stacks]
    if any(map(is_large, layout.stacks)) and not any(flag is True for flag in due):
        # A second program, for the steps between refreshes, which never copies the roots.
        programs = functools.partial(take, True), functools.partial(take, False)
        taken = jax.lax.cond(jnp.array(due).any(), *programs, state.stacks)
    else:
        taken = take(True, state.stacks)
    stacked_updates, stacks, faults, skip = taken

    regions = by_region(BACKEND, layout, [jnp.where(skip, 0, each) for each in stacked_updates])
    updates = [
        assemble(jnp, slot.tiling, rows).astype(grad.dtype) if rows else grad
        for slot, rows, grad in zip(slots, regions, grads, strict=True)
    ]
    count = jnp.where(skip, state.count, k)
    return updates, ShampooState(count, state.skipped_steps + skip, stacks, state.made_for), faults


def _take(
    method: Method,
    layout: Layout,
    mesh: Any,
    shared: Any,
    params: list[Array] | None,
    grads: list[Array],
    may_refresh: bool,
    held: dict[str, Entries],
) -> tuple[list[Array], dict[str, Entries], Faults, Array]:
    """The stacked updates, the next stacks, the faults, and whether the step is skipped."""
    advance = functools.partial(advance_stack, method, may_refresh)
    updates, staged, faults = [], {}, []
    for stack in layout.stacks:
        grad, param = (
            arrays and gather(BACKEND, layout, stack, arrays, method.state_dtype)
            for arrays in (grads, params)
        )
        old = held[key_of(stack)]
        given = meshes.fit((old, grad, param), stack.blocks, mesh)
        update, new, flags = meshes.map_blocks(advance, mesh, shared, given)
        updates.append(meshes.fit(update, stack.blocks))
        staged[key_of(stack)] = {name: meshes.fit(new[name], len(old[name])) for name in new}
        unchanged = dict.fromkeys(old, jnp.zeros(stack.blocks, bool))
        faults.append(unchanged | meshes.fit(flags, stack.blocks))
    skip = jnp.any(jnp.concatenate([jnp.zeros(1, bool), *jax.tree.leaves(faults)]))
    stacks = {
        key: old | {name: jnp.where(skip, old[name], new) for name, new in staged[key].items()}
        for key, old in held.items()
    }
    return updates, stacks, faults, skip

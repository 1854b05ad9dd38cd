"""The compiled step over all stacks. It is taken whole, or skipped and counted."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax import mesh as meshes
from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, unpack
from shampoo_ref.adapters.jax.state import ShampooState, key_of, layout_of
from shampoo_ref.aliases import Array, Entries
from shampoo_ref.blocks import assemble, by_region, gather
from shampoo_ref.layout import block_entries
from shampoo_ref.pipeline import advance
from shampoo_ref.stages import Method, Step
from shampoo_ref.state import Slot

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
    stacked_updates, stacks, faults = [], {}, []
    for stack in layout.stacks:
        grad, param = (
            arrays and gather(BACKEND, layout, stack, arrays, method.state_dtype)
            for arrays in (grads, params)
        )
        old = state.stacks[key_of(stack)]
        given = meshes.fit((old, grad, param), stack.blocks, mesh)
        advance_blocks = functools.partial(_advance_in_chunks, method)
        update, new, flags = meshes.map_blocks(advance_blocks, mesh, (values, k), given)
        stacked_updates.append(meshes.fit(update, stack.blocks))
        stacks[key_of(stack)] = {name: meshes.fit(new[name], len(old[name])) for name in old}
        faults.append(meshes.fit(flags, stack.blocks))
    skip = jnp.any(jnp.concatenate([jnp.zeros(1, bool), *jax.tree.leaves(faults)]))

    regions = by_region(BACKEND, layout, [jnp.where(skip, 0, each) for each in stacked_updates])
    updates = [
        assemble(jnp, slot.tiling, rows).astype(grad.dtype) if rows else grad
        for slot, rows, grad in zip(slots, regions, grads, strict=True)
    ]
    count, stacks = jax.tree.map(
        functools.partial(jnp.where, skip), (state.count, state.stacks), (k, stacks)
    )
    return updates, ShampooState(count, state.skipped_steps + skip, stacks, state.made_for), faults


def _advance_in_chunks(method: Method, shared: Any, stacks: Any) -> Any:
    """Loop over equal parts of a large stack, so that the scratch arrays stay small."""
    blocks, *block = stacks[1].shape
    entries = block_entries(tuple(block))
    most = max(1, BACKEND.stack_entries(None, blocks * entries) // entries)
    size = max(n for n in range(1, min(int(most), blocks) + 1) if blocks % n == 0)
    if size == blocks:
        return _advance_blocks(method, shared, stacks)
    chunks = jax.tree.map(lambda stack: stack.reshape(-1, size, *stack.shape[1:]), stacks)
    results = jax.lax.map(functools.partial(_advance_blocks, method, shared), chunks)
    return jax.tree.map(lambda result: result.reshape(blocks, *result.shape[2:]), results)


def _advance_blocks(method: Method, shared: Any, stacks: Any) -> tuple[Array, Entries, Entries]:
    (values, k), (old, grad, param) = shared, stacks
    method = method.with_traced(jax.tree.map(lambda value: jnp.asarray(value, grad.dtype), values))
    context = Step(BACKEND, len(grad), grad.shape[1:], grad.dtype, None, k, grad, param)
    update, new = advance(method, context, jax.tree.map(unpack, old))
    stored = {name: pack(new[name]) if old[name].dtype == "uint32" else new[name] for name in old}
    return update, stored, jax.tree.map(_nonfinite_blocks, new | {"update": update})


def _nonfinite_blocks(stack: Array) -> Array:
    return ~jnp.all(jnp.isfinite(stack), axis=tuple(range(1, stack.ndim)))

"""One stack's part of the compiled step, with little scratch memory.

XLA maps a large program's scratch afresh on every call, which can cost more than the products.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shampoo_ref.adapters.jax.backend import BACKEND, pack, unpack
from shampoo_ref.adapters.tuning import gpu
from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.runtime.layout import Stack, block_entries
from shampoo_ref.runtime.run_stack import advance

# The update, the entries that changed, and for each of these, which blocks are not finite.
Advanced = tuple[Array, Entries, Entries]

_LARGE_ENTRIES = 2**17
# A part's entries on a CPU, by whether the step may refresh: solvers need much more scratch.
_CPU_PART_ENTRIES = {True: 2**18, False: 2**20}


def is_large(stack: Stack) -> bool:
    return stack.blocks * block_entries(stack.block) >= _LARGE_ENTRIES


def advance_stack(method: Method, may_refresh: bool, shared: Any, stacks: Any) -> Advanced:
    """`shared` is (values, k), and `stacks` is (old, grad, param). Large ones go in equal parts."""
    grad = stacks[1]
    blocks, entries = len(grad), block_entries(grad.shape[1:])
    most = _CPU_PART_ENTRIES[may_refresh] if jax.default_backend() == "cpu" else gpu.STACK_ENTRIES
    fitting = range(1, min(most // entries, blocks) + 1)
    size = max((count for count in fitting if blocks % count == 0), default=1)
    run = functools.partial(_advance, method, may_refresh, shared)
    if size == blocks:
        return run(stacks)

    # Mapping over reshaped stacks, in place of offsets, would make XLA copy the state.
    def advance_part(first: Array) -> Advanced:
        return run(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), stacks))

    parts = lax.map(advance_part, jnp.arange(0, blocks, size))
    advanced: Advanced = jax.tree.map(lambda x: x.reshape(blocks, *x.shape[2:]), parts)
    return advanced


def _advance(method: Method, may_refresh: bool, shared: Any, stacks: Any) -> Advanced:
    (values, k), (old, grad, param) = shared, stacks
    values = jax.tree.map(lambda value: jnp.asarray(value, grad.dtype), values)
    method = method.with_traced(values)
    if not may_refresh:
        method = method.delegate(grad.shape[1:]).with_traced({"refreshes": lambda k: False})
    context = Step(BACKEND, len(grad), grad.shape[1:], grad.dtype, None, k, grad, param)
    before = jax.tree.map(unpack, old)
    update, after = advance(method, context, before)
    new = {name: array for name, array in after.items() if array is not before[name]}
    stored = {name: pack(new[name]) if old[name].dtype == "uint32" else new[name] for name in new}
    return update, stored, jax.tree.map(_nonfinite_blocks, new | {"update": update})


def _nonfinite_blocks(stack: Array) -> Array:
    """A sum is XLA's quickest reduction, and this one cannot overflow."""
    return ~jnp.isfinite(jnp.sum(stack * 2.0**-40, axis=tuple(range(1, stack.ndim))))

"""One stack's part of the compiled step. A large stack goes in parts, which need little scratch."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shampoo_ref.adapters.jax.backend import BACKEND, pack, unpack
from shampoo_ref.adapters.tuning import gpu
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import LOG, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime import screen
from shampoo_ref.runtime.carry import advance_with_carry
from shampoo_ref.runtime.layout import block_entries

TOO_LONG = "too long"  # The fault of an update that is finite, but could overflow its parameter.

_LARGE_ENTRIES = 2**20
_CPU_PART_ENTRIES = 2**18


class Blocks(NamedTuple):
    """Arrays with a stack's block axis first."""

    entries: Entries
    moves: Array  # The gradient, until the update takes its place.
    param: Array
    faults: Entries  # For each entry and the update, which blocks are not finite.
    identities: Array


class Setting(NamedTuple):
    """What all the blocks of a stack share. The method's options may be traced."""

    method: Method
    k: Array
    room: float  # The norm of a block's update must be below this.
    narrow: str


def is_large(blocks: Blocks) -> bool:
    return len(blocks.moves) * _block_entries(blocks) >= _LARGE_ENTRIES


def advance_whole(setting: Setting, blocks: Blocks) -> Blocks:
    """The entries that change, the update, and the faults."""
    method, k, room, narrow = setting
    grad, param = jax.tree.map(lambda x: x.astype(method.state_dtype), (blocks.moves, blocks.param))
    context = Step(BACKEND, len(grad), grad.shape[1:], grad.dtype, None, k, grad, param)
    context.identities = lambda: blocks.identities
    before = _unpacked(blocks.entries)
    update, after = advance_with_carry(method, context, before, narrow)
    new = {name: array for name, array in after.items() if array is not before[name]}
    faults = {name: _nonfinite_blocks(x) for name, x in new.items() if not name.startswith(LOG)}
    length = BACKEND.norms(update * (1 / room))
    faults |= {"update": ~jnp.isfinite(length), TOO_LONG: length >= 1}
    stored = {n: pack(x) if blocks.entries[n].dtype == "uint32" else x for n, x in new.items()}
    moves = update.astype(blocks.moves.dtype)
    return Blocks(stored, moves, None, blocks.faults | faults, blocks.identities)


def vouches(setting: Setting, blocks: Blocks) -> Array:
    """As the eager screen: whether the step is sure to be finite, with one flag for each block."""
    method, parts = setting.method, _divisible(setting.method, blocks)
    arrays = {name: x for name, x in parts.entries.items() if not name.startswith(LOG)}
    arrays |= {"grad": parts.moves, "param": parts.param}
    rounds, size = _rounds(parts)

    def squares(number: Array) -> Any:
        part = jax.tree.map(unpack, _slice(arrays, number * size, size))
        return jax.tree.map(lambda x: jnp.sum(x.astype(method.state_dtype) ** 2), part)

    norms = jax.tree.map(lambda x: jnp.sqrt(x.sum()), lax.map(squares, jnp.arange(rounds)))
    norms["param"] = 0.0 if blocks.param is None else norms["param"]
    sure = screen.vouches(method, blocks.moves.shape[1:], norms, setting.room)
    return jnp.full(len(blocks.moves), sure)


def advance_in_place(setting: Setting, blocks: Blocks, write: Array) -> Blocks:
    """The next `blocks`, if told to `write`. Otherwise it is a rehearsal, which only finds faults.

    XLA updates a loop's arrays in place.
    """
    parts = _divisible(setting.method, blocks)
    rounds, size = _rounds(parts)
    parts = lax.fori_loop(0, rounds, functools.partial(_write_part, setting, write, size), parts)
    entries, moves = jax.tree.map(lambda x, like: x.reshape(like.shape), parts[:2], blocks[:2])
    faults = {name: x.reshape(len(moves), -1).any(axis=1) for name, x in parts.faults.items()}
    return Blocks(entries, moves, blocks.param, faults, blocks.identities)


def _write_part(setting: Setting, write: Array, size: int, number: Array, blocks: Blocks) -> Blocks:
    # The last part may reach back over blocks that have had their step.
    first = jnp.minimum(number * size, len(blocks.moves) - size)
    unvisited = first + jnp.arange(size) >= number * size
    old = _slice(blocks, first, size)
    new = advance_whole(setting, old)
    sound = write & unvisited & ~jnp.stack(list(new.faults.values())).any(axis=0)

    def put(chosen: Array, whole: Array, before: Array, after: Array) -> Array:
        part = jnp.where(chosen.reshape(size, *[1] * (after.ndim - 1)), after, before)
        return lax.dynamic_update_slice_in_dim(whole, part, first, 0)

    entries = {n: put(sound, blocks.entries[n], old.entries[n], x) for n, x in new.entries.items()}
    faults = {n: put(unvisited, blocks.faults[n], old.faults[n], x) for n, x in new.faults.items()}
    moves = put(sound, blocks.moves, old.moves, new.moves)
    return Blocks(blocks.entries | entries, moves, blocks.param, faults, blocks.identities)


def _divisible(method: Method, blocks: Blocks) -> Blocks:
    """AdamW treats each entry alone, so the rows of a huge embedding can count as blocks."""
    if not method.is_entrywise or blocks.moves.ndim < 3 or method.log_metrics:
        return blocks
    entries, moves, param = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), blocks[:3])
    faults = {name: x.repeat(blocks.moves.shape[1]) for name, x in blocks.faults.items()}
    return Blocks(entries, moves, param, faults, blocks.identities.repeat(blocks.moves.shape[1], 0))


def _rounds(blocks: Blocks) -> tuple[int, int]:
    """How many parts there are, and the blocks in each."""
    count, entries = len(blocks.moves), _block_entries(blocks)
    most = _CPU_PART_ENTRIES if jax.default_backend() == "cpu" else gpu.STACK_ENTRIES
    largest = min(max(most // entries, 1), count)
    size = min(range(largest, largest // 2, -1), key=lambda size: -count % size)
    return math.ceil(count / size), size


def _block_entries(blocks: Blocks) -> int:
    return block_entries(blocks.moves.shape[1:], jax.eval_shape(_unpacked, blocks.entries))


def _unpacked(entries: Entries) -> Entries:
    return {name: unpack(array) for name, array in entries.items()}


def _slice(arrays: Any, first: Array, size: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), arrays)


def _nonfinite_blocks(stack: Array) -> Array:
    """A sum is XLA's quickest reduction, and this one cannot overflow."""
    return ~jnp.isfinite(
        jnp.sum(
            stack.astype(jnp.promote_types(stack.dtype, "float32")) * 2.0**-40,
            axis=tuple(range(1, stack.ndim)),
        )
    )

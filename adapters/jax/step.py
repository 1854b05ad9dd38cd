"""The compiled step over all stacks. It is taken whole, or skipped and counted.

As in the eager step, some stacks are staged, and large ones that the screen can vouch for are
written in place. A compiled program cannot choose to stage those after all, since it would always
hold the memory for it. Where the screen fails, it rehearses them without writing, and then writes.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from shampoo_ref.adapters import tuning
from shampoo_ref.adapters.jax import mesh as meshes
from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, unpack
from shampoo_ref.adapters.jax.state import ShampooState, key_of, stacks_of
from shampoo_ref.algorithms.method import LOG, Method, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime import screen
from shampoo_ref.runtime.blocks import assemble, by_region, rows_of
from shampoo_ref.runtime.layout import Piece, Slot, Stack, block_entries, identities
from shampoo_ref.runtime.stages import advance_with_carry

# One stack's part of the compiled step. A large stack goes in parts, which need little scratch.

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
    extras: Entries


class Setting(NamedTuple):
    """What all the blocks of a stack share. The method's options may be traced."""

    method: Method
    k: Array
    room: float  # The norm of a block's update must be below this.
    narrow: str
    numbers: Entries  # The extra inputs that are not arrays.


def is_large(method: Method, blocks: Blocks) -> bool:
    return len(blocks.moves) * _block_entries(method, blocks) >= _LARGE_ENTRIES


def advance_whole(setting: Setting, blocks: Blocks) -> Blocks:
    """The entries that change, the update, and the faults."""
    method, k, room, narrow, numbers = setting
    grad, param = jax.tree.map(lambda x: x.astype(method.state_dtype), (blocks.moves, blocks.param))
    context = Step(BACKEND, len(grad), grad.shape[1:], grad.dtype, None, k, grad, param)
    context.identities = lambda: blocks.identities
    context.extras = {n: jnp.asarray(x, grad.dtype) for n, x in (blocks.extras | numbers).items()}
    before = _unpacked(blocks.entries)
    update, after = advance_with_carry(method, context, before, narrow)
    new = {name: array for name, array in after.items() if array is not before[name]}
    faults = {name: _nonfinite_blocks(x) for name, x in new.items() if not name.startswith(LOG)}
    length = BACKEND.norms(update * (1 / room))
    faults |= {"update": ~jnp.isfinite(length), TOO_LONG: length >= 1}
    stored = {n: pack(x) if blocks.entries[n].dtype == "uint32" else x for n, x in new.items()}
    moves = update.astype(blocks.moves.dtype)
    return Blocks(stored, moves, None, blocks.faults | faults, blocks.identities, {})


def vouches(setting: Setting, blocks: Blocks) -> Array:
    """As the eager screen: whether the step is sure to be finite, with one flag for each block."""
    method, parts = setting.method, _divisible(setting.method, blocks)
    arrays = {name: x for name, x in parts.entries.items() if not name.startswith(LOG)}
    arrays |= {"grad": parts.moves, "param": parts.param}
    rounds, size = _rounds(setting.method, parts)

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
    rounds, size = _rounds(setting.method, parts)
    parts = lax.fori_loop(0, rounds, functools.partial(_write_part, setting, write, size), parts)
    entries, moves = jax.tree.map(lambda x, like: x.reshape(like.shape), parts[:2], blocks[:2])
    faults = {name: x.reshape(len(moves), -1).any(axis=1) for name, x in parts.faults.items()}
    return blocks._replace(entries=entries, moves=moves, faults=faults)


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
    return blocks._replace(entries=blocks.entries | entries, moves=moves, faults=faults)


def _divisible(method: Method, blocks: Blocks) -> Blocks:
    """AdamW treats each entry alone, so the rows of a huge embedding can count as blocks."""
    if not method.is_entrywise or blocks.moves.ndim < 3 or method.log_metrics:
        return blocks
    entries, moves, param = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), blocks[:3])
    faults = {name: x.repeat(blocks.moves.shape[1]) for name, x in blocks.faults.items()}
    return Blocks(
        entries, moves, param, faults, blocks.identities.repeat(blocks.moves.shape[1], 0), {}
    )


def _rounds(method: Method, blocks: Blocks) -> tuple[int, int]:
    """How many parts there are, and the blocks in each."""
    count, entries = len(blocks.moves), _block_entries(method, blocks)
    most = _CPU_PART_ENTRIES if jax.default_backend() == "cpu" else tuning.GPU_STACK_ENTRIES
    largest = min(max(most // entries, 1), count)
    size = min(range(largest, largest // 2, -1), key=lambda size: -count % size)
    return math.ceil(count / size), size


def _block_entries(method: Method, blocks: Blocks) -> int:
    return block_entries(method, blocks.moves.shape[1:], jax.eval_shape(_unpacked, blocks.entries))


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


class Plan(NamedTuple):
    """What is static about one transformation's step."""

    methods: tuple[Method, ...]
    slots: tuple[Slot, ...]
    dtypes: tuple[Any, ...]  # The parameters'.


Plans = tuple[Plan, ...]


class Given(NamedTuple):
    values: list[dict[str, Any]]  # Each group's traced options.
    state: ShampooState
    params: list[Array] | None
    grads: list[Array]
    numbers: dict[str, Array]
    extras: dict[str, list[Array]]


class Taken(NamedTuple):
    updates: list[Array]
    state: ShampooState
    faults: list[Entries]  # For each stack and entry, which blocks are not finite.
    overflows: dict[int, Array]  # For each float16 parameter, whether it would overflow.
    culprit: Array  # A parameter with either kind of fault, or −1. A mesh can send it to the host.


def widest(plans: Plans) -> str:
    return max(method.state_dtype for plan in plans for method in plan.methods)


@functools.partial(jax.jit, static_argnums=0)
def step(plans: Plans, given: list[Given]) -> list[Taken]:
    mesh = meshes.mesh_of([(each.grads, each.state) for each in given])
    templates = [Taken(g.grads, g.state, *[g.state.count] * 3) for g in given]
    shardings = meshes.sharding_like(templates, mesh)
    run = meshes.let_compiler_shard(functools.partial(_step, plans, mesh), mesh, shardings)

    def one_run(given: list[Given]) -> Any:
        with precision(widest(plans)):
            return run(given)

    # One run at a time under `vmap`. Batching the operations themselves would happen outside the
    # float64 scope, refresh on every step, and put batched `eigh` calls side by side.
    taken: list[Taken] = jax.custom_batching.sequential_vmap(one_run)(given)
    return taken


def _step(plans: Plans, mesh: Any, given: list[Given]) -> list[Taken]:
    parts = [_Part(plan, mesh, each) for plan, each in zip(plans, given, strict=True)]
    jobs = [job for part in parts for job in part.jobs]
    for job in jobs:
        if not job.in_place:
            job.blocks = job.run(advance_whole, job.blocks)
    overflows = [part.overflows() for part in parts]
    skip = _any([overflows, [job.blocks.faults for job in jobs if not job.in_place]])
    in_place = [job for job in jobs if job.in_place]
    if in_place:
        _advance_in_place(in_place, ~skip)
        skip |= _any([job.blocks.faults for job in in_place])
    return [part.taken(skip, found) for part, found in zip(parts, overflows, strict=True)]


def _advance_in_place(jobs: Sequence["_Job"], go: Array) -> None:
    def one_pass(carry: tuple[Array, Array, list[Blocks]]) -> tuple[Array, Array, list[Blocks]]:
        _, write, held = carry
        held = [
            job.run(advance_in_place, blocks, write) for job, blocks in zip(jobs, held, strict=True)
        ]
        return ~write & ~_any([blocks.faults for blocks in held]), jnp.array(True), held

    vouched = jnp.concatenate([job.run(vouches, job.blocks) for job in jobs]).all()
    start = go, vouched, [job.blocks for job in jobs]
    _, _, held = jax.lax.while_loop(lambda carry: carry[0], one_pass, start)
    for job, blocks in zip(jobs, held, strict=True):
        job.blocks = blocks


def _any(flags: Any) -> Array:
    return jnp.concatenate([jnp.zeros(1, bool), *map(jnp.ravel, jax.tree.leaves(flags))]).any()


class _Job:
    """One stack. `blocks` has its inputs, padded for the mesh, and later its results."""

    def __init__(self, part: "_Part", stack: Stack) -> None:
        self.method, values = part.methods[stack.group], part.given.values[stack.group]
        self.mesh, self.shared = part.mesh, (values, part.k, part.given.numbers)
        self.stack, self.old = stack, part.given.state.stacks[key_of(stack)]
        members = sorted({piece.member for piece in stack.pieces})
        dtypes = [part.dtypes[member] for member in members if member not in part.fragile]
        self.room = min((screen.headroom(jnp, dtype) for dtype in dtypes), default=math.inf)

        wide = jnp.result_type(*(part.update_dtypes[member] for member in members))
        reads_param = self.method.with_traced(values).needs_params or stack.narrow
        param = self._gather(part.given.params or (), wide) if reads_param else None
        faults = dict.fromkeys([*self.old, "update", TOO_LONG], jnp.zeros(stack.blocks, bool))
        blocks = Blocks(
            self.old,
            self._gather(part.given.grads, wide),
            param,
            faults,
            jnp.asarray(identities(part.slots, stack)),
            {
                name: self._gather(x, self.method.state_dtype)
                for name, x in part.given.extras.items()
            },
        )
        self.blocks: Blocks = meshes.fit(blocks, stack.blocks, self.mesh)
        may_vouch = screen.has_ceiling(self.method, stack.block) and not part.fragile
        self.in_place = may_vouch and is_large(self.method, blocks)

    def _gather(self, arrays: Sequence[Array], dtype: Any) -> Array:
        stack, parts = self.stack, []
        for piece in stack.pieces:
            rows = rows_of(jnp, arrays[piece.member], piece)
            parts.append(self._spread(self._spread(rows, piece).reshape(-1, *stack.block)))
        return self._spread(
            meshes.fit(jnp.concatenate(parts).astype(dtype), stack.blocks, self.mesh)
        )

    def scatter(self, skip: Array) -> Iterator[tuple[Piece, Array]]:
        """Each piece, with its rows of the update."""
        stack, moves = self.stack, jnp.where(skip, 0, self._spread(self.blocks.moves))
        parts = BACKEND.split(moves, [piece.blocks for piece in stack.pieces])
        for piece, part in zip(stack.pieces, parts, strict=True):
            yield piece, self._spread(self._spread(part).reshape(-1, *stack.block[1:]), piece)

    def _spread(self, array: Array, piece: Piece | None = None) -> Array:
        """FSDP shards the first axis. Where that is also cut into blocks, the last one serves."""
        is_cut = any(each.box.grid[0] > 1 for each in self.stack.pieces)
        if piece is not None and piece.box.grid[0] == 1:
            return array
        return meshes.within_blocks(array, self.mesh, -1 if is_cut else -len(self.stack.block))

    def run(self, function: Callable[..., Any], blocks: Blocks, *more: Array) -> Any:
        """Each device takes its own blocks."""

        def on_device(shared: Any, blocks: Blocks) -> Any:
            values, k, numbers, *more = shared
            values = jax.tree.map(lambda x: jnp.asarray(x, self.method.state_dtype), values)
            method = self.method.with_traced(values).delegate(self.stack.block)
            method = method.with_traced(
                {"log_metrics": self.method.log_metrics, "seed": self.method.seed}
            )
            return function(
                Setting(method, k, self.room, self.stack.narrow, numbers), blocks, *more
            )

        return meshes.map_blocks(on_device, self.mesh, (*self.shared, *more), blocks)

    def entries(self, skip: Array) -> Entries:
        new = {name: meshes.fit(x, len(self.old[name])) for name, x in self.blocks.entries.items()}
        if self.in_place:
            return new
        return self.old | {name: jnp.where(skip, self.old[name], new[name]) for name in new}


class _Part:
    """The stacks of one transformation."""

    def __init__(self, plan: Plan, mesh: Any, given: Given) -> None:
        (self.methods, self.slots, self.dtypes), self.mesh, self.given = plan, mesh, given
        self.k = optax.safe_increment(given.state.count)
        self.update_dtypes = list(map(jnp.result_type, given.grads, self.dtypes))
        self.fragile = {
            m for m, dtype in enumerate(self.dtypes) if screen.overflows_easily(jnp, dtype)
        }
        self.jobs = [_Job(self, stack) for stack in stacks_of(self.slots)]

    def overflows(self) -> dict[int, Array]:
        updates = self._updates(jnp.array(False)) if self.fragile else []
        params = self.given.params or ()
        return {m: ~screen.fits(jnp, params[m], updates[m], self.dtypes[m]) for m in self.fragile}

    def taken(self, skip: Array, overflows: dict[int, Array]) -> Taken:
        old = self.given.state
        count = jnp.where(skip, old.count, self.k)
        entries = {key_of(job.stack): job.entries(skip) for job in self.jobs}
        state = ShampooState(count, old.skipped_steps + skip, entries, old.made_for)
        faults = [job.blocks.faults for job in self.jobs]
        owners = [jnp.where(flag, member, -1) for member, flag in overflows.items()]
        for job, flags in zip(self.jobs, faults, strict=True):
            members = [piece.member for piece in job.stack.pieces for _ in range(piece.blocks)]
            members += members[-1:] * (len(job.blocks.moves) - len(members))
            at_fault = functools.reduce(operator.or_, flags.values())
            owners.append(jnp.where(at_fault, np.array(members, np.int32), -1).max())
        culprit = functools.reduce(jnp.maximum, owners, jnp.int32(-1))
        return Taken(self._updates(skip), state, faults, overflows, culprit)

    def _updates(self, skip: Array) -> list[Array]:
        pieces = defaultdict(list)
        for job in self.jobs:
            for piece, rows in job.scatter(skip):
                pieces[piece.member].append((piece, rows))
        return [
            assemble(jnp, slot.tiling, by_region(jnp, slot.tiling, pieces[member])).astype(dtype)
            if member in pieces
            else jnp.zeros(slot.tiling.shape, dtype)
            for member, (slot, dtype) in enumerate(zip(self.slots, self.update_dtypes, strict=True))
        ]

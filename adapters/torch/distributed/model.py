"""A model over many processes: each computes its own blocks, and all take the step or refuse it."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import division as comparison
from shampoo_ref.adapters.torch.distributed.division import Division, Divisions, Part, alone
from shampoo_ref.adapters.torch.distributed.ranks import is_sharded, local, local_gradient
from shampoo_ref.algorithms.method import Method
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import arrange, as_box, as_rows, by_region
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.model import Extras, Model
from shampoo_ref.runtime.state import State

_SKIPPABLE = {kind.__name__: kind for kind in (guards.BadStepError, guards.NonFiniteError)}


class DistributedModel(Model):
    """`check` leaves only this process's blocks of each DTensor in `params` and `grads`.

    The step must use `methods`, which leave weight decay to the shards where they can.
    """

    in_place = True

    def __init__(
        self,
        methods: Sequence[Method],
        state: State,
        params: list[Tensor],
        divisions: Divisions,
        extras: Extras,
    ) -> None:
        super().__init__(BACKEND, state, params, [param.grad for param in params], extras)
        self.tensors, self.all_divisions, self.meeting = params, divisions, divisions.meeting()
        pairs = list(zip(params, self.slots, strict=True))
        self.divisions = [divisions.by_param.get(x) or alone(x, slot) for x, slot in pairs]
        self.divided = {param: slot for param, slot in pairs if param in divisions.by_param}
        steps = [state.steps.get(m, 0) for m, param in enumerate(params) if param in self.divided]
        self.description = comparison.describe(methods, self.divided, steps)
        self.methods, self.shrinks = list(methods), [0.0] * len(methods)
        sharded = {slot.group for param, slot in pairs if is_sharded(param)}
        for group in sharded - {slot.group for slot in self.slots if slot.narrow}:
            method = methods[group]
            plain = _without_decay(method)
            if plain:
                self.methods[group], self.shrinks[group] = plain, method.lr * method.weight_decay
        self._unsent: list[list[int]] = []
        self._land: Callable[[], None] = lambda: None

    def check(self) -> dict[int, Any]:
        """Before any gradient travels: every process must have the same ones, all finite."""
        failure, digest = None, comparison.digest(self.description)
        try:
            devices = self._check_here()
        except Exception as error:  # Whatever it is, the others must not be left waiting.
            failure = error
        mine = failure is not None, not self.all_divisions.compared, digest, -digest
        failed, compare, highest, lowest = self.meeting.open("step", mine)
        if failed:
            raise self._shared(failure)
        if highest != -lowest:
            raise comparison.difference(self.meeting.share(self.description))
        if compare:
            comparison.require_equal_replicas(
                self.meeting.share(comparison.fingerprints(self.divided))
            )
            self.all_divisions.compared = True
        self._fetch_own_blocks([m for m in devices if is_sharded(self.tensors[m])])
        return devices

    @contextlib.contextmanager
    def together(self, needed: bool = True) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:
            failure, self.shrinks = error, [0.0] * len(self.shrinks)
            self.waiting.clear()
            while self._unsent:  # The others are waiting for these, so they get updates of zero.
                self._send_next()
            self.finish()
        if needed:
            failed, torn = self.meeting.maximum([failure is not None, self.state.torn])
            self.state.torn = bool(torn)
            failure = self._shared(failure) if failed else None
        if failure is not None:
            raise failure

    def waves(self) -> Iterator[list[int]]:
        """One for each bucket, whose results then travel while the next wave is computed."""
        members = [m for m in self.state.devices if self.slots[m].tiling.regions]
        self._unsent = buckets(members, self.divisions, self._kind_of_result)
        left = {n: held.stack.pieces[0].member for n, held in enumerate(self.state.stacks)}
        while self._unsent:
            wave = [number for number, first in left.items() if first <= self._unsent[0][-1]]
            yield wave
            for number in wave:
                del left[number]
            self.state.torn = True
            self._send_next()

    def copy_to(self, member: int, device: Any) -> None:
        """The results are written into the shards, so nothing is brought back."""
        for arrays in (self.params, self.grads, *self.extras.values()):
            held = arrays[member]
            if isinstance(held, list):
                arrays[member] = [None if rows is None else rows.to(device) for rows in held]
            elif held is not None:
                arrays[member] = held.to(device)

    def waits(self, member: int) -> bool:
        return False  # Only until its bucket is whole.

    def finish(self) -> None:
        land, self._land = self._land, lambda: None
        land()

    def _check_here(self) -> dict[int, Any]:
        devices = super().check()
        grads = [local(self.grads[member]) for member in devices]
        norms = BACKEND.read(list(map(BACKEND.magnitude, grads)))
        for member, grad, norm in zip(devices, grads, norms, strict=True):
            name = self.slots[member].name
            guards.check_writable(BACKEND, local(self.tensors[member]), name)
            if not (math.isfinite(norm) or guards.is_finite(BACKEND, grad)):
                raise guards.nonfinite_gradient(name)
        return {m: local(self.tensors[m]).device for m in devices}

    def _shared(self, failure: Exception | None) -> Exception:
        """The processes tell each other why they failed, and whether that step may be skipped."""
        told = self.meeting.share(failure and (type(failure).__name__, str(failure)))
        failures = {rank: each for rank, each in told.items() if each}
        fatal = [rank for rank, (kind, _) in failures.items() if kind not in _SKIPPABLE]
        if failure is not None and dist.get_rank() in fatal:
            return failure
        kind, message = failures[min(fatal or failures)]
        if fatal:
            return RuntimeError(f"the step failed on another rank, {fatal[0]}. {kind}: {message}")
        return _SKIPPABLE[kind](message)

    def _fetch_own_blocks(self, members: list[int]) -> None:
        needed = [m for m in members if self._returns_values(m)]
        for member in members:
            self.params[member] = None
        self._fetch(self.grads, {m: local_gradient(self.tensors[m]) for m in members})
        for arrays in self.extras.values():
            self._fetch(arrays, {m: _shard_like(arrays[m], self.tensors[m]) for m in members})
        self._fetch(self.params, {m: local(self.tensors[m]) for m in needed})

    def _fetch(self, arrays: list[Any], shards: dict[int, Tensor]) -> None:
        def kind(member: int) -> Any:
            return (
                shards[member].dtype,
                shards[member].device,
                self.divisions[member].gradients_stay,
            )

        for bucket in buckets(list(shards), self.divisions, kind):
            arrival = to_owners([self.divisions[m] for m in bucket], [shards[m] for m in bucket])
            for member, rows in zip(bucket, arrival(), strict=True):
                arrays[member] = rows

    def _returns_values(self, member: int) -> bool:
        """Whether a block's owner has the parameter. New values are then narrower than updates."""
        slot, division = self.slots[member], self.divisions[member]
        if division.team.size == 1 and not is_sharded(self.tensors[member]):
            return False  # Nothing travels, and adding also serves parameters that share memory.
        return division.is_replicated or bool(slot.narrow) or self.methods[slot.group].needs_params

    def _kind_of_result(self, member: int) -> tuple[Any, Any, bool]:
        dtype = getattr(torch, self.methods[self.slots[member].group].state_dtype)
        dtype = self.dtypes[member] if self._returns_values(member) else dtype
        return (
            dtype,
            local(self.tensors[member]).device,
            self.divisions[member].results_stay,
        )

    def _send_next(self) -> None:
        dtype, device, _ = self._kind_of_result(self._unsent[0][0])
        like, results = torch.empty(0, dtype=dtype, device=device), []
        for member in self._unsent[0]:
            slot, pieces = self.slots[member], self.waiting.pop(member, ())
            updates = by_region(BACKEND.xp, slot.tiling, pieces) if pieces else _zeros(slot, like)
            before = self.params[member] if self._returns_values(member) else None
            param, shrink = self.tensors[member], self.shrinks[slot.group]
            results.append(Result(self.divisions[member], param, updates, before, shrink))
        earlier, self._land = self._land, to_holders(results, like)
        del self._unsent[0]
        earlier()


def _zeros(slot: Slot, like: Tensor) -> "Rows":
    return [
        like.new_zeros(()).expand(len(held) * region.block[0], *region.block[1:])
        for region, held in zip(slot.tiling.regions, slot.share, strict=True)
    ]


def _shard_like(array: Any, param: Any) -> Tensor:
    """This process's part of a DTensor, once that is laid out as the parameter is."""
    return local(array.redistribute(param.device_mesh, param.placements))


def _without_decay(method: Method) -> Method | None:
    """If only its weight decay reads the parameters. Of a variant, that cannot be known."""
    plain = method.with_traced({"weight_decay": 0.0})
    only_shrinks = method.lr * method.weight_decay <= 1  # So it cannot overflow.
    is_read = plain.needs_params or method.log_metrics  # The update's metric includes the decay.
    return plain if method.is_built_in and only_shrinks and not is_read else None


# Each number travels once: a gradient to its block's owner, and the result to its holders.

# A bucket holds about this many entries of each process's shards.
_BUCKET_ENTRIES = 2**21
_XP = BACKEND.xp

Rows = list[Any]  # For each region, this process's blocks as rows, or None.


class Result(NamedTuple):
    """The updates of the blocks that this process owns."""

    division: Division
    param: Tensor
    updates: Rows
    before: Tensor | Rows | None  # Those blocks of the parameter. If given, new values travel.
    shrink: float  # The weight decay ηλ that is still to apply.


def buckets(
    members: Sequence[int], divisions: Sequence[Division], key: Callable[[int], Hashable]
) -> list[list[int]]:
    """Runs of members with one key, the same on every rank, ordered by their last."""
    filling: dict[Hashable, tuple[list[int], float]] = {}
    full = []
    for member in members:
        division = divisions[member]
        kind = division.team, key(member)
        bucket, entries = filling.pop(kind, ([], 0))
        bucket.append(member)
        entries += (
            math.prod(division.tiling.shape) * len(set(division.replicas)) / division.team.size
        )
        if entries < _BUCKET_ENTRIES:
            filling[kind] = bucket, entries
        else:
            full.append(bucket)
    return sorted([*full, *(bucket for bucket, _ in filling.values())], key=max)


def to_owners(divisions: Sequence[Division], shards: Sequence[Tensor]) -> Callable[[], list[Rows]]:
    """Start to send these local shards. The result waits, and gives this process's blocks."""
    team, like = divisions[0].team, shards[0]
    merged = list(map(_merged, divisions, shards))
    sent = [division.in_my_replica(division.held) for division in divisions]
    due = [division.in_my_replica(division.owned) for division in divisions]
    parts = [
        [merged[at][part.in_shard] for at, part in _of(sent, rank)] for rank in range(team.size)
    ]
    arrival = team.exchange(parts, _sizes(due), like, divisions[0].gradients_stay)

    def finish() -> list[Rows]:
        boxes = [[like.new_empty(box.extent) for _, box in each.boxes] for each in divisions]
        for at, part, values in _unpack(due, arrival()):
            boxes[at][part.box][part.in_box] = values
        return list(map(_as_regions, divisions, boxes))

    return finish


def to_holders(results: Sequence[Result], like: Tensor) -> Callable[[], None]:
    """Start to send these results. The result waits, and writes them into the local shards."""
    divisions = [result.division for result in results]
    team, boxes = divisions[0].team, list(map(_outgoing, results))
    sent, due = [each.owned for each in divisions], [each.held for each in divisions]
    parts = [
        [boxes[at][part.box][part.in_box] for at, part in _of(sent, rank)]
        for rank in range(team.size)
    ]
    arrival = team.exchange(parts, _sizes(due), like, divisions[0].results_stay)
    landing = [(result.param, result.before is None, result.shrink) for result in results]

    def finish() -> None:
        shards = [local(param) for param, _, _ in landing]
        merged = list(map(_merged, divisions, shards))
        for at, part, values in _unpack(due, arrival()):
            view, (_, is_update, shrink) = merged[at][part.in_shard], landing[at]
            if is_update:
                view.add_(values.add_(view, alpha=-shrink) if shrink else values)
            else:
                view.copy_(values)
        for division, shard, array, (param, _, _) in zip(
            divisions, shards, merged, landing, strict=True
        ):
            if array.data_ptr() != shard.data_ptr():  # Merging its axes made a copy.
                view = arrange(_XP, division.tiling, shard)
                view.copy_(array.view(view.shape))
            torch.autograd.graph.increment_version(param)

    return finish


def _outgoing(result: Result) -> list[Tensor]:
    division, before = result.division, result.before
    updates = _as_boxes(division, result.updates)
    if before is None:
        return updates
    if isinstance(before, list):
        olds = _as_boxes(division, before)
    else:
        whole = _merged(division, before)
        olds = [whole[box.slices] for _, box in division.boxes]
    updates = [x.to(old.device) for x, old in zip(updates, olds, strict=True)]
    if result.shrink:
        updates = [x.add(old, alpha=-result.shrink) for x, old in zip(updates, olds, strict=True)]
    return [old + update for old, update in zip(olds, updates, strict=True)]


def _merged(division: Division, shard: Tensor) -> Tensor:
    lengths = tuple(map(len, division.shards[division.team.rank]))
    merged: Tensor = arrange(_XP, division.tiling, shard).reshape(lengths)
    return merged


def _as_regions(division: Division, boxes: Sequence[Tensor]) -> Rows:
    regions: Rows = [[] for _ in division.tiling.regions]
    for (number, box), array in zip(division.boxes, boxes, strict=True):
        regions[number].append(as_rows(_XP, array, box))
    return [concat(_XP, parts) if parts else None for parts in regions]


def _as_boxes(division: Division, regions: Rows) -> list[Tensor]:
    boxes, taken = [], [0] * len(regions)
    for number, box in division.boxes:
        first, taken[number] = taken[number], taken[number] + box.blocks * box.block[0]
        boxes.append(as_box(_XP, regions[number][first : taken[number]], box))
    return boxes


def _of(routes: Sequence[list[list[Part]]], rank: int) -> Iterator[tuple[int, Part]]:
    """What goes between this process and one rank, for each parameter in turn."""
    return ((at, part) for at, by_rank in enumerate(routes) for part in by_rank[rank])


def _sizes(routes: Sequence[list[list[Part]]]) -> list[int]:
    return [sum(part.size for _, part in _of(routes, rank)) for rank in range(len(routes[0]))]


def _unpack(routes: Sequence[list[list[Part]]], flat: Tensor) -> Iterator[tuple[int, Part, Tensor]]:
    parts = [each for rank in range(len(routes[0])) for each in _of(routes, rank)]
    pieces = flat.split_with_sizes([part.size for _, part in parts])
    return ((at, part, x.view(part.shape)) for (at, part), x in zip(parts, pieces, strict=True))

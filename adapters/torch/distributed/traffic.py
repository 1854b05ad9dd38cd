"""Each number travels once: a gradient to its block's owner, and the result to its holders."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.distributed.division import Division
from shampoo_ref.adapters.torch.distributed.routes import Part
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.blocks import arrange, as_box, as_rows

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
        bucket, entries = filling.pop(kind := (division.team, key(member)), ([], 0))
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
        shards = [tensors.local(param) for param, _, _ in landing]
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

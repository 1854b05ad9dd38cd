"""Indices only: which entries of a parameter go between a shard's holder and a block's owner.

Both see the parameter with its axes merged. A shard then holds a rising list of indices along each
axis, so what a box of blocks takes from it is a plain slice.
"""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.adapters.torch.distributed.tensors import Indices, compact
from shampoo_ref.backend import Shape
from shampoo_ref.runtime.tiling import Region, Tiling

Shard = tuple[Indices, ...]
Share = tuple[range, ...]


class Part(NamedTuple):
    """The entries that one of an owner's boxes has in common with one shard."""

    box: int
    in_box: tuple[Any, ...]
    in_shard: tuple[slice, ...]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def merged_shard(tiling: Tiling, held: Sequence[Indices]) -> Shard:
    """From the indices along each of the parameter's own axes."""
    axes = [(tiling.shape[axis], held[axis]) for axis in tiling.order or range(len(held))]
    if any(len(indices) == 0 for _, indices in axes):
        return (range(0),) * len(tiling.merged)
    shard: list[Indices] = []
    for merged in tiling.merged:
        indices: Indices = range(1)
        covered = 1
        while covered < merged:
            length, more = axes.pop(0)
            indices = compact(np.add.outer(np.multiply(indices, length), more).ravel())
            covered *= length
        shard.append(indices)
    return tuple(shard)


def boxes_of(tiling: Tiling, share: Share) -> list[tuple[int, Region]]:
    """The boxes that cover an owner's blocks, each with its region's number."""
    return [(n, box) for n, held in enumerate(share) for box in tiling.regions[n].boxes(held)]


def parts_between(boxes: Sequence[tuple[int, Region]], shard: Shard) -> list[Part]:
    parts = []
    for number, (_, box) in enumerate(boxes):
        cuts = [
            slice(bisect.bisect_left(held, cut.start), bisect.bisect_left(held, cut.stop))
            for held, cut in zip(shard, box.slices, strict=True)
        ]
        if all(cut.start < cut.stop for cut in cuts):
            within = [
                compact(np.subtract(held[cut], start))
                for held, cut, start in zip(shard, cuts, box.start, strict=True)
            ]
            runs = [slice(each.start, each.stop) for each in within if isinstance(each, range)]
            in_box = tuple(runs) if len(runs) == len(within) else np.ix_(*within)
            parts.append(Part(number, in_box, tuple(cuts), tuple(map(len, within))))
    return parts


def shares_by_shard(tiling: Tiling, shards: Sequence[Shard]) -> tuple[Share, ...] | None:
    """If only a batch axis is sharded, each rank can own blocks that it holds already."""
    if not tiling.regions or len(tiling.regions[0].block) == len(tiling.merged):
        return None
    arrays = [shard[0] for shard in shards if isinstance(shard[0], range)]
    whole = all(tuple(map(len, x[1:])) == tiling.merged[1:] for x in shards if len(x[0]))
    if not whole or len(arrays) < len(shards) or len(set(arrays)) == 1:
        return None
    shares = []
    for rank, held in enumerate(arrays):
        replicas, at = arrays.count(held), arrays[:rank].count(held)
        each = [region.blocks // tiling.merged[0] for region in tiling.regions]
        blocks = [range(held.start * count, held.stop * count) for count in each]
        shares.append(
            tuple(x[len(x) * at // replicas : len(x) * (at + 1) // replicas] for x in blocks)
        )
    return tuple(shares)

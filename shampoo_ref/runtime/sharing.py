"""Shapes only: divide blocks among processes by cost."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.balance import flops
from shampoo_ref.runtime.layout import Share
from shampoo_ref.runtime.state import Slot


def divide(
    methods: Sequence[Method], slots: Sequence[Slot], loads: list[float]
) -> list[tuple[Share, ...]]:
    """Each slot's share for each process. `loads` has one cost per process, and is added to.

    Every process takes an equal run of a region's blocks. What is left over goes to the least
    loaded, and the costliest blocks are dealt first.
    """
    regions = [
        (flops(methods[slot.group], region.block), member, number, region.blocks)
        for member, slot in enumerate(slots)
        for number, region in enumerate(slot.tiling.regions)
    ]
    ranks = range(len(loads))
    runs = {}
    for cost, member, number, blocks in sorted(regions, key=lambda region: -region[0]):
        each, left_over = divmod(blocks, len(loads))
        idle = set(sorted(ranks, key=loads.__getitem__)[:left_over])
        counts = [each + (rank in idle) for rank in ranks]
        loads[:] = [load + count * cost for load, count in zip(loads, counts, strict=True)]
        runs[member, number] = [range(*run) for run in pairwise(accumulate(counts, initial=0))]
    return [
        tuple(tuple(runs[member, n][rank] for n in range(len(slot.share))) for rank in ranks)
        for member, slot in enumerate(slots)
    ]

"""Share work among threads and processes, by a rough cost of each block's step."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.refreshing import longest_interval
from shampoo_ref.backend import Shape
from shampoo_ref.runtime.layout import Slot

# An eigendecomposition, and a pass through memory, in the flops of a product that takes as long.
_EIGH_CUBIC, _EIGH_QUADRATIC = 10, 2000
_FLOPS_PER_PASS = 50
_PASSES = 4


def flops(method: Method, block: Shape, refresh: float | None = None) -> float:
    """`refresh` is 1 on a step that refreshes and 0 on another. By default, it is the average."""
    products, sizes = method.cost(block)
    share = refresh_share(method) if refresh is None else refresh
    roots = sum(_EIGH_CUBIC * n**3 + _EIGH_QUADRATIC * n**2 for n in sizes)
    return products + math.prod(block) * _PASSES * _FLOPS_PER_PASS + share * roots


def arithmetic(method: Method, block: Shape) -> float:
    """The flops of an average step, with no allowance for what else takes time."""
    products, sizes = method.cost(block)
    return products + refresh_share(method) * sum(_EIGH_CUBIC * n**3 for n in sizes)


def refresh_share(method: Method) -> float:
    return 1 / longest_interval(getattr(method, "refresh_every", 1))


def divide(
    methods: Sequence[Method], slots: Sequence[Slot], loads: list[float]
) -> list[tuple[tuple[range, ...], ...]]:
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

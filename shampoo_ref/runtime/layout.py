"""Shapes only: how parameters are merged, cut into blocks, and grouped into stacks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shampoo_ref.backend.aliases import Shape


class Region(NamedTuple):
    """A box of equal blocks within a merged parameter. Its blocks count in row-major order."""

    start: Shape
    grid: Shape
    block: Shape

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def extent(self) -> Shape:
        return tuple(count * size for count, size in zip(self.grid, self.block, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.extent, strict=True))


class Tiling(NamedTuple):
    """A parameter's blocks. Each axis has a run of full blocks, a remainder, or both."""

    shape: Shape
    merged: Shape
    runs_per_axis: Shape
    regions: tuple[Region, ...]


class Piece(NamedTuple):
    """The box of one region's blocks that lies in one stack."""

    member: int
    region: int
    offset: int  # Of its first block, among those of the region that this process holds.
    blocks: int
    box: Region
    slices: tuple[slice, ...] | None  # None if the box is the whole parameter.


class Stack(NamedTuple):
    block: Shape
    blocks: int
    pieces: tuple[Piece, ...]


class Layout(NamedTuple):
    tilings: tuple[Tiling, ...]
    stacks: tuple[Stack, ...]


# For each region of a parameter, the blocks that this process holds.
Share = tuple[range, ...]


def merged_shape(shape: Shape, merge: int | str | None) -> Shape:
    if merge is None or (isinstance(merge, str) and len(shape) <= 2):
        return shape or (1,)
    if isinstance(merge, str):
        cut = 1 if merge == "first" else -1
        return math.prod(shape[:cut]), math.prod(shape[cut:])
    merged: list[int] = []
    for size in reversed(shape):
        if merged and merged[0] * size <= merge:
            merged[0] *= size
        elif size != 1:
            merged.insert(0, size)
    return tuple(merged) or (1,)


def tile(shape: Shape, merge: int | str | None, block_size: int | None) -> Tiling:
    merged = merged_shape(shape, merge)
    runs = [_runs(size, block_size or size) if size else [] for size in merged]
    regions = tuple(Region(*zip(*choice, strict=True)) for choice in itertools.product(*runs))
    return Tiling(shape, merged, tuple(map(len, runs)), regions)


def whole_share(tiling: Tiling) -> Share:
    return tuple(range(region.blocks) for region in tiling.regions)


def block_entries(block: Shape) -> int:
    """Roughly how many numbers a block's state has: its momentum, and a factor for each axis."""
    return math.prod(block) * (1 + len(block))


def plan(
    tilings: Sequence[Tiling],
    shares: Sequence[Share],
    stack_entries: Callable[[Shape, int], float] = lambda block, blocks: math.inf,
) -> Layout:
    """Group equal blocks into even stacks, of up to about `stack_entries(block, blocks)` numbers.

    By default, each shape of block has one stack.
    """
    by_block: dict[Shape, list[tuple[int, int, range]]] = defaultdict(list)
    for member, (tiling, share) in enumerate(zip(tilings, shares, strict=True)):
        for number, (region, held) in enumerate(zip(tiling.regions, share, strict=True)):
            if held:
                by_block[region.block].append((member, number, held))
    stacks = []
    for block, holdings in by_block.items():
        total = sum(len(held) for _, _, held in holdings)
        entries = total * block_entries(block)
        # A power of two, so that the stacks share out evenly among threads.
        count = 2 ** math.ceil(math.log2(max(1, entries / stack_entries(block, total))))
        per_stack = math.ceil(total / count)
        for pieces in _fill_stacks(tilings, holdings, per_stack):
            stacks.append(Stack(block, sum(piece.blocks for piece in pieces), tuple(pieces)))
    return Layout(tuple(tilings), tuple(stacks))


def boxes(region: Region, taken: range) -> Iterator[Region]:
    """Cover a run of a region's blocks with boxes, in order."""
    for corner, grid in _boxes(region.grid, taken.start, taken.stop):
        offsets = zip(region.start, corner, region.block, strict=True)
        yield Region(tuple(at + count * size for at, count, size in offsets), grid, region.block)


def _runs(size: int, block_size: int) -> list[tuple[int, int, int]]:
    """(start, count, length) of an axis's full blocks and of its remainder."""
    count, remainder = divmod(size, block_size)
    runs = [(0, count, block_size), (size - remainder, 1, remainder)]
    return [run for run in runs if run[1] and run[2]]


def _fill_stacks(
    tilings: Sequence[Tiling], holdings: Sequence[tuple[int, int, range]], per_stack: int
) -> list[list[Piece]]:
    stacks: list[list[Piece]] = []
    room = 0
    for member, number, held in holdings:
        offset = 0
        while offset < len(held):
            if room == 0:
                stacks.append([])
                room = per_stack
            taken = held[offset : offset + room]
            for box in boxes(tilings[member].regions[number], taken):
                slices = None if box.extent == tilings[member].merged else box.slices
                stacks[-1].append(Piece(member, number, offset, box.blocks, box, slices))
                offset += box.blocks
            room -= len(taken)
    return stacks


def _boxes(grid: Shape, first: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cover a row-major range of a grid's cells with (corner, extent) boxes, in order."""
    row = math.prod(grid[1:])
    while first < stop:
        index, offset = divmod(first, row)
        whole_rows = 0 if offset else (stop - first) // row
        if whole_rows:
            yield (index,) + (0,) * len(grid[1:]), (whole_rows, *grid[1:])
            first += whole_rows * row
        else:
            end = min(stop - index * row, row)
            for corner, extent in _boxes(grid[1:], offset, end):
                yield (index, *corner), (1, *extent)
            first = index * row + end

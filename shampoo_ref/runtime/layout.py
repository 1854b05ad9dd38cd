"""Shapes only: how parameters are merged, cut into blocks, and grouped into stacks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Entries, Shape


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


class Slot(NamedTuple):
    """What is fixed about a parameter. `group` picks its method."""

    name: str
    group: int
    tiling: Tiling
    share: tuple[range, ...]  # For each region, the blocks that this process holds.

    @classmethod
    def create(cls, name: str, shape: Shape, method: Method, group: int = 0) -> "Slot":
        return cls(name, group, tile(tuple(shape), method.merge, method.block_size), ()).whole()

    def whole(self) -> "Slot":
        """The slot of a process that holds every block."""
        return self._replace(share=tuple(range(region.blocks) for region in self.tiling.regions))


class Piece(NamedTuple):
    """The box of one region's blocks that lies in one stack."""

    member: int  # The parameter's place among the slots.
    tiling: Tiling
    region: int
    offset: int  # Of its first block, among those of the region that this process holds.
    blocks: int
    box: Region
    slices: tuple[slice, ...] | None  # None if the box is the whole parameter.
    is_verbatim: bool  # Whether the blocks, end to end, are the parameter as it stands.


class Stack(NamedTuple):
    """Equal blocks, of one parameter or of several, that take their step together."""

    block: Shape
    blocks: int
    pieces: tuple[Piece, ...]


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


def block_entries(block: Shape, entries: Entries) -> int:
    """Roughly how many numbers a block's step works on, given any stack of its state."""
    return max(math.prod(block) * (1 + len(block)), factor_entries(entries))


def factor_entries(entries: Entries) -> int:
    return sum(math.prod(x.shape[1:]) for name, x in entries.items() if name.startswith("factor"))


def plan(
    slots: Mapping[int, Slot],
    most_blocks: Callable[[Shape, int], float] = lambda block, blocks: math.inf,
) -> list[Stack]:
    """Group equal blocks into even stacks, of up to about `most_blocks(block, blocks)` each.

    By default, each shape of block has one stack.
    """
    by_block: dict[Shape, list[tuple[int, int, range]]] = defaultdict(list)
    for member, slot in slots.items():
        for number, (region, held) in enumerate(zip(slot.tiling.regions, slot.share, strict=True)):
            if held:
                by_block[region.block].append((member, number, held))
    stacks = []
    for block, holdings in by_block.items():
        total = sum(len(held) for _, _, held in holdings)
        # A power of two, so that the stacks share out evenly among threads.
        count = 2 ** math.ceil(math.log2(max(1, total / most_blocks(block, total))))
        per_stack = math.ceil(total / count)
        for pieces in _fill_stacks(slots, holdings, per_stack):
            stacks.append(Stack(block, sum(piece.blocks for piece in pieces), tuple(pieces)))
    return stacks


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
    slots: Mapping[int, Slot], holdings: Sequence[tuple[int, int, range]], per_stack: int
) -> list[list[Piece]]:
    stacks: list[list[Piece]] = []
    room = 0
    for member, number, held in holdings:
        offset, tiling = 0, slots[member].tiling
        while offset < len(held):
            if room == 0:
                stacks.append([])
                room = per_stack
            taken = held[offset : offset + room]
            for box in boxes(tiling.regions[number], taken):
                slices = None if box.extent == tiling.merged else box.slices
                verbatim = box.extent == tiling.merged == tiling.shape and box.blocks == box.grid[0]
                piece = Piece(member, tiling, number, offset, box.blocks, box, slices, verbatim)
                stacks[-1].append(piece)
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

"""Shapes only: how one parameter's axes are batched, merged and cut into blocks."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from shampoo_ref.backend import Shape

Axes = tuple[int, ...]


class Region(NamedTuple):
    """A box of equal blocks within a merged parameter. Its blocks count in row-major order.

    `start` and `grid` have the batch axis too, if there is one. `block` does not.
    """

    start: Shape
    grid: Shape
    block: Shape

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def cell(self) -> Shape:
        """A block's length along each axis of the grid."""
        return (1, *self.block)[-len(self.grid) :]

    @property
    def extent(self) -> Shape:
        return tuple(count * size for count, size in zip(self.grid, self.cell, strict=True))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.extent, strict=True))

    @property
    def lies_end_to_end(self) -> bool:
        """Whether the box, read in row-major order, is one block after another."""
        return math.prod(self.grid[len(self.grid) - len(self.block) + 1 :]) == 1

    def boxes(self, taken: range) -> Iterator["Region"]:
        """Cover a run of its blocks with boxes, in order."""
        for corner, grid in _boxes(self.grid, taken.start, taken.stop):
            offsets = zip(self.start, corner, self.cell, strict=True)
            yield Region(tuple(at + count * size for at, count, size in offsets), grid, self.block)


class Tiling(NamedTuple):
    """A parameter's blocks. Each merged axis has runs of equal lengths, which make the regions."""

    shape: Shape
    order: Axes | None  # What brings the batch axes to the front, unless they are there.
    merged: Shape  # The batch axes count as one, and come first.
    runs_per_axis: Shape
    regions: tuple[Region, ...]

    @property
    def arranged(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order) if self.order else self.shape


@functools.lru_cache(maxsize=4096)
def tile(shape: Shape, batch_axes: Axes | None, merge: Any, block_size: Any) -> Tiling:
    """A ValueError says why the options do not fit the shape."""
    batch, groups = group_axes(shape, batch_axes, merge)
    merged = tuple(math.prod(shape[axis] for axis in group) for group in groups)
    cuts = block_size if isinstance(block_size, tuple) else (block_size,) * len(merged)
    if len(cuts) != len(merged):
        raise ValueError(
            f"block_size has {len(cuts)} entries, but after batch_axes and merge the shape is "
            f"{merged}. Give one length for all axes, or give this parameter options of its own"
        )
    runs, order = list(map(_runs, merged, cuts)), None
    if batch:
        merged = (math.prod(shape[axis] for axis in batch), *merged)
        runs.insert(0, _runs(merged[0], 1))
        if batch[-1] >= len(batch):
            order = (*batch, *(axis for axis in range(len(shape)) if axis not in batch))
    chosen = (tuple(zip(*choice, strict=True)) for choice in itertools.product(*runs))
    regions = tuple(Region(start, grid, cell[bool(batch) :]) for start, grid, cell in chosen)
    return Tiling(shape, order, merged, tuple(map(len, runs)), regions)


def group_axes(shape: Shape, batch_axes: Axes | None, merge: Any) -> tuple[Axes, list[Axes]]:
    """The batch axes in rising order, and the axes that make each axis of a block."""
    given, rank = batch_axes or (), len(shape)
    batch = tuple(sorted({axis % rank for axis in given if -rank <= axis < rank}))
    if len(batch) != len(given):
        raise ValueError(f"batch_axes={given} are not distinct axes of its shape, {shape}")
    rest = tuple(axis for axis in range(rank) if axis not in batch)
    if merge is None or (isinstance(merge, str) and len(rest) <= 2):
        return batch, [(axis,) for axis in rest] or [()]
    if isinstance(merge, str):
        cut = 1 if merge == "first" else -1
        return batch, [rest[:cut], rest[cut:]]
    groups: list[Axes] = []
    for axis in (axis for axis in reversed(rest) if shape[axis] != 1):
        if groups and shape[axis] * math.prod(shape[other] for other in groups[0]) <= merge:
            groups[0] = (axis, *groups[0])
        else:
            groups.insert(0, (axis,))
    return batch, groups or [()]


def _runs(size: int, cut: int | Shape | None) -> list[tuple[int, int, int]]:
    """(start, count, length) of each run of equal pieces along an axis."""
    if not isinstance(cut, tuple):
        count, remainder = divmod(size, cut or size or 1)
        runs = [(0, count, cut or size), (size - remainder, 1, remainder)]
        return [run for run in runs if run[1] and run[2]]
    if sum(cut) != size:
        raise ValueError(f"block_size's lengths {cut} sum to {sum(cut)}, but the axis has {size}")
    runs, start = [], 0
    for length, equal in itertools.groupby(cut):
        count = len(list(equal))
        runs.append((start, count, length))
        start += count * length
    return runs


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

"""Move arrays between parameters and stacks.

Blocks travel as "rows": laid end to end along their first axis. A parameter that is cut along
that axis alone, or not at all, is in this form already, so the common case costs no reshape.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shampoo_ref.backend import Array, Backend
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.layout import Piece, Region, Slot, Stack, Tiling, boxes


def gather(backend: Backend, stack: Stack, arrays: Sequence[Array], dtype: Any) -> Array:
    """The stack's blocks of `arrays`, in `dtype`. Each array is whole, or from `cut_share`."""
    xp = backend.xp
    parts = [rows_of(xp, arrays[piece.member], piece) for piece in stack.pieces]
    rows = xp.astype(concat(xp, parts), dtype, copy=False)
    return backend.contiguous(xp.reshape(rows, (stack.blocks, *stack.block)))


def scatter(backend: Backend, stack: Stack, array: Array) -> Iterator[tuple[Piece, Array]]:
    """Each piece of a stack, with its rows of `array`."""
    rows = backend.xp.reshape(array, (-1, *stack.block[1:]))
    sizes = [piece.blocks * stack.block[0] for piece in stack.pieces]
    return zip(stack.pieces, backend.split(rows, sizes), strict=True)


def by_region(xp: Any, tiling: Tiling, pieces: Iterable[tuple[Piece, Array]]) -> list[Array]:
    """One parameter's pieces, joined into the rows of each region. A region with none is None."""
    parts: list[list[Array]] = [[] for _ in tiling.regions]
    for piece, rows in sorted(pieces, key=lambda pair: pair[0].offset):
        parts[piece.region].append(rows)
    return [concat(xp, region) if region else None for region in parts]


def assemble(xp: Any, tiling: Tiling, regions: Sequence[Array]) -> Array:
    """A whole parameter, from its regions as rows."""
    parts = [as_box(xp, rows, box) for rows, box in zip(regions, tiling.regions, strict=True)]
    for axis in reversed(range(len(tiling.merged))):
        if tiling.runs_per_axis[axis] == 2:
            parts = [xp.concat(parts[at : at + 2], axis=axis) for at in range(0, len(parts), 2)]
    return parts[0] if tiling.merged == tiling.shape else xp.reshape(parts[0], tiling.shape)


def cut_share(xp: Any, slot: Slot, array: Array) -> list[Array]:
    """A copy of this process's blocks of `array`: rows for each region, or None."""
    merged = xp.reshape(array, slot.tiling.merged)
    return [
        xp.concat([_as_rows(xp, merged[box.slices], box) for box in boxes(region, held)])
        if held
        else None
        for region, held in zip(slot.tiling.regions, slot.share, strict=True)
    ]


def rows_of(xp: Any, array: Array, piece: Piece) -> Array:
    if isinstance(array, list):
        height = piece.box.block[0]
        return array[piece.region][piece.offset * height : (piece.offset + piece.blocks) * height]
    if piece.is_verbatim:
        return array
    slices = piece.slices
    if piece.tiling.merged != piece.tiling.shape:
        array, slices = slab(array, piece)
        array = xp.reshape(array, (-1, *piece.tiling.merged[1:]))
    return _as_rows(xp, array if slices is None else array[slices], piece.box)


def slab(array: Array, piece: Piece) -> tuple[Array, tuple[slice, ...] | None]:
    """A view of the leading entries that hold the piece, and its place there once they are merged.

    Merging axes copies an array that is not row-major, and this keeps that copy small.
    """
    shape, merged = piece.tiling.shape, piece.tiling.merged
    if piece.slices is None:
        return array, None
    rows, each = piece.slices[0], merged[0] // shape[0]
    first, last = rows.start // each, math.ceil(rows.stop / each)
    within = slice(rows.start - first * each, rows.stop - first * each)
    return array[first:last, ...], (within, *piece.slices[1:])


def as_box(xp: Any, rows: Array, box: Region) -> Array:
    _, grid, block = box
    if box.blocks == grid[0]:
        return rows
    axes = tuple(at for axis in range(len(block)) for at in (axis, len(block) + axis))
    return xp.reshape(xp.permute_dims(xp.reshape(rows, grid + block), axes), box.extent)


def _as_rows(xp: Any, array: Array, box: Region) -> Array:
    _, grid, block = box
    if box.blocks == grid[0]:
        return array
    interleaved = xp.reshape(array, sum(zip(grid, block, strict=True), ()))
    axes = range(2 * len(block))
    grid_first = xp.permute_dims(interleaved, (*axes[::2], *axes[1::2]))
    return xp.reshape(grid_first, (-1, *block[1:]))

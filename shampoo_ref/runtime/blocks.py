"""Move arrays between parameters and stacks, as a layout directs.

Blocks travel as "rows": laid end to end along their first axis. A parameter that is cut along
that axis alone, or not at all, is in this form already, so the common case costs no reshape.
"""

from collections.abc import Sequence
from typing import Any

from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array
from shampoo_ref.runtime.layout import Layout, Piece, Region, Share, Stack, Tiling, boxes


def gather(
    backend: Backend, layout: Layout, stack: Stack, arrays: Sequence[Array], dtype: Any
) -> Array:
    """The stack's blocks of `arrays`, widened to `dtype`. Each is whole, or from `cut_share`."""
    xp = backend.xp
    parts = [_rows(xp, arrays[p.member], layout.tilings[p.member], p) for p in stack.pieces]
    rows = xp.astype(concat(xp, parts), dtype, copy=False)
    return backend.contiguous(xp.reshape(rows, (stack.blocks, *stack.block)))


def cut_share(backend: Backend, tiling: Tiling, share: Share, array: Array) -> list[Array]:
    """A copy of this process's blocks of `array`: rows for each region, or None."""
    xp = backend.xp
    merged = xp.reshape(array, tiling.merged)
    return [
        xp.concat([_box_rows(xp, merged[box.slices], box) for box in boxes(region, held)])
        if held
        else None
        for region, held in zip(tiling.regions, share, strict=True)
    ]


def by_region(backend: Backend, layout: Layout, stacks: Sequence[Array]) -> list[list[Array]]:
    """For each parameter, its regions as rows. A region with no block in `stacks` is None."""
    xp = backend.xp
    parts: list[list[list[Array]]] = [[[] for _ in tiling.regions] for tiling in layout.tilings]
    for stack, array in zip(layout.stacks, stacks, strict=True):
        rows = xp.reshape(array, (-1, *stack.block[1:]))
        sizes = [piece.blocks * stack.block[0] for piece in stack.pieces]
        for piece, part in zip(stack.pieces, backend.split(rows, sizes), strict=True):
            parts[piece.member][piece.region].append(part)
    return [[concat(xp, region) if region else None for region in member] for member in parts]


def assemble(xp: Any, tiling: Tiling, regions: Sequence[Array]) -> Array:
    """A whole parameter, from its regions as rows."""
    parts = [_box(xp, rows, region) for rows, region in zip(regions, tiling.regions, strict=True)]
    for axis in reversed(range(len(tiling.merged))):
        if tiling.runs_per_axis[axis] == 2:
            parts = [xp.concat(parts[at : at + 2], axis=axis) for at in range(0, len(parts), 2)]
    return parts[0] if tiling.merged == tiling.shape else xp.reshape(parts[0], tiling.shape)


def concat(xp: Any, parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts)


def _rows(xp: Any, array: Array, tiling: Tiling, piece: Piece) -> Array:
    if isinstance(array, list):
        height = piece.box.block[0]
        return array[piece.region][piece.offset * height : (piece.offset + piece.blocks) * height]
    if tiling.merged != tiling.shape:
        array = xp.reshape(array, tiling.merged)
    return _box_rows(xp, array if piece.slices is None else array[piece.slices], piece.box)


def _box_rows(xp: Any, array: Array, box: Region) -> Array:
    _, grid, block = box
    if box.blocks == grid[0]:
        return array
    interleaved = xp.reshape(array, sum(zip(grid, block, strict=True), ()))
    axes = range(2 * len(block))
    grid_first = xp.permute_dims(interleaved, (*axes[::2], *axes[1::2]))
    return xp.reshape(grid_first, (-1, *block[1:]))


def _box(xp: Any, rows: Array, region: Region) -> Array:
    _, grid, block = region
    if region.blocks == grid[0]:
        return rows
    axes = tuple(at for axis in range(len(block)) for at in (axis, len(block) + axis))
    return xp.reshape(xp.permute_dims(xp.reshape(rows, grid + block), axes), region.extent)

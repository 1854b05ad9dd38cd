"""Move arrays between parameters and stacks.

Blocks travel as "rows": laid end to end along their first axis. A parameter that is cut along
that axis alone, or not at all, is in this form already, so the common case costs no reshape.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import array_api_compat

from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.layout import Piece, Stack
from shampoo_ref.runtime.tiling import Region, Tiling


def gather(backend: Backend, stack: Stack, arrays: Sequence[Array], dtype: Any) -> Array:
    """The stack's blocks of `arrays`, in `dtype`. Each is whole, or a list of rows by region."""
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
        runs = tiling.runs_per_axis[axis]
        if runs > 1:
            starts = range(0, len(parts), runs)
            parts = [xp.concat(parts[at : at + runs], axis=axis) for at in starts]
    whole = _reshaped(xp, parts[0], tiling.arranged)
    order = tiling.order
    if order:
        return xp.permute_dims(whole, tuple(map(order.index, range(len(order)))))
    return whole


def arrange(xp: Any, tiling: Tiling, array: Array) -> Array:
    """A view of a parameter with its batch axes first."""
    return xp.permute_dims(array, tiling.order) if tiling.order else array


def retile(
    old: Tiling,
    new: Tiling,
    regions: Sequence[Entries],
    names: Iterable[str],
    change: Callable[[Array], Array] = lambda whole: whole,
) -> tuple[Entries, ...]:
    """Cut these entries in another way. One that is not shaped like its block is left out."""
    cut: tuple[Entries, ...] = tuple({} for _ in new.regions) if regions else ()
    for name in names if regions else ():
        if shaped_as_blocks(old, regions, name):
            whole = as_parameter(old, regions, name)
            xp = array_api_compat.array_namespace(whole)
            whole = arrange(xp, new, xp.reshape(change(whole), new.shape))
            merged = xp.reshape(whole, new.merged)
            for region, entries in zip(new.regions, cut, strict=True):
                rows = as_rows(xp, merged[region.slices], region)
                entries[name] = xp.reshape(rows, (region.blocks, *region.block))
    return cut


def shaped_as_blocks(tiling: Tiling, regions: Sequence[Entries], name: str) -> bool:
    shapes = [(region.blocks, *region.block) for region in tiling.regions]
    return [getattr(entries.get(name), "shape", None) for entries in regions] == shapes


def as_parameter(tiling: Tiling, regions: Sequence[Entries], name: str) -> Array:
    xp = array_api_compat.array_namespace(regions[0][name])
    return assemble(xp, tiling, [xp.reshape(x[name], (-1, *x[name].shape[2:])) for x in regions])


def rows_of(xp: Any, array: Array, piece: Piece) -> Array:
    if isinstance(array, list):
        height = piece.box.block[0]
        return array[piece.region][piece.offset * height : (piece.offset + piece.blocks) * height]
    if piece.is_verbatim:
        return array
    array, slices = arrange(xp, piece.tiling, array), piece.slices
    if piece.tiling.merged != array.shape:
        array, slices = slab(array, piece)
        array = xp.reshape(array, (-1, *piece.tiling.merged[1:]))
    return as_rows(xp, array if slices is None else array[slices], piece.box)


def slab(array: Array, piece: Piece) -> tuple[Array, tuple[slice, ...] | None]:
    """A view of the leading entries that hold the piece, and its place there once they are merged.

    Merging axes copies an array that is not row-major, and this keeps that copy small.
    """
    shape, merged = array.shape, piece.tiling.merged
    if piece.slices is None:
        return array, None
    rows, each = piece.slices[0], merged[0] // shape[0]
    first, last = rows.start // each, math.ceil(rows.stop / each)
    within = slice(rows.start - first * each, rows.stop - first * each)
    return array[first:last, ...], (within, *piece.slices[1:])


def as_box(xp: Any, rows: Array, box: Region) -> Array:
    if box.lies_end_to_end:
        return _reshaped(xp, rows, box.extent)
    grid, cell = box.grid, box.cell
    axes = tuple(at for axis in range(len(cell)) for at in (axis, len(cell) + axis))
    return xp.reshape(xp.permute_dims(xp.reshape(rows, grid + cell), axes), box.extent)


def as_rows(xp: Any, array: Array, box: Region) -> Array:
    if not box.lies_end_to_end:
        interleaved = xp.reshape(array, sum(zip(box.grid, box.cell, strict=True), ()))
        axes = range(interleaved.ndim)
        array = xp.permute_dims(interleaved, (*axes[::2], *axes[1::2]))
    return _reshaped(xp, array, (box.blocks * box.block[0], *box.block[1:]))


def _reshaped(xp: Any, array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else xp.reshape(array, shape)

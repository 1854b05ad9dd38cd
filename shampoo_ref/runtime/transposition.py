"""One parameter's saved state, for a model that stores its axes in another order."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref import methods
from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.algorithms.method import LAYOUT
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.runtime.blocks import retile
from shampoo_ref.runtime.layout import tiling_for
from shampoo_ref.runtime.tiling import Axes, Region, group_axes

_OF_AN_AXIS = re.compile(r"(factor|root|basis)(\d+)")
_MIRRORED = {"first": "last", "last": "first", "rows": "columns", "columns": "rows"}


def transpose(
    algorithm: str,
    options: Mapping[str, Any],
    shape: Shape,
    regions: Sequence[Entries],
    axes: Sequence[int] | None,
) -> tuple[dict[str, Any], Shape, tuple[Entries, ...]]:
    """The new options, shape and regions. By default, the last two axes change places."""
    if (rank := len(shape)) < 2 and axes is None:
        raise ValueError(f"its shape, {shape}, has no two axes to swap")
    axes = (*range(rank - 2), rank - 1, rank - 2) if axes is None else tuple(axes)
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"{axes} is not an order of the axes of its shape, {shape}")
    if axes == tuple(range(rank)):
        return dict(options), shape, tuple(regions)
    if algorithm not in methods.__all__:
        raise ValueError(f"it is not known what {algorithm}'s entries mean")
    old = {name: as_builtin(value) for name, value in options.items()}
    new_shape = tuple(shape[axis] for axis in axes)
    tiling = tiling_for(shape, old, bool(old.get("diagonal")))
    if old.get("diagonal"):  # Any layout will do, and loading gives it the optimizer's.
        new = old | dict.fromkeys(LAYOUT)
        wanted = tiling_for(new_shape, new, True)
        return new, new_shape, retile(tiling, wanted, regions, lambda x: x.transpose(axes))

    turn = _Turn(shape, old, axes)
    for cuts, within in zip(_pieces(tiling.regions), turn.within, strict=False):
        if cuts > 1 and within is not None:
            raise ValueError(
                "its blocks cut through merged axes whose order changes, as a convolution's do, "
                "so they would hold other entries. Leave it out and load with strict=False, or "
                "train it with block_size=None"
            )
    places = np.arange(len(tiling.regions)).reshape(tiling.runs_per_axis).transpose(turn.of_grid)
    rotated = algorithm == "SOAP"
    turned = (
        turn.region(tiling.regions[n], regions[n], rotated)
        for n in places.ravel().tolist()
        if regions
    )
    return turn.options(old), new_shape, tuple(turned)


class _Turn:
    """How a new order of a parameter's axes acts on the axes of its blocks."""

    def __init__(self, shape: Shape, options: Mapping[str, Any], axes: Axes) -> None:
        merge = options.get("merge")
        batch, groups = group_axes(shape, options.get("batch_axes"), merge)
        if tuple(axis for axis in axes if axis in batch) != batch:
            raise ValueError("its batch axes would change places")
        self.batch_axes = tuple(map(axes.index, batch)) or None
        for new_merge in (_MIRRORED.get(str(merge), merge), merge):
            self.merge = new_merge
            _, found = group_axes(tuple(shape[axis] for axis in axes), self.batch_axes, self.merge)
            sources = [tuple(axes[axis] for axis in group) for group in found]
            if sorted(map(sorted, sources)) == list(map(list, groups)):
                break
        else:
            raise ValueError(f"merge={merge!r} would join other axes")
        # For each new axis, the old one. For each old axis, its entries' new order, if another.
        self.of_block = tuple(groups.index(tuple(sorted(group))) for group in sources)
        self.of_grid = (0, *(at + 1 for at in self.of_block)) if batch else self.of_block
        self.within = [
            _reordering(shape, sources[self.of_block.index(at)]) for at in range(len(groups))
        ]

    def options(self, old: Mapping[str, Any]) -> dict[str, Any]:
        new = {**old, "merge": self.merge, "batch_axes": self.batch_axes}
        for name in ("block_size", "exponents"):
            if isinstance(old.get(name), tuple):
                new[name] = tuple(old[name][axis] for axis in self.of_block)
        if self.of_block == (1, 0):
            if "p" in old:  # It becomes q.
                right = 1 - 1 / float(old["p"])
                new["p"] = round(1 / right, 9) if right else "inf"
            if "scale" in old:
                new["scale"] = _MIRRORED.get(old["scale"], old["scale"])
        return new

    def region(self, region: Region, entries: Entries, rotated: bool) -> Entries:
        """SOAP's moments are `rotated` into its bases, whose columns keep their order."""
        order = np.arange(region.blocks).reshape(region.grid).transpose(self.of_grid).ravel()
        turned = {}
        for name, array in entries.items():
            array = array[order]
            if match := _OF_AN_AXIS.fullmatch(name):
                kind, axis = match[1], int(match[2])
                name = f"{kind}{self.of_block.index(axis)}"
                for side in range(1, 2 if kind == "basis" else array.ndim):
                    array = self._reordered(array, axis, side)
            elif name == "factor":  # AdaGrad's, over a block's flattened entries.
                flat = self._block(np.arange(array.shape[1]).reshape(1, *region.block)).ravel()
                array = array[:, flat[:, None], flat]
            elif array.ndim > 1:
                array = self._block(array, entries if rotated and name != "carry" else {})
            turned[name] = np.ascontiguousarray(array)
        return turned

    def _block(self, stack: Array, bases: Entries | None = None) -> Array:
        for axis in range(stack.ndim - 1):
            if f"basis{axis}" not in (bases or {}):
                stack = self._reordered(stack, axis, axis + 1)
        return stack.transpose(0, *(axis + 1 for axis in self.of_block))

    def _reordered(self, array: Array, axis: int, side: int) -> Array:
        return array if self.within[axis] is None else array.take(self.within[axis], side)


def _reordering(shape: Shape, group: Axes) -> Array | None:
    """The old places of a merged axis's entries, when its parts come in the order of `group`."""
    before = sorted(group)
    lengths = [shape[axis] for axis in before]
    places = np.arange(math.prod(lengths))
    moved = places.reshape(lengths).transpose([before.index(axis) for axis in group]).ravel()
    return None if np.array_equal(moved, places) else moved


def _pieces(regions: Sequence[Region]) -> list[int]:
    """Into how many pieces each axis of the blocks is cut."""
    rank = len(regions[0].block) if regions else 0
    return [
        sum({region.start[axis]: region.grid[axis] for region in regions}.values())
        for axis in range(-rank, 0)
    ]

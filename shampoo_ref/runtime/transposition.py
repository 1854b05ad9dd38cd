"""One parameter's saved state, for a model that stores its axes in another order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import Entry, as_builtin
from shampoo_ref.algorithms.method import LAYOUT, Method
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.runtime.blocks import retile
from shampoo_ref.runtime.layout import tiling_for
from shampoo_ref.runtime.stages import declared_entries
from shampoo_ref.runtime.tiling import Axes, Region, group_axes

type Declared = Mapping[str, Entry]

_MIRRORED = {"first": "last", "last": "first"}


def transpose(
    algorithm: str,
    options: Mapping[str, Any],
    shape: Shape,
    regions: Sequence[Entries],
    axes: Sequence[int] | None,
) -> tuple[dict[str, Any], Shape, tuple[Entries, ...]]:
    """The new options, shape and regions. By default, the last two axes change places."""
    rank = len(shape)
    if rank < 2 and axes is None:
        raise ValueError(f"its shape, {shape}, has no two axes to swap")
    axes = (*range(rank - 2), rank - 1, rank - 2) if axes is None else tuple(axes)
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"{axes} is not an order of the axes of its shape, {shape}")
    if axes == tuple(range(rank)):
        return dict(options), shape, tuple(regions)
    old = {name: as_builtin(value) for name, value in options.items()}
    new_shape = tuple(shape[axis] for axis in axes)
    method_class = Method.find(algorithm)
    if method_class is None:
        raise ValueError(f"it is not known what {algorithm}'s entries mean: define or import it")
    method = method_class.from_settings(old)
    tiling = tiling_for(shape, old, method.is_entrywise)
    for region, entries in zip(tiling.regions, regions, strict=False):
        for name in sorted(entries.keys() - declared_entries(method, region.block).keys()):
            raise ValueError(f"it is not known what {algorithm}'s entries mean: declare {name!r}")
    if method.is_entrywise:  # Any layout will do, and loading gives it the optimizer's.
        new = old | dict.fromkeys(LAYOUT)
        wanted, names = tiling_for(new_shape, new, True), regions[0] if regions else ()
        return new, new_shape, retile(tiling, wanted, regions, names, lambda x: x.transpose(axes))

    turn = _Turn(shape, old, axes)
    for cuts, within in zip(_pieces(tiling.regions), turn.within, strict=False):
        if cuts > 1 and within is not None:
            raise ValueError(
                "its blocks cut through merged axes whose order changes, as a convolution's do, "
                "so they would hold other entries. Leave it out and load with strict=False, or "
                "train it with block_size=None"
            )
    places = np.arange(len(tiling.regions)).reshape(tiling.runs_per_axis).transpose(turn.of_grid)
    new = method_class.transposed(turn.layout(old), turn.of_block)
    turned = []
    for number in places.ravel().tolist() if regions else ():
        region = tiling.regions[number]
        before = declared_entries(method, region.block)
        new_block = tuple(region.block[axis] for axis in turn.of_block)
        after = declared_entries(method_class.from_settings(new), new_block)
        turned.append(turn.region(region, regions[number], before, after))
    return new, new_shape, tuple(turned)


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

    def layout(self, old: Mapping[str, Any]) -> dict[str, Any]:
        new = {**old, "merge": self.merge, "batch_axes": self.batch_axes}
        if isinstance(old.get("block_size"), tuple):
            new["block_size"] = tuple(old["block_size"][axis] for axis in self.of_block)
        return new

    def region(
        self, region: Region, entries: Entries, before: Declared, after: Declared
    ) -> Entries:
        """An entry's axes that run along a basis keep their order."""
        order = np.arange(region.blocks).reshape(region.grid).transpose(self.of_grid).ravel()
        turned = {}
        for name, stored in entries.items():
            array, entry, new_name = stored[order], before[name], name
            if entry.axis == "flat":
                flat = self._block(np.arange(array.shape[1]).reshape(1, *region.block)).ravel()
                for side in range(1, array.ndim):
                    array = array.take(flat, side)
            elif entry.axis is not None:
                new_name = self._new_name(name, entry, after)
                for side in range(1, array.ndim):
                    if side - 1 not in entry.rotated:
                        array = self._reordered(array, entry.axis, side)
            elif array.shape[1:] == region.block:
                array = self._block(array, entry.rotated)
            turned[new_name] = np.ascontiguousarray(array)
        return turned

    def _new_name(self, name: str, entry: Entry, after: Declared) -> str:
        """That of the same quantity along the axis that this one's becomes."""
        wanted = entry._replace(axis=self.of_block.index(entry.axis))
        if after.get(name) == wanted:
            return name
        names = [other for other, declared in after.items() if declared == wanted]
        if len(names) != 1:
            raise ValueError(f"its {name!r} has no one counterpart along axis {wanted.axis}")
        return names[0]

    def _block(self, stack: Array, rotated: Axes = ()) -> Array:
        for axis in range(stack.ndim - 1):
            if axis not in rotated:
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

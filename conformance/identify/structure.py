"""When and where an optimizer mixes a matrix's entries, found without any model of it.

An entry whose gradient is always zero moves only if a preconditioner couples it to the others.
That is called fill here. It shows the start, the refreshes, merging, blocks and the longest axis.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.identify.boxes import Box, Probe, TooCostly, Unanswered
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import Shape

# The latest start or refresh that is looked for. It is prime, so that no interval divides it.
LATEST = 1009
LONGEST = 1025
NEVER = 10**6
# Some Muons leave a matrix to AdamW if it is much thinner than the longest side by this.
WIDTH = 16
_LARGEST_MERGE = 4096
# The sides at which fill is looked for. 33 and 91 pass the usual limits of merging.
_SIDES = (4, 33, 91, 6, 9, 13, 18, 24, 3, 2, 130)
_FILL = 1e-6


@dataclasses.dataclass
class Structure:
    """`side` is that of a square which is preconditioned on both axes.

    Fill first shows at step `start`. A change of the gradients then shows every `every` steps, one
    of which is step `shown`. `lags` says that it takes a step more, as after SOAP's refresh.
    """

    side: int = 4
    mixes: bool = False
    start: int = 1
    every: int = 1
    shown: int = 1
    lags: bool = False
    longest: int = LONGEST
    layout: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether matrices with between so many entries are merged is not known.
    unprobed: tuple[int, int] | None = None

    def piece(self, axis: int) -> int:
        """The length of a whole block on an axis of a matrix."""
        size = self.layout.get("block_size")
        return int((size[axis] if isinstance(size, list) else size) or NEVER)

    def corner(self, most: int) -> int:
        """The side of a corner that lies in one block."""
        return min(most, self.side, self.piece(0), self.piece(1))

    def width(self, length: int) -> int:
        """A short side that keeps a matrix from being merged."""
        merged = self.unprobed[1] if self.unprobed else self.layout.get("merge", 0)
        return max(min(WIDTH, self.layout.get("max_dim", WIDTH)), int(merged) // length + 1)


def measure(box: Box, report: Callable[[str], None]) -> Structure:
    structure, unfilled = _find_fill(box)
    if structure.mixes:
        report("Looking for merging, blocks and the longest preconditioned axis")
        _find_merge(box, structure, unfilled)
        for length in (40, LONGEST, 257):
            try:
                find_max_dim(box, structure, length)
                find_blocks(structure, length, lambda *where: _extent(box, structure, *where))
            except Unanswered:
                structure.longest = 257 if length == LONGEST else 40
                continue
            if length > 40 or max(structure.piece(0), structure.piece(1)) < 40:
                break
        report("Looking for the refreshes")
        _find_refreshes(box, structure)
    return structure


def first_fill(box: Box, shape: Shape, steps: int, coupled_from: int = 1) -> int | None:
    """The first step with fill. Both factors are diagonal until step `coupled_from`."""
    grads = np.zeros((steps, 2, 2))
    sizes = np.random.default_rng(0).uniform(0.8, 1.2, (3, steps))
    grads[:, 0, 1], grads[:, 1, 0] = sizes[0], 0.5 * sizes[1]
    grads[coupled_from - 1 :, 0, 0] = 2 * sizes[2, coupled_from - 1 :]
    # In a merged matrix, rounding reaches the entries before the last nonzero one, and no others.
    for step, filled in _fills(box, Probe.corner(shape, grads)):
        if filled[1, 1]:
            return step
    return None


def find_blocks(structure: Structure, length: int, extent: Callable[[int, int], int]) -> None:
    """`extent(axis, length)` is the length of the first block on that axis."""
    sizes = [structure.piece(axis) for axis in (0, 1)]
    sizes = [extent(axis, length) if size == NEVER else size for axis, size in enumerate(sizes)]
    # An extent of 1 only shows that nothing mixes in that shape.
    cuts = [size if 1 < size < length else None for size in sizes]
    if any(cuts):
        structure.layout["block_size"] = cuts[0] if cuts[0] == cuts[1] else cuts


def _fills(box: Box, probe: Probe) -> Iterator[tuple[int, Floats]]:
    """After each step, which entries have moved."""
    params = box.run(probe)
    before = next(params)
    for step, param in enumerate(params, 1):
        moved, before = np.abs(param - before), param
        yield step, moved > _FILL * moved.max()


def _find_fill(box: Box) -> tuple[Structure, list[int]]:
    """Also the smaller sides, which had none."""
    limit = math.inf
    for steps in (12, 110, LATEST + 1):
        for at, side in enumerate(_SIDES):
            try:
                if side < limit and (start := first_fill(box, (side, side), steps)):
                    return Structure(side, True, start), [s for s in _SIDES[:at] if s < side]
            except TooCostly:
                limit = side
            except Unanswered:
                continue
    return Structure(), []


def _find_merge(box: Box, structure: Structure, unfilled: list[int]) -> None:
    if not unfilled:
        return

    def is_merged(entries: int) -> bool:
        if entries > 2 * _LARGEST_MERGE:
            return False
        rows = max(n for n in range(1, math.isqrt(entries) + 1) if entries % n == 0)
        return first_fill(box, (rows, entries // rows), structure.start) is None

    def is_product(entries: int) -> bool:
        has_factor = any(entries % n == 0 for n in range(2, math.isqrt(entries) + 1))
        return has_factor and entries <= _LARGEST_MERGE + 1

    low, high = _threshold(is_merged, max(unfilled) ** 2, structure.side**2, is_product)
    structure.layout["merge"] = max(range(low, high), key=_roundness)
    if high - low > 40:
        structure.layout["merge"], structure.unprobed = low, (low, high)
    else:
        structure.side = math.isqrt(high - 1) + 1


def find_max_dim(box: Box, structure: Structure, length: int, scale: float = 1) -> None:
    def mixes(axis: int, length: int) -> bool:
        """The gradients take turns between two columns, so that the other factor stays diagonal."""
        grads = np.zeros((structure.start + 3, 2, 2))
        grads[0::2, :, 0], grads[1::2, 0, 1] = (scale, scale / 2), 0.75 * scale
        shape = (length, structure.width(length))
        probe = Probe.corner(shape[::-1], grads.mT) if axis else Probe.corner(shape, grads)
        return any(filled[1, 1] for _, filled in _fills(box, probe))

    side = structure.side
    for axis in (0, 1):
        if "max_dim" in structure.layout or length <= side or not mixes(axis, side):
            continue
        if not mixes(axis, length):
            low, _ = _threshold(functools.partial(mixes, axis), side, length)
            structure.layout["max_dim"] = low
        return  # One limit serves every axis.


def _extent(box: Box, structure: Structure, axis: int, length: int) -> int:
    """The first column has gradients, and the second fills as far as the first block goes."""
    grads = np.zeros((structure.start, length, 2))
    grads[:, :, 0] = np.random.default_rng(0).uniform(0.5, 1, length) / math.sqrt(length)
    grads[:, 0] = (1, 0.75)
    shape = (length, structure.width(length))
    probe = Probe.corner(shape[::-1], grads.mT) if axis else Probe.corner(shape, grads)
    *_, (_, filled) = _fills(box, probe)
    return int(np.flatnonzero(filled[1] if axis else filled[:, 1]).max(initial=0)) + 1


def _find_refreshes(box: Box, structure: Structure) -> None:
    def shown(coupled_from: int) -> int:
        """The step at which a change first shows."""
        shape = (structure.side, structure.side)
        for wait in (LATEST + 1,) if box.is_lazy else (12, 110, LATEST + 1):
            if step := first_fill(box, shape, coupled_from + wait, coupled_from):
                return step
        raise Unanswered("it never refreshes")

    structure.every = NEVER
    try:
        first = shown(structure.start + 1)
        again = shown(first)
        structure.lags = again > first
        second = again if structure.lags else shown(first + 1)
        structure.every, structure.shown = second - first, first
        if structure.every == 1 and not structure.lags and structure.start == 1:
            first = shown(LATEST)  # The first F steps all refresh.
            if first > LATEST:
                structure.every, structure.shown = shown(first + 1) - first, first
    except Unanswered:
        return
    # An optimizer that draws random numbers can show a later change no later than an earlier one.
    structure.every = max(structure.every, 1)


def _threshold(
    holds: Callable[[int], bool], low: int, high: int, can_try: Callable[[int], bool] = bool
) -> tuple[int, int]:
    """Narrow down the last number for which something holds. People choose round ones."""
    while between := [n for n in range(low + 1, high) if can_try(n)]:
        is_likely = low >= 64 and low & (low - 1) == 0
        middle = between[len(between) // 8 :]
        tried = between[0] if is_likely else max(middle, key=_roundness)
        try:
            low, high = (tried, high) if holds(tried) else (low, tried)
        except TooCostly:
            break
    return low, high


def _roundness(number: int) -> int:
    return number & -number

"""Fresh probes for a description, of another design than those that it was fitted to."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.identify.probes import Probe, mixed
from shampoo_ref.conformance.identify.structure import LATEST, NEVER, Structure
from shampoo_ref.conformance.model import Description, Floats
from shampoo_ref.conformance.ports.plain import Shape

LONG_RUN = 1100
SCALES = (1e-4, 1e3)
# A larger dense probe would make the model slow.
_DENSE_ENTRIES = 3000
_SUPPORT = 6
_MOST_BLOCKS = 70


class Designer:
    def __init__(self, description: Description, structure: Structure, seed: int) -> None:
        self.description, self.structure = description, structure
        self.algorithm, self.random = description.algorithm, np.random.default_rng([seed, 1])
        self.is_soap = self.algorithm == "soap"
        self.is_narrow = description.precision != "float32"
        self.side = max(structure.side + 1, 24 if self.is_narrow else 7)
        if self.algorithm == "full_matrix_adagrad":
            self.side = 3
        pieces = [structure.piece(axis) for axis in (0, 1)]
        self.longest = min(structure.longest, _MOST_BLOCKS * min(pieces) + 3)

    def matrices(self) -> Iterator[Probe]:
        """A match needs all of these. The cheapest come first."""
        side, structure = self.side, self.structure
        square = (side, side)
        yield self.probe(square, 24, has_jumps=True)
        yield self.probe((3 * side - 2, side + 1), 12)
        yield self.probe((side + 2, 2 * side + 3), 12)
        for scale in SCALES:
            yield self.probe(square, 8, scale)
        if (merge := structure.layout.get("merge", 0)) >= 16 and not self.is_narrow:
            if self.is_soap:  # Two entries of a vector leave no null space to choose a basis in.
                grads = correlated(self.random, structure.start + 20, (1, 2))
                # Both get a square before any basis turns, or a step may divide by rounding noise.
                grads[:2, 0] = (1, 0), (0, 0.6)
                yield Probe.corner((4, 4), grads)
            yield self.probe((4, 4), 20)
            yield self.probe((4, min(merge, 128) // 4), 8)
        longest = self.longest
        if self.algorithm == "full_matrix_adagrad":
            yield self.probe((longest, 1), 3)
            yield self.probe((17, 15), 3)
        else:
            medium = min(longest, 131)
            yield self.probe((medium, structure.width(medium) + 5), 4)
            yield self.probe((min(longest, 263, 2 * medium), medium), 3)
            yield self.probe((longest, structure.width(longest)), 2)
            yield self.probe((structure.width(longest), longest), 2)
        every = structure.every if structure.every < NEVER else 0
        steps = max(LONG_RUN, structure.start + every + 10) if every else LATEST
        side = max(structure.side, 12) if self.is_narrow else structure.side
        yield self.probe((side, side), steps, is_long=True)
        yield self.dying_down((side + 13, side + 2))

    def dying_down(self, shape: Shape) -> Probe:
        """A long run on small gradients after large ones, in which every average forgets."""
        probe = self.probe(shape, LONG_RUN, SCALES[0], is_long=True)
        return Probe.scattered(shape, probe.support, died_down(probe.grads), probe.start)

    def other_shapes(self) -> dict[str, list[Shape]]:
        """Libraries treat these in many ways of their own, so a match may leave them out."""
        thin = min(self.longest, 601)
        kinds: dict[str, list[Shape]] = {
            "some matrices with a side below 4": [(3, 2), (2, 5), (1, 9), (9, 1)],
            "very thin matrices": [(thin, 4)],
            "vectors": [(2,), (37,)],
            "arrays with three axes": [(6, 2, 3), (3, 4, 12), (2, 3, 2)],
            "arrays with four axes": [(12, 2, 3, 2), (12, 6, 3, 3)],
        }
        merge = self.structure.layout.get("merge", 0)
        if 16 <= merge < 1100:
            kinds["arrays with three axes"].append((5, merge // 6, 3))
        is_merged = max(merge, *self.structure.unprobed or [0]) >= 4 * thin
        if is_merged or self.algorithm == "full_matrix_adagrad":  # Its factor would be huge.
            del kinds["very thin matrices"]
        return kinds

    def short(self, shape: Shape) -> Probe:
        return self.probe(shape, 10 if math.prod(shape) < 200 else 3)

    def probe(
        self,
        shape: Shape,
        steps: int,
        scale: float = 0.03,
        *,
        has_jumps: bool = False,
        is_long: bool = False,
    ) -> Probe:
        """`steps` counts from the start of preconditioning, except in the long run."""
        start = self.structure.start
        quiet = start - 4 if start > 30 and not is_long else 0
        steps += 0 if is_long else start - 1 - quiet
        support = self.support(shape, is_long)
        sides = tuple(map(len, support))
        grads = scale * correlated(self.random, steps, sides)
        if has_jumps:
            grads[-14] = 0
            grads[-9:] *= 30
        size = 0 if quiet else param_size(self.description, scale)
        param = size * self.random.standard_normal(sides)
        return Probe.scattered(shape, support, grads, param, quiet)

    def support(self, shape: Shape, is_long: bool) -> list[Floats]:
        """Every entry, unless that is too slow, or leaves SOAP a null space to choose in."""
        if is_long:
            most = 12 if self.is_narrow else 2 if self.algorithm == "full_matrix_adagrad" else 4
            return [np.arange(min(most, *shape, *map(self.structure.piece, (0, 1))))] * 2
        is_small = math.prod(shape) <= (_DENSE_ENTRIES if self.algorithm != "muon" else 10**4)
        if self.algorithm == "full_matrix_adagrad":
            is_small = math.prod(shape) <= 64
        is_whole = shape[0] == shape[-1] <= min(map(self.structure.piece, (0, 1)))
        if len(shape) != 2 or (is_small and (not self.is_soap or is_whole)):
            return [np.arange(length) for length in shape]
        # As many indices in the first block as in the last, so that each block's part is square.
        ends = [self.ends(axis, length) for axis, length in enumerate(shape)]
        count = min(24 if self.is_narrow else _SUPPORT, *(len(r) for pair in ends for r in pair))
        return [np.concatenate([self.indices(piece, count) for piece in pair]) for pair in ends]

    def ends(self, axis: int, length: int) -> list[range]:
        """The first block of an axis, and the last that has more than one index."""
        size = self.structure.piece(axis)
        last = max(length - 2, 0) // size * size
        first = range(min(size, length))
        return [first, range(last, min(last + size, length))] if last else [first]

    def indices(self, piece: range, count: int) -> Floats:
        """They include its two ends, where a kernel's tiles are likeliest to be wrong."""
        if self.is_soap or count < 2:
            return np.array(piece[:count])
        inner = self.random.choice(piece[1:-1], count - 2, replace=False)
        return np.sort([piece[0], *inner, piece[-1]]).astype(int)


def died_down(grads: Floats) -> Floats:
    """The first few become much larger."""
    return np.concatenate([2.0**10 * grads[:12], grads[12:]])


def param_size(description: Description, scale: float) -> float:
    """Large enough for its decay to show, and small enough not to round the update away."""
    options: dict[str, Any] = description.options
    follows_gradient = options.get("graft") == "sgd"
    return float(3 * options.get("lr", 1e-3) * (scale if follows_gradient else 1))


def correlated(random: np.random.Generator, steps: int, sides: Shape) -> Floats:
    """Noise about a mean that swings, with a dense covariance along each axis."""
    swings = np.cos(np.arange(steps) / 3).reshape(-1, *[1] * len(sides))
    grads = random.standard_normal((steps, *sides))
    grads += swings * random.standard_normal(sides)
    for axis, length in enumerate(sides, 1):
        rotation = np.linalg.qr(random.standard_normal((length, length))).Q
        mixing = rotation * np.geomspace(1, 0.3, length)
        grads = np.moveaxis(np.moveaxis(grads, axis, -1) @ mixing.T, -1, axis)
    grads[0] = mixed(random, 1, sides)[0] / 2  # It may give the only root for long.
    return grads

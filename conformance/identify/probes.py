"""The runs that an optimizer is put through, and what is seen of them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import Shape

FLOAT32_EPSILON = 2.0**-23
# With gradients this large, every ε drops out of the step.
LOUD = 2.0**10


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """A parameter that is zero, as its gradients are, outside a few indices on each axis.

    `start` and `grads` hold the entries at those indices, so a model of a large shape stays small.
    The run begins with `quiet` zero gradients, which are not looked at.
    """

    shape: Shape
    support: tuple[Floats, ...]
    start: Floats
    grads: Floats
    quiet: int = 0

    @classmethod
    def corner(cls, shape: Shape, grads: Floats, start: Any = 0, quiet: int = 0) -> Self:
        support = [np.arange(length) for length in grads.shape[1:]]
        return cls.scattered(shape, support, grads, start, quiet)

    @classmethod
    def scattered(
        cls, shape: Shape, support: Sequence[Floats], grads: Floats, start: Any = 0, quiet: int = 0
    ) -> Self:
        start = np.broadcast_to(start, grads.shape[1:])
        return cls(shape, tuple(support), _single(start), _single(grads), quiet)

    @property
    def steps(self) -> int:
        return self.quiet + len(self.grads)

    @functools.cached_property
    def index(self) -> tuple[Floats, ...]:
        return np.ix_(*self.support)

    def whole(self, entries: Floats) -> Floats:
        """A new float32 array of the parameter's shape."""
        array = np.zeros(self.shape, np.float32)
        array[self.index] = entries
        return array

    def gradients(self) -> Iterator[Floats]:
        for _ in range(self.quiet):
            yield np.zeros(self.shape, np.float32)
        yield from map(self.whole, self.grads)

    def first(self, count: int) -> Self:
        """With only so many of the gradients that are looked at."""
        return dataclasses.replace(self, grads=self.grads[:count])


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
    """The parameter before each step of a probe, and its update. Each row is flat.

    `epsilon` is that of the parameter's dtype. `schedule` has each step's own options, in which
    `lr` is a multiple of the description's, and None takes an option away.
    """

    probe: Probe
    before: Floats
    updates: Floats
    epsilon: float = FLOAT32_EPSILON
    schedule: Sequence[dict[str, Any]] = ()

    def first(self, count: int) -> Self:
        return dataclasses.replace(
            self,
            probe=self.probe.first(count),
            before=self.before[:count],
            updates=self.updates[:count],
        )


def mixed(random: np.random.Generator, steps: int, shape: Shape, swing: float = 0.5) -> Floats:
    """Dense gradients of varying size, each well-conditioned, with stronger and weaker slices."""
    grads = random.standard_normal((steps, *shape))
    if len(shape) == 2:
        left, values, right = np.linalg.svd(grads, full_matrices=False)
        # Distinct singular values leave a solver no choice of basis.
        spectrum = np.linspace(1, 0.4, values.shape[1]) * math.sqrt(max(shape))
        grads = left * spectrum @ right
    for axis, length in enumerate(shape, 1):
        strengths = random.permutation(np.geomspace(1, 0.4, length))
        grads = grads * strengths.reshape(length, *[1] * (len(shape) - axis))
    sizes = np.exp(swing * random.standard_normal(steps))
    return np.asarray(grads * sizes.reshape(steps, *[1] * len(shape)))


def diagonal(random: np.random.Generator, steps: int, strengths: Sequence[float]) -> Floats:
    """Diagonal gradients, which any solver decomposes exactly, however weak an entry is."""
    signs = random.choice([-1.0, 1.0], (steps, len(strengths)), p=[0.25, 0.75])
    entries = signs * strengths * random.uniform(0.9, 1.1, signs.shape)
    entries *= np.exp(0.4 * random.standard_normal((steps, 1)))
    return np.asarray(entries[:, :, None] * np.eye(len(strengths)))


def single_entry(random: np.random.Generator, steps: int) -> Floats:
    """Gradients of one entry, on which no layout and no basis has an effect."""
    signs = random.choice([-1.0, 1.0], steps, p=[0.3, 0.7])
    return np.asarray(signs * np.exp(0.8 * random.standard_normal(steps))).reshape(-1, 1, 1)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _single(array: Floats) -> Floats:
    """The nearest numbers that float32 holds."""
    return np.asarray(array, np.float32).astype(float)

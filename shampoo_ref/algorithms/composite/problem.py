"""The problem that a composite step solves, and its scaling."""

from typing import Any, NamedTuple

from shampoo_ref.backend import Array, Backend


class Problem(NamedTuple):
    """Minimise ½(y−z)ᵀH(y−z) + κφ(y) over a set, and of equal minimisers take the one nearest z.

    Vectors are stacks of rows, shaped (blocks, 1, d), and numbers are shaped (blocks, 1, 1).
    """

    backend: Backend
    basis: Array  # H = basis·diag(spectrum)·basisᵀ.
    spectrum: Array
    target: Array  # z: where the step would end with no penalty and no constraint.
    start: Array  # A point that may share many zeros and bounds with the answer.
    penalty: str | None  # φ, by the name of its option.
    weight: Array  # κ.
    radius: Array | None
    box: tuple[Array, Array] | None
    max_iterations: int

    @property
    def xp(self) -> Any:
        return self.backend.xp

    @property
    def u(self) -> float:
        return float(self.xp.finfo(self.target.dtype).eps)

    def weight_of(self, penalty: str) -> Array:
        return self.weight if self.penalty == penalty else self.xp.zeros_like(self.weight)

    def normalized(self) -> tuple["Problem", Array]:
        """The same problem with z, H and κ at most 1, and the factor that restores its answer.

        Tolerances can then be constants, and no square overflows.
        """
        xp = self.xp
        reach = xp.abs(self.target)
        if self.box:
            reach = xp.maximum(reach, xp.maximum(self.box[0], -self.box[1]))
        size = nonzero(xp, largest(xp, reach))
        weight = self.weight if self.penalty == "squared_l2" else self.weight / size
        stiffness = nonzero(xp, xp.maximum(largest(xp, self.spectrum), weight))
        scaled = self._replace(
            spectrum=self.spectrum / stiffness,
            target=self.target / size,
            start=self.start / size,
            weight=weight / stiffness,
            radius=None if self.radius is None else self.radius / size,
            box=self.box and (self.box[0] / size, self.box[1] / size),
        )
        return scaled, size


def largest(xp: Any, rows: Array) -> Array:
    return xp.max(rows, axis=2, keepdims=True)


def dot(left: Array, right: Array) -> Array:
    return left @ right.mT


def norm(xp: Any, rows: Array) -> Array:
    return xp.sqrt(dot(rows, rows))


def clamp(xp: Any, values: Array, low: Array, high: Array) -> Array:
    """`xp.clip`, which array-api-compat makes many times slower."""
    return xp.minimum(xp.maximum(values, low), high)


def nonzero(xp: Any, divisor: Array) -> Array:
    """1 in place of 0."""
    return divisor + xp.astype(divisor == 0, divisor.dtype)

"""The problem that a composite step solves, and the tools that its solvers share."""

import math
from collections.abc import Callable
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


# A loop in which each block of a stack stops on its own.


def iterate[S: tuple[Any, ...]](
    backend: Backend,
    advance: Callable[[S, Array], tuple[S, Array]],
    state: S,
    active: Array,
    limit: int,
) -> tuple[S, Array]:
    """Repeat `state, active = advance(state, active)`, at most `limit` times.

    `state` is nested named tuples of stacks. A block that is not active keeps its state, so its
    answer does not depend on its neighbours. Also returns the blocks that the limit cut short.
    """
    xp = backend.xp
    alone = active.shape[0] == 1

    def keep_going(carry: tuple[Any, Array, S]) -> Array:
        count, active, _ = carry
        within, pending = count < limit, active[0, 0, 0] if alone else xp.any(active)
        return within and pending if isinstance(within, bool) else within & pending

    def body(carry: tuple[Any, Array, S]) -> tuple[Any, Array, S]:
        count, active, old = carry
        new, more = advance(old, active)
        if alone:
            return count + 1, more, new
        return count + 1, active & more, select(xp, active, new, old)

    _, unfinished, state = backend.while_loop(keep_going, body, (0, active, state))
    return state, unfinished


def select(xp: Any, flags: Array, if_true: Any, if_false: Any) -> Any:
    """`xp.where` on nested named tuples of stacks."""
    if not isinstance(if_true, tuple):
        return xp.where(flags, if_true, if_false)
    pairs = zip(if_true, if_false, strict=True)
    return type(if_true)(*(select(xp, flags, *pair) for pair in pairs))


# Positive definite systems, factored once for several right-hand sides.

_PANEL_WIDTH = 64
_MOST_PANELS = 16  # Each costs a dozen small operations in every solve.


def factorize(backend: Backend, matrices: Array) -> Callable[[Array], Array]:
    """The function from rows r to r·M⁻¹. It gives NaN if a matrix is not positive definite.

    The Array API has no triangular solve, so the default is Cholesky's M = RᵀR by panels of rows,
    which needs only products and the inverses of R's small diagonal blocks.
    """
    xp, size = backend.xp, matrices.shape[1]
    if size <= 2 * _PANEL_WIDTH:
        return lambda rows: backend.solve(matrices, rows.mT).mT
    native = backend.cholesky_solver(matrices)
    if native:
        return lambda rows: native(rows.mT).mT

    width = max(_PANEL_WIDTH, math.ceil(size / _MOST_PANELS))
    panels, above = [], matrices[:, :0, :]
    for first in range(0, size, width):
        height = min(width, size - first)
        panel = matrices[:, first : first + height, first:] - above[:, :, :height].mT @ above
        lower, inverse = _cholesky(backend, panel[:, :, :height])
        right = inverse @ panel[:, :, height:]
        # An explicit inverse leaves a residual that could make the next panel indefinite.
        right = right + inverse @ (panel[:, :, height:] - lower @ right)
        panels.append((inverse, right))
        above = xp.concat([above[:, :, height:], right], axis=1)

    def solve(rows: Array) -> Array:
        heads = []
        for inverse, right in panels:
            heads.append(rows[:, :, : inverse.shape[1]] @ inverse.mT)
            rows = rows[:, :, inverse.shape[1] :] - heads[-1] @ right
        for head, (inverse, right) in zip(reversed(heads), reversed(panels), strict=True):
            rows = xp.concat([(head - rows @ right.mT) @ inverse, rows], axis=2)
        return rows

    return solve


def _cholesky(backend: Backend, matrices: Array) -> tuple[Array, Array]:
    """The lower triangular factor, and its inverse."""
    linalg = backend.xp.linalg
    try:
        lower = backend.batched(linalg.cholesky, matrices)
        # Inverting the upper triangle takes no pivots, so its inverse stays triangular.
        return lower, backend.batched(linalg.inv, lower.mT).mT
    except backend.solver_errors:
        return matrices * math.nan, matrices * math.nan

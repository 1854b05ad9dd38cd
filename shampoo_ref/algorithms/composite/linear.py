"""Positive definite systems, factored once for several right-hand sides."""

import math
from collections.abc import Callable

from shampoo_ref.backend import Array, Backend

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
    if native := backend.cholesky_solver(matrices):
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

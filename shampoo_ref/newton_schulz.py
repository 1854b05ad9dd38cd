"""Inverse roots from matrix products alone, for hardware on which `eigh` is slow."""

import functools
import math

from shampoo_ref.aliases import Array
from shampoo_ref.backend import Backend

# The optimal step sends the largest eigenvalue next to the smallest, where rounding would swamp
# it. Scaling as if none were below this costs about two more steps.
_CUSHION = 0.1
_RESIDUAL_IN_ULPS = 8
_MAX_RESIDUAL = 0.1


def halvings(exponent: float) -> int:
    """j, if the exponent is 2^(−j) for some j ≥ 1, which the iteration can reach. Otherwise 0."""
    mantissa, power = math.frexp(exponent)
    return max(1 - power, 0) if mantissa == 0.5 else 0


def inverse_root(
    backend: Backend, matrices: Array, exponent: float, lowest: float
) -> tuple[Array, Array]:
    """A^(−exponent) for eigenvalues in [lowest, 1], and for each matrix, whether it converged."""
    root, inverse, converged = square_roots(backend, matrices, lowest)
    if exponent == 0.5:
        return inverse, converged
    inverse, also_converged = inverse_root(backend, root, 2 * exponent, math.sqrt(lowest))
    return inverse, converged & also_converged


def square_roots(backend: Backend, matrices: Array, lowest: float) -> tuple[Array, Array, Array]:
    """Y = A^(1/2) and Z = A^(−1/2), by the coupled iteration, and whether ZY reached I:

    T = (3αI − α³ZY)/2        Y ← YT        Z ← TZ
    """
    xp, dtype, device = backend.xp, matrices.dtype, backend.device(matrices)
    ulp = float(xp.finfo(dtype).eps)
    schedule = _schedule(lowest, ulp)
    alphas = xp.asarray(schedule, dtype=dtype, device=device)
    identity = xp.eye(matrices.shape[1], dtype=dtype, device=device)

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        done, root, inverse = carry
        alpha = alphas[done]
        step = 1.5 * alpha * identity - 0.5 * alpha**3 * backend.matmul(inverse, root)
        return done + 1, backend.matmul(root, step), backend.matmul(step, inverse)

    start = 0, matrices, xp.zeros_like(matrices) + identity
    _, root, inverse = backend.while_loop(lambda carry: carry[0] < len(schedule), iterate, start)
    norm = xp.linalg.matrix_norm
    residual = norm(backend.matmul(inverse, root) - identity)
    rounding = _RESIDUAL_IN_ULPS * ulp * norm(inverse) * norm(root)
    return root, inverse, (residual <= rounding) & (residual <= _MAX_RESIDUAL)


@functools.cache
def _schedule(lowest: float, ulp: float) -> tuple[float, ...]:
    """Each α lifts the least eigenvalue of (ZY)^(1/2) as far as a cubic can, until it is 1."""
    least, alphas = math.sqrt(lowest), []
    while 1 - least > math.sqrt(ulp) / 2:
        cushioned = max(least, _CUSHION)
        alphas.append(math.sqrt(3 / (1 + cushioned + cushioned**2)))
        least = alphas[-1] * least * (3 - (alphas[-1] * least) ** 2) / 2
    return (*alphas, 1.0)  # A plain step squares the error that is left.

"""Inverse p-th roots from matrix products alone, by a coupled iteration of high order.

From X = I and M = A, each round keeps M = XᵖA, and brings M closer to I:

    T = t(M − I)        X ← TX        M ← T^(p/2)·M·T^(p/2)

Once M is provably near I, a last polynomial gives M^(−1/p) to rounding. So the work follows the
logarithm of A's condition number. The order of each product matters, as does squaring without a
transpose: any other choice lets rounding grow along A's weak directions.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from shampoo_ref.backend import Array, Backend

# The two polynomials t(e) ≈ (1 + e)^(−1/p) that the product solver applies to E = M − I.

# One round serves eigenvalues of M from this up to 2. A wider span would cancel more digits.
_LOWEST = 1 / 16
_ROUND_DEGREE = 6
_FIT_ROUNDS = 40
_TAYLOR_TERMS = 48


class Round(NamedTuple):
    """m ← m·t(m − 1)ᵖ takes [`lowest`, 2] to 1 ± `ripple`. A tiny m grows `growth` times."""

    coefficients: tuple[float, ...]
    lowest: float
    ripple: float
    growth: float


@functools.cache
def round_polynomial(p: int) -> Round:
    """The least relative error, by Lawson's reweighted least squares."""
    m = 1 + _LOWEST / 2 + (1 - _LOWEST / 2) * chebyshev.chebpts2(256)
    weights = np.ones_like(m)
    for _ in range(_FIT_ROUNDS):
        t = Polynomial.fit(m - 1, m ** (-1 / p), _ROUND_DEGREE, w=m ** (1 / p) * np.sqrt(weights))
        weights *= abs(m * t(m - 1) ** p - 1)
        weights /= weights.max()
    ripple = abs(m * t(m - 1) ** p - 1).max()
    return Round(tuple(map(float, t.convert().coef)), _LOWEST, float(ripple), float(t(-1.0) ** p))


@functools.cache
def last_polynomial(p: int, radius: float, ulp: float) -> tuple[float, ...]:
    """Within `ulp` for |e| ≤ `radius` ≤ 1/2, in the least degree that is a multiple of 3."""
    k = np.arange(1, _TAYLOR_TERMS)
    taylor = Polynomial(np.cumprod([1, *((1 - 1 / p - k) / k)]))
    series = taylor.convert(kind=Chebyshev, domain=[-radius, radius])
    sizes = np.abs(series.coef)
    degree = next(d for d in range(3, _TAYLOR_TERMS, 3) if sizes[d + 1 :].sum() <= ulp)
    return tuple(map(float, series.cutdeg(degree).convert(kind=Polynomial).coef))


_MAX_P = 16


class _Iterate(NamedTuple):
    rounds: Array
    scale: Array  # What A was multiplied by.
    x: Array
    m: Array
    powers: tuple[Array, Array, Array]  # E, E² and E³, for E = M − I.
    near: Array  # For each matrix, whether the last polynomial may follow.


def degree(exponent: float) -> int:
    """p, if the exponent is 1/p for an even p that the iteration can reach. Otherwise 0."""
    return next((p for p in range(2, _MAX_P + 1, 2) if exponent == 1 / p), 0)


def rounds_for(p: int, condition: float) -> int:
    """How many rounds reach a matrix whose Frobenius norm is `condition` least eigenvalues."""
    polynomial = round_polynomial(p)
    return 1 + math.ceil(math.log(condition * polynomial.lowest, polynomial.growth))


def inverse_root(
    backend: Backend, matrices: Array, p: int, most_rounds: int
) -> tuple[Array, Array]:
    """A^(−1/p), and a floor under A's eigenvalues, which is 0 for a matrix that did not converge.

    The entries must be of order 1.
    """
    xp, size, polynomial = backend.xp, matrices.shape[1], round_polynomial(p)
    identity = xp.eye(size, dtype=matrices.dtype, device=backend.device(matrices))
    # ‖E³‖_F^(1/3) bounds E's eigenvalues, and overstates them by at most size^(1/6).
    radius = min(polynomial.ripple * size ** (1 / 6), 0.5)

    def iterate(
        rounds: Array, scale: Array, x: Array, m: Array, e: Array, square: Array
    ) -> _Iterate:
        cube = backend.matmul(square, e)
        return _Iterate(rounds, scale, x, m, (e, square, cube), backend.norms(cube) <= radius**3)

    def one_round(now: _Iterate) -> _Iterate:
        t = _evaluate(backend, polynomial.coefficients, identity, now.powers)
        half = _power(backend, t, p // 2)
        m = backend.matmul(backend.matmul(half, now.m), half)
        x = backend.cond(now.rounds == 0, lambda: t, lambda: backend.matmul(t, now.x))
        e = m - identity
        return iterate(now.rounds + 1, now.scale, x, m, e, backend.matmul(e, e))

    def unfinished(now: _Iterate) -> Array:
        return (now.rounds == 0) | ((now.rounds < most_rounds) & ~xp.all(now.near))

    def first() -> _Iterate:
        """Its arrays get no other names, so the loop can free them."""
        # ‖A²‖_F^(1/2) is above the largest eigenvalue, and much nearer to it than ‖A‖_F is.
        square = backend.matmul(matrices, matrices)
        scale = 2 / xp.sqrt(backend.norms(square))[:, None, None]
        m = matrices * scale
        square = backend.combine((1, -2, 1), (square * (scale * scale), m, identity))
        return iterate(0, scale, m, m, m - identity, square)

    last = backend.while_loop(unfinished, one_round, first())
    scale = last.scale

    finish = last_polynomial(p, radius, float(xp.finfo(matrices.dtype).eps))
    t = _evaluate(backend, finish, identity, last.powers)
    floor = (1 - radius) / (scale[:, 0, 0] * polynomial.growth**last.rounds)
    return backend.matmul(t, last.x) * scale ** (1 / p), xp.where(last.near, floor, 0 * floor)


def is_contraction(backend: Backend, matrices: Array) -> Array:
    """Whether each matrix's eigenvalues lie within ±1, in which case its squares shrink."""
    xp = backend.xp
    most = 2 - math.log2(xp.finfo(matrices.dtype).eps)

    def undecided(carry: tuple[Array, Array]) -> Array:
        norms = backend.norms(carry[1])
        return (carry[0] < most) & xp.any((norms > 1) & (norms < matrices.shape[1]))

    def square(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return carry[0] + 1, backend.matmul(carry[1], carry[1])

    return backend.norms(backend.while_loop(undecided, square, (0, matrices))[1]) <= 1


def _evaluate(
    backend: Backend, coefficients: Sequence[float], identity: Array, powers: Sequence[Array]
) -> Array:
    """A polynomial in E, by Horner's rule in E³ (Paterson and Stockmeyer)."""
    e, square, cube = powers
    if len(coefficients) == 4:
        return backend.combine(coefficients[::-1], (cube, square, e, identity))
    higher = backend.matmul(cube, _evaluate(backend, coefficients[3:], identity, powers))
    return backend.combine((1, *coefficients[2::-1]), (higher, square, e, identity))


def _power(backend: Backend, matrices: Array, power: int) -> Array:
    if power == 1:
        return matrices
    half = _power(backend, matrices, power // 2)
    square = backend.matmul(half, half)
    return backend.matmul(square, matrices) if power % 2 else square

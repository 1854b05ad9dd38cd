"""The two polynomials t(e) ≈ (1 + e)^(−1/p) that the product solver applies to E = M − I."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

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
def one_round(p: int) -> Round:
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
def finish(p: int, radius: float, ulp: float) -> tuple[float, ...]:
    """Within `ulp` for |e| ≤ `radius` ≤ 1/2, in the least degree that is a multiple of 3."""
    k = np.arange(1, _TAYLOR_TERMS)
    taylor = Polynomial(np.cumprod([1, *((1 - 1 / p - k) / k)]))
    series = taylor.convert(kind=Chebyshev, domain=[-radius, radius])
    sizes = np.abs(series.coef)
    degree = next(d for d in range(3, _TAYLOR_TERMS, 3) if sizes[d + 1 :].sum() <= ulp)
    return tuple(map(float, series.cutdeg(degree).convert(kind=Polynomial).coef))

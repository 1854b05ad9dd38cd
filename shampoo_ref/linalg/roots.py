"""Inverse roots of factors, under the ridge rule."""

import math
from collections import defaultdict
from collections.abc import Mapping

from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.linalg import iteration
from shampoo_ref.runtime.blocks import concat

RIDGE_IN_ULPS = 4
_ITERATION_ULPS = 16  # What the iteration's own rounding can do to a root.

_FORCED_BUDGETS = {"eigh": 0, "newton_schulz": math.inf}
# Products in one lift and in the rest of the iteration, roughly.
_PER_LIFT, _BESIDES_LIFTS = 7, 5
# A flat spectrum's root mean square is near its mean, and its mean is far above ε.
_FLAT_SPREAD, _FLAT_MARGIN = 1.25, 1000
_FLAT_LIFTS = 2


def normalize(backend: Backend, factors: Array, floor: Array) -> tuple[Array, Array]:
    """Factors with entries in [−1, 1], and their scales, at least `floor`, shaped (blocks, 1).

    Norms of the result cannot overflow, and GPU eigensolvers fail on extreme entries.
    """
    xp = backend.xp
    scale = xp.max(xp.linalg.diagonal(factors), axis=1, keepdims=True) + floor
    # XLA divides by way of the reciprocal, and flushes a subnormal one to zero.
    scale = xp.minimum(scale, xp.full_like(scale, 1 / float(xp.finfo(scale.dtype).smallest_normal)))
    return factors / scale[:, :, None], scale


def ridge(backend: Backend, norm: Array, eps: Array) -> Array:
    """ε_A = max(ε, 4u‖A‖_F): the ridge never falls below the factor's rounding level."""
    xp = backend.xp
    return xp.maximum(eps, RIDGE_IN_ULPS * xp.finfo(norm.dtype).eps * norm)


def inverse_root(
    backend: Backend, factors: Array, exponent: float, eps: Array, solver: str = "auto"
) -> Array:
    """Q·diag(max(w, 0) + ε_A)^(−exponent)·Qᵀ. A stack of diagonals takes plain ε.

    `eps` is a number, or one for each block, shaped (blocks, 1).
    """
    if factors.ndim == 2:
        return (factors + eps) ** -exponent
    budget = backend.eigh_cost(factors) if solver == "auto" else _FORCED_BUDGETS[solver]
    p = iteration.degree(exponent)
    if not p or budget < _PER_LIFT + _BESIDES_LIFTS:
        return _root_by_eigh(backend, factors, exponent, eps)
    eps = backend.xp.zeros_like(factors[:, 0, :1]) + eps
    roots, found = _root_by_products(backend, factors, p, eps, budget)
    return backend.redo(
        ~found, roots, lambda a, eps: _root_by_eigh(backend, a, exponent, eps), (factors, eps)
    )


def inverse_roots(
    backend: Backend, requests: Mapping[str, tuple[Array, float]], eps: Array, solver: str
) -> Entries:
    """The root of each (factors, exponent). Alike ones, as L and R often are, share a call."""
    alike = defaultdict(list)
    for name, (factors, exponent) in requests.items():
        alike[factors.shape, exponent].append(name)
    roots: Entries = {}
    for (shape, exponent), names in alike.items():
        joined = concat(backend.xp, [requests[name][0] for name in names])
        found = inverse_root(backend, joined, exponent, eps, solver)
        roots.update(zip(names, backend.split(found, [shape[0]] * len(names)), strict=True))
    return roots


def _root_by_eigh(backend: Backend, factors: Array, exponent: float, eps: Array) -> Array:
    xp = backend.xp
    normalized, scale = normalize(backend, factors, eps)
    values, vectors = backend.eigh(normalized)
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    ridged = xp.maximum(values, xp.zeros_like(norm)) + ridge(backend, norm, eps / scale)
    # A matrix times its own transpose is symmetric, and half the work.
    return backend.gram(
        vectors * (ridged ** (-exponent / 2) * scale ** (-exponent / 2))[:, None, :]
    )


def _root_by_products(
    backend: Backend, factors: Array, p: int, eps: Array, budget: float
) -> tuple[Array, Array]:
    """The roots that about `budget` products can reach, and which those are.

    The iteration cannot clamp, so a root counts only with proof that no w is below −u‖A‖_F.
    """
    xp, size = backend.xp, factors.shape[1]
    ulp = float(xp.finfo(factors.dtype).eps)
    enough = iteration.lifts_for(p, 1 / ((RIDGE_IN_ULPS - 1) * ulp))
    affords_any = budget >= _PER_LIFT * (enough + 1) + _BESIDES_LIFTS
    lifts = enough if affords_any else _FLAT_LIFTS
    normalized, scale = normalize(backend, factors, eps)
    scale, norm = scale[:, 0], backend.norms(normalized)
    shift = ridge(backend, norm, eps[:, 0] / scale)

    def iterate() -> tuple[Array, Array]:
        identity = xp.eye(size, dtype=factors.dtype, device=backend.device(factors))
        ridged = normalized + shift[:, None, None] * identity
        roots, floor = iteration.inverse_root(backend, ridged, p, lifts)
        found = floor >= shift

        def look_closer() -> Array:
            lowest = shift * (1 - p * _ITERATION_ULPS * ulp) - ulp * norm
            relative = roots * (lowest ** (1 / p))[:, None, None]
            return (floor > 0) & iteration.is_contraction(backend, relative)

        if affords_any:
            found = backend.cond(xp.all(found), lambda: found, look_closer)
        return roots * (scale ** (-1 / p))[:, None, None], found

    if affords_any:
        return iterate()
    mean = xp.mean(xp.linalg.diagonal(normalized), axis=1)
    flat = (norm <= _FLAT_SPREAD * math.sqrt(size) * mean) & (mean >= _FLAT_MARGIN * shift)
    return backend.cond(xp.all(flat), iterate, lambda: (normalized, xp.zeros_like(flat)))

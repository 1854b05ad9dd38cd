"""Inverse roots of factors, under the ridge rule."""

from collections import defaultdict
from collections.abc import Mapping

from shampoo_ref import newton_schulz
from shampoo_ref.aliases import Array, Entries
from shampoo_ref.backend import Backend
from shampoo_ref.blocks import concat

RIDGE_IN_ULPS = 4
_NEGATIVE_ULPS = 1  # What rounding A itself can do to an eigenvalue.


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
    """Q·diag(max(w, 0) + ε_A)^(−exponent)·Qᵀ. A stack of diagonals takes plain ε."""
    if factors.ndim == 2:
        return (factors + eps) ** -exponent
    by_products = backend.prefers_products(factors) if solver == "auto" else solver != "eigh"
    if by_products and newton_schulz.halvings(exponent):
        return _root_by_products(backend, factors, exponent, eps)
    return _root_by_eigh(backend, factors, exponent, eps)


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


def _root_by_products(backend: Backend, factors: Array, exponent: float, eps: Array) -> Array:
    """The iteration cannot clamp. It misses where rounding has made a w too negative."""
    xp = backend.xp
    normalized, scale = normalize(backend, factors, eps)
    scale, norm = scale[:, :, None], xp.linalg.matrix_norm(normalized, keepdims=True)
    shift = ridge(backend, norm, eps / scale)
    identity = xp.eye(factors.shape[1], dtype=factors.dtype, device=backend.device(factors))
    ridged = (normalized + shift * identity) / (norm + shift)
    lowest = (RIDGE_IN_ULPS - _NEGATIVE_ULPS) * float(xp.finfo(factors.dtype).eps)
    roots, converged = newton_schulz.inverse_root(backend, ridged, exponent, lowest)
    roots = roots * ((norm + shift) ** -exponent * scale**-exponent)
    return backend.redo(
        ~converged, roots, lambda missed: _root_by_eigh(backend, missed, exponent, eps), factors
    )

"""Inverse roots of factors, under the ridge rule."""

from shampoo_ref.aliases import Array
from shampoo_ref.backend import Backend

RIDGE_IN_ULPS = 4


def normalize(backend: Backend, factors: Array, floor: Array) -> tuple[Array, Array]:
    """Factors with entries in [−1, 1], and their scales, at least `floor`, shaped (blocks, 1).

    Norms of the result cannot overflow, and GPU eigensolvers fail on extreme entries.
    """
    xp = backend.xp
    scale = xp.max(xp.linalg.diagonal(factors), axis=1, keepdims=True) + floor
    return factors / scale[:, :, None], scale


def ridge(backend: Backend, norm: Array, eps: Array) -> Array:
    """ε_A = max(ε, 4u‖A‖_F): the ridge never falls below the factor's rounding level."""
    xp = backend.xp
    return xp.maximum(eps, RIDGE_IN_ULPS * xp.finfo(norm.dtype).eps * norm)


def inverse_root(backend: Backend, factors: Array, exponent: float, eps: Array) -> Array:
    """Q·diag(max(w, 0) + ε_A)^(−exponent)·Qᵀ. A stack of diagonals takes plain ε."""
    if factors.ndim == 2:
        return (factors + eps) ** -exponent
    xp = backend.xp
    normalized, scale = normalize(backend, factors, eps)
    values, vectors = backend.eigh(normalized)
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    ridged = xp.maximum(values, xp.zeros_like(norm)) + ridge(backend, norm, eps / scale)
    # A matrix times its own transpose is symmetric to the last bit, and half the work.
    half = vectors * (ridged ** (-exponent / 2) * scale ** (-exponent / 2))[:, None, :]
    return backend.gram(half)

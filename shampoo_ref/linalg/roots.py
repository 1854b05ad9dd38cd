"""The inverse root of a factor, as the specification defines it: `eigh` and the ridge rule."""

from shampoo_ref.backend import Array, Backend

# (4u)² for float32's u. Below it, a root would magnify a float32 gradient's own rounding.
_LEAST_FLOOR = 2.0**-42


def root_by_eigh(
    backend: Backend, factors: Array, exponent: float, eps: Array, relative_ridge: float = 0.0
) -> tuple[Array, Array]:
    """Q·diag(max(w, 0) + ε_A)^(−exponent)·Qᵀ, for each factor A = Q·diag(w)·Qᵀ.

    It also gives that diagonal before the power, on a scale of its own.
    """
    xp = backend.xp
    normalized, scale = normalize(backend, factors, eps)
    values, vectors = backend.eigh(normalized)
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    shift = ridge(backend, norm, eps / scale, relative_ridge)
    ridged = xp.maximum(values, xp.zeros_like(norm)) + shift
    # A matrix times its own transpose is symmetric, and half the work.
    halves = ridged ** (-exponent / 2) * scale ** (-exponent / 2)
    return backend.gram(vectors * halves[:, None, :]), ridged


def condition(backend: Backend, values: Array) -> Array:
    return backend.xp.max(values, axis=1) / backend.xp.min(values, axis=1)


def ridge(backend: Backend, norm: Array, eps: Array, relative_ridge: float) -> Array:
    """ε_A = max(ε, floor·‖A‖_F): the ridge never falls below what is only rounding."""
    floor = ridge_floor(float(backend.xp.finfo(norm.dtype).eps), relative_ridge)
    return backend.xp.maximum(eps, floor * norm)


def ridge_floor(ulp: float, relative_ridge: float = 0.0) -> float:
    return max(4 * ulp, _LEAST_FLOOR, relative_ridge)


def normalize(backend: Backend, factors: Array, floor: Array) -> tuple[Array, Array]:
    """Factors with entries in [−1, 1], and their scales, at least `floor`, shaped (blocks, 1).

    Norms of the result cannot overflow, and GPU eigensolvers fail on extreme entries.
    """
    xp = backend.xp
    scale = xp.max(xp.linalg.diagonal(factors), axis=1, keepdims=True) + floor
    # XLA divides by way of the reciprocal, and flushes a subnormal one to zero.
    scale = xp.minimum(scale, xp.full_like(scale, 1 / float(xp.finfo(scale.dtype).smallest_normal)))
    return backend.divide(factors, scale[:, :, None]), scale

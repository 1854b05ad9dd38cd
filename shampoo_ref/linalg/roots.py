"""The inverse root of a factor: by `eigh` and the ridge rule, as the specification defines it, or
by the iteration where that is faster and can be proved.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from shampoo_ref.backend import Array, Backend
from shampoo_ref.linalg import iteration
from shampoo_ref.linalg.factors import block_norms, concat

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


# Which solver finds a root: `eigh`, or the iteration where that is faster and can be proved.

_ITERATION_ULPS = 16  # What the iteration's own rounding can do to a root.

_MOST_JOINED_ENTRIES = 2**19  # Larger factors gain no time from one call, and need more scratch.

_FORCED_BUDGETS = {"eigh": 0, "newton_schulz": math.inf}
# Products in one round and in the rest of the iteration, roughly.
_PER_ROUND, _BESIDES_ROUNDS = 7, 5


def inverse_root(
    backend: Backend,
    factors: Array,
    exponent: float,
    eps: Array,
    solver: str = "auto",
    relative_ridge: float = 0.0,
) -> Array:
    """(A + ε_A·I)^(−exponent), by the ridge rule. For a stack of diagonals, it has no floor.

    `eps` is a number, or one for each block, shaped (blocks, 1).
    """
    xp = backend.xp
    if factors.ndim == 2:
        if relative_ridge:
            norms = block_norms(backend, factors)[:, None]
            eps = xp.maximum(relative_ridge * norms, xp.zeros_like(norms) + eps)
        return (factors + eps) ** -exponent

    def by_eigh(factors: Array, eps: Array) -> Array:
        return root_by_eigh(backend, factors, exponent, eps, relative_ridge)[0]

    budget = backend.eigh_cost(factors) if solver == "auto" else _FORCED_BUDGETS[solver]
    p, ulp = iteration.degree(exponent), float(xp.finfo(factors.dtype).eps)
    rounds = p and iteration.rounds_for(p, 1 / (ridge_floor(ulp, relative_ridge) - ulp))
    if not p or budget < _PER_ROUND * (rounds + 1) + _BESIDES_ROUNDS:
        return by_eigh(factors, eps)
    eps = xp.zeros_like(factors[:, 0, :1]) + eps
    roots, found = _root_by_products(backend, factors, p, eps, relative_ridge, rounds)
    given = {"factors": factors, "eps": eps}
    redone = backend.redo(~found, {"roots": roots}, lambda x: {"roots": by_eigh(**x)}, given)
    return redone["roots"]


def inverse_roots(
    backend: Backend,
    powers: Mapping[int, tuple[Array, float]],
    eps: Array,
    solver: str,
    relative_ridge: float,
    with_conditions: bool = False,
) -> dict[int, tuple[Array, Array]]:
    """For each (factors, exponent), the root, and the condition number of A + ε_A·I or None.

    Alike factors, as L and R often are, share a call.
    """
    if with_conditions:
        return {
            key: _root_and_condition(backend, factors, exponent, eps, relative_ridge)
            for key, (factors, exponent) in powers.items()
        }
    alike = defaultdict(list)
    for key, (factors, exponent) in powers.items():
        is_large = math.prod(factors.shape) > _MOST_JOINED_ENTRIES
        alike[factors.shape, exponent, key if is_large else None].append(key)
    found = {}
    for (shape, exponent, _), keys in alike.items():
        joined = concat(backend.xp, [powers[key][0] for key in keys])
        roots = inverse_root(backend, joined, exponent, eps, solver, relative_ridge)
        for key, root in zip(keys, backend.split(roots, [shape[0]] * len(keys)), strict=True):
            found[key] = root, None
    return found


def _root_and_condition(
    backend: Backend, factors: Array, exponent: float, eps: Array, relative_ridge: float
) -> tuple[Array, Array]:
    """Only `eigh` finds the condition number at no cost."""
    if factors.ndim == 2:
        root = inverse_root(backend, factors, exponent, eps, "eigh", relative_ridge)
        return root, condition(backend, root) ** (1 / exponent)
    root, values = root_by_eigh(backend, factors, exponent, eps, relative_ridge)
    return root, condition(backend, values)


def condition_at_the_floor(backend: Backend, factors: Array) -> Array:
    """The condition numbers of factors, or of diagonals, with the ridge rule's least ridge."""
    xp, values = backend.xp, factors
    limits = xp.finfo(factors.dtype)
    if factors.ndim == 3:
        normalized, _ = normalize(backend, factors, limits.smallest_normal)
        finite = xp.where(xp.isfinite(normalized), normalized, xp.zeros_like(normalized))
        values = backend.batched(xp.linalg.eigvalsh, finite)
    shift = ridge_floor(float(limits.eps)) * xp.linalg.vector_norm(values, axis=1, keepdims=True)
    return condition(backend, xp.maximum(values, 0 * shift) + shift)


def _root_by_products(
    backend: Backend, factors: Array, p: int, eps: Array, relative_ridge: float, rounds: int
) -> tuple[Array, Array]:
    """The roots, and which of them to trust.

    The iteration cannot clamp, so a root counts only with proof that no w is below −u‖A‖_F.
    """
    xp, ulp = backend.xp, float(backend.xp.finfo(factors.dtype).eps)
    normalized, scale = normalize(backend, factors, eps)
    scale, norm = scale[:, 0], backend.norms(normalized)
    shift = ridge(backend, norm, eps[:, 0] / scale, relative_ridge)
    identity = xp.eye(factors.shape[1], dtype=factors.dtype, device=backend.device(factors))
    ridged = normalized + shift[:, None, None] * identity
    del normalized  # The iteration needs the memory.
    roots, floor = iteration.inverse_root(backend, ridged, p, rounds)

    def look_closer() -> Array:
        lowest = shift * (1 - p * _ITERATION_ULPS * ulp) - ulp * norm
        relative = roots * (lowest ** (1 / p))[:, None, None]
        return (floor > 0) & iteration.is_contraction(backend, relative)

    plainly = floor >= shift
    found = backend.cond(xp.all(plainly), lambda: plainly, look_closer)
    return roots * (scale ** (-1 / p))[:, None, None], found

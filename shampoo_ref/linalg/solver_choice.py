"""Which solver finds a root: `eigh`, or the iteration where that is faster and can be proved."""

import math
from collections import defaultdict
from collections.abc import Mapping

from shampoo_ref.backend import Array, Backend, Entries
from shampoo_ref.linalg import iteration
from shampoo_ref.linalg.factors import block_norms, concat
from shampoo_ref.linalg.roots import condition, normalize, ridge, ridge_floor, root_by_eigh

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


def root_and_condition(
    backend: Backend, factors: Array, exponent: float, eps: Array, relative_ridge: float
) -> tuple[Array, Array]:
    """The condition number is that of A + ε_A·I. Only `eigh` finds it at no cost."""
    if factors.ndim == 2:
        root = inverse_root(backend, factors, exponent, eps, "eigh", relative_ridge)
        return root, condition(backend, root) ** (1 / exponent)
    root, values = root_by_eigh(backend, factors, exponent, eps, relative_ridge)
    return root, condition(backend, values)


def inverse_roots(
    backend: Backend,
    requests: Mapping[str, tuple[Array, float]],
    eps: Array,
    solver: str,
    relative_ridge: float,
) -> Entries:
    """The root of each (factors, exponent). Alike ones, as L and R often are, share a call."""
    alike = defaultdict(list)
    for name, (factors, exponent) in requests.items():
        apart = math.prod(factors.shape) > _MOST_JOINED_ENTRIES and name
        alike[factors.shape, exponent, apart].append(name)
    roots: Entries = {}
    for (shape, exponent, _), names in alike.items():
        joined = concat(backend.xp, [requests[name][0] for name in names])
        found = inverse_root(backend, joined, exponent, eps, solver, relative_ridge)
        roots.update(zip(names, backend.split(found, [shape[0]] * len(names)), strict=True))
    return roots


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
    roots, floor = iteration.inverse_root(backend, ridged, p, rounds)

    def look_closer() -> Array:
        lowest = shift * (1 - p * _ITERATION_ULPS * ulp) - ulp * norm
        relative = roots * (lowest ** (1 / p))[:, None, None]
        return (floor > 0) & iteration.is_contraction(backend, relative)

    plainly = floor >= shift
    found = backend.cond(xp.all(plainly), lambda: plainly, look_closer)
    return roots * (scale ** (-1 / p))[:, None, None], found

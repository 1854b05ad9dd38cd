"""The cap, which keeps stale roots from magnifying a direction that they have never seen."""

from typing import Any

from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg.factors import block_norms, limit

# The quiet rule: a cap this many times too small would all but freeze the block.
_QUIET = 16


def cap(shampoo: Any, step: Step, state: Entries) -> Entries:
    """A refresh records ω = ‖U‖, and until the next one no direction is longer."""
    xp, backend, most = step.xp, step.backend, state["refresh_norm"]
    norm = block_norms(backend, state["direction"])
    if (refreshes := state.get("refreshed", shampoo.refreshes(step.k))) is not False:
        most = step.select(refreshes, xp.where(_QUIET * norm < most, most, norm), most)

    def raised() -> Array:
        least = xp.minimum(norm, _shortest_fresh_direction(shampoo, step, state))
        return xp.where(least > _QUIET * most, least, most)

    def capped() -> Entries:
        recorded = backend.if_any(norm > _QUIET * most, raised, most)
        direction = limit(backend, state["direction"], norm, recorded)
        return {"direction": direction, "refresh_norm": recorded}

    return backend.if_any(norm > most, capped, {"refresh_norm": most})


def _shortest_fresh_direction(shampoo: Any, step: Step, state: Entries) -> Array:
    """‖N‖·Π((1+ρ)·trace + ε)^(−e), since no eigenvalue or norm of a factor is above its trace."""
    xp, length = step.xp, block_norms(step.backend, state["signal"])
    for axis, exponent in shampoo.axis_exponents(step.shape).items():
        factor = shampoo.estimate(step, state[f"factor{axis}"])
        trace = xp.sum(factor if factor.ndim == 2 else xp.linalg.diagonal(factor), axis=1)
        length = length * ((1 + shampoo.relative_ridge) * trace + shampoo.eps) ** -exponent
    return length

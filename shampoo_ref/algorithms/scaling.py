"""How long Shampoo's direction is: by grafting, or by the cap on stale roots.

Grafting gives it the length of a diagonal method's direction. The cap keeps stale roots from
magnifying a direction that they have never seen.
"""

import math
from collections.abc import Callable

from shampoo_ref.algorithms.method import LOG, Step
from shampoo_ref.algorithms.shampoo_options import KroneckerOptions, MomentumOptions
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg.factors import block_norms, limit, rescale

# From a factor to the matrix whose root is taken.
type Estimate = Callable[[Step, Array], Array]

_DECAY_WITHOUT_BETAS = 0.999
# The quiet rule: a cap this many times too small would all but freeze the block.
_QUIET = 16


def accumulate_squares(options: KroneckerOptions, step: Step, state: Entries) -> Entries:
    """V ← βV + (1−β)G², or V + G² for AdaGrad."""
    if "squares" not in state:
        return {}
    decay = squares_decay(options)
    keep, weight = (1, 1) if options.graft_kind == "adagrad" else (decay, 1 - decay)
    return {"squares": step.backend.blend_squares(state["squares"], keep, step.grad, weight)}


def diagonal_direction(options: KroneckerOptions, step: Step, state: Entries) -> Array:
    """A = γ·signal / (√V + ε), or γ·signal for SGD. Only Adam corrects V's bias."""
    gain = options.graft_gain
    if "squares" not in state:
        return gain * state["signal"]
    # Correcting V is the same as scaling γ and ε, which takes no pass through memory.
    scale = step.debias(1.0, squares_decay(options)) ** -0.5 if options.graft_kind == "adam" else 1
    signal, squares = state["signal"], state["squares"]
    return step.backend.over_root(gain * scale, signal, squares, options.graft_eps * scale)


def graft(options: KroneckerOptions, step: Step, state: Entries) -> Entries:
    """U·‖A‖/‖U‖ per block, or A itself before the start step."""
    backend = step.backend
    direction, diagonal = state["direction"], diagonal_direction(options, step, state)
    if options.diagonal:
        return {"direction": diagonal}
    norm, wanted = block_norms(backend, direction), block_norms(backend, diagonal)
    grafted = rescale(backend, direction, norm, wanted)
    logs = _graft_logs(step, grafted, diagonal, norm, wanted) if step.logs else {}
    if options.start_step is not None:
        grafted = step.select(step.k < options.start_step, diagonal, grafted)
    return {"direction": grafted} | logs


def squares_decay(options: KroneckerOptions) -> Array:
    if options.graft_beta is not None:
        return options.graft_beta
    return options.betas[1] if isinstance(options, MomentumOptions) else _DECAY_WITHOUT_BETAS


def _graft_logs(step: Step, grafted: Array, diagonal: Array, norm: Array, wanted: Array) -> Entries:
    """The two arrays have equal norms, so their distance gives the angle, even a small one."""
    xp = step.xp
    sine = step.backend.norms(grafted - diagonal) / (2 * wanted)
    angle = xp.asin(xp.minimum(sine, xp.ones_like(sine))) * (360 / math.pi)
    known = norm / norm  # NaN while there is no direction, as before the start step.
    return {f"{LOG}graft_ratio": norm / wanted * known, f"{LOG}graft_angle": angle * known}


def cap(options: KroneckerOptions, step: Step, state: Entries, estimate: Estimate) -> Entries:
    """A refresh records ω = ‖U‖, and until the next one no direction is longer."""
    xp, backend, most = step.xp, step.backend, state["refresh_norm"]
    norm = block_norms(backend, state["direction"])
    refreshes = state.get("refreshed", options.refreshes(step.k))
    if refreshes is not False:
        most = step.select(refreshes, xp.where(_QUIET * norm < most, most, norm), most)

    def raised() -> Array:
        least = xp.minimum(norm, _shortest_fresh_direction(options, step, state, estimate))
        return xp.where(least > _QUIET * most, least, most)

    def capped() -> Entries:
        recorded = backend.if_any(norm > _QUIET * most, raised, most)
        direction = limit(backend, state["direction"], norm, recorded)
        return {"direction": direction, "refresh_norm": recorded}

    return backend.if_any(norm > most, capped, {"refresh_norm": most})


def _shortest_fresh_direction(
    options: KroneckerOptions, step: Step, state: Entries, estimate: Estimate
) -> Array:
    """‖N‖·Π((1+ρ)·trace + ε)^(−e), since no eigenvalue or norm of a factor is above its trace."""
    xp, length = step.xp, block_norms(step.backend, state["signal"])
    for axis, exponent in options.axis_exponents(step.shape).items():
        factor = estimate(step, state[f"factor{axis}"])
        trace = xp.sum(factor if factor.ndim == 2 else xp.linalg.diagonal(factor), axis=1)
        length = length * ((1 + options.relative_ridge) * trace + options.eps) ** -exponent
    return length

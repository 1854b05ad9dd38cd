"""Grafting: Shampoo's direction, with the length of a diagonal method's."""

from shampoo_ref.algorithms.logs import graft_logs
from shampoo_ref.algorithms.shampoo_options import KroneckerOptions, MomentumOptions
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg.factors import block_norms, rescale

_DECAY_WITHOUT_BETAS = 0.999


def statistics(options: KroneckerOptions, step: Step, state: Entries) -> Entries:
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


def graft(options: KroneckerOptions, step: Step, state: Entries) -> Array:
    """U·‖A‖/‖U‖ per block, or A itself before the start step."""
    return scaling(options, step, state)["direction"]


def scaling(options: KroneckerOptions, step: Step, state: Entries) -> Entries:
    """That, as "direction", and its metrics."""
    backend = step.backend
    direction, diagonal = state["direction"], diagonal_direction(options, step, state)
    if options.diagonal:
        return {"direction": diagonal}
    norm, wanted = block_norms(backend, direction), block_norms(backend, diagonal)
    grafted = rescale(backend, direction, norm, wanted)
    logs = graft_logs(step, grafted, diagonal, norm, wanted) if step.logs else {}
    if options.start_step is not None:
        grafted = step.select(step.k < options.start_step, diagonal, grafted)
    return {"direction": grafted} | logs


def squares_decay(options: KroneckerOptions) -> Array:
    if options.graft_beta is not None:
        return options.graft_beta
    return options.betas[1] if isinstance(options, MomentumOptions) else _DECAY_WITHOUT_BETAS

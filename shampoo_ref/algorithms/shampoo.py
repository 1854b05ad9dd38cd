"""Shampoo's step, on a stack of blocks. The specification has the same equations."""

import dataclasses

from shampoo_ref.algorithms import grafting
from shampoo_ref.algorithms.method import Step
from shampoo_ref.algorithms.shampoo_options import (
    ConjugateOptions,
    KroneckerOptions,
    MomentumOptions,
)
from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.linalg.factors import accumulate_gram, block_norms, limit, mode_product
from shampoo_ref.linalg.roots import inverse_roots


@dataclasses.dataclass(frozen=True)
class Shampoo(KroneckerOptions):
    """Shampoo (Gupta, Koren and Singer, 2018), with one factor per axis. For a matrix:

    L ← L + GGᵀ      R ← R + GᵀG      X ← X − η (L+εI)^(−1/4) G (R+εI)^(−1/4)
    """

    def init(self, step: Step) -> Entries:
        state = grafting.init(self, step)
        for axis in self.axis_exponents(step.shape):
            size = step.shape[axis]
            shape = (size, size) if size <= self.max_dim else (size,)
            state[f"factor{axis}"] = step.zeros(*shape)
            if self.keeps_roots:
                state[f"root{axis}"] = step.zeros(*shape)
        if self.caps_stale_directions:
            state["refresh_norm"] = step.zeros()
        return state

    def statistics(self, step: Step, state: Entries) -> Entries:
        """The signal is what gets preconditioned: here G itself."""
        return {"signal": step.grad} | self.second_moments(step, state, keep=1, weight=1)

    def second_moments(self, step: Step, state: Entries, keep: Array, weight: Array) -> Entries:
        """L ← keep·L + weight·GGᵀ along each axis, and the grafted method's squares."""
        return grafting.statistics(self, step, state) | {
            f"factor{axis}": accumulate_gram(
                step.backend, state[f"factor{axis}"], keep, step.grad, weight, axis
            )
            for axis in self.axis_exponents(step.shape)
        }

    def roots(self, step: Step, state: Entries) -> Entries:
        """(L + εI)^(−exponent) along each axis."""
        requests = {
            f"root{axis}": (self.estimate(step, state[f"factor{axis}"]), exponent)
            for axis, exponent in self.axis_exponents(step.shape).items()
        }
        return inverse_roots(step.backend, requests, self.eps, self.solver)

    def estimate(self, step: Step, factor: Array) -> Array:
        """The matrix whose root is taken."""
        return factor

    def direction(self, step: Step, state: Entries) -> Entries:
        """U = the signal, multiplied along each axis by that axis's root."""
        direction = state["signal"]
        for axis in self.axis_exponents(step.shape):
            direction = mode_product(step.backend, direction, state[f"root{axis}"], axis)
        return {"direction": direction}

    def scaling(self, step: Step, state: Entries) -> Entries:
        """Graft, or else keep ‖U‖ from growing while the roots are stale."""
        if self.graft or self.diagonal:
            return {"direction": grafting.graft(self, step, state)}
        if not self.caps_stale_directions:
            return {}
        norm = block_norms(step.backend, state["direction"])
        cap = step.select(self.refreshes(step.k), norm, state["refresh_norm"])
        capped = limit(step.backend, state["direction"], norm, cap)
        return {"direction": capped, "refresh_norm": cap}


@dataclasses.dataclass(frozen=True)
class AveragedShampoo(Shampoo, MomentumOptions):
    """Shampoo with momentum, and with averages for its factors in place of sums."""

    def init(self, step: Step) -> Entries:
        return {"momentum": step.zeros(*step.shape)} | super().init(step)

    def statistics(self, step: Step, state: Entries) -> Entries:
        beta = self.betas[1]
        return self.first_moment(step, state) | self.second_moments(step, state, beta, 1 - beta)

    def first_moment(self, step: Step, state: Entries) -> Entries:
        """M ← θM + (1−θ)G, and the signal made from it."""
        theta = self.betas[0]
        signal = momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        if self.bias_correction or self.diagonal:
            signal = step.debias(signal, theta, ahead=int(self.nesterov))
        return {"momentum": momentum, "signal": signal}

    def estimate(self, step: Step, factor: Array) -> Array:
        return step.debias(factor, self.betas[1]) if self.bias_correction else factor


@dataclasses.dataclass(frozen=True)
class AdamWShampoo(ConjugateOptions, AveragedShampoo):
    """AdamW-style Shampoo (Li, Dong and Lin, arXiv 2601.07326), one- or two-sided. For a matrix:

    M ← θM + (1−θ)G        L ← βL + (1−β)GGᵀ        R ← βR + (1−β)GᵀG
    U = (L+εI)^(−1/2p) · M · (R+εI)^(−1/2q)         X ← (1−λη)X − ηU
    """

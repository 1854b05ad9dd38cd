"""AdamW-style Shampoo, on a stack of blocks: the five lines of the paper, and then the options."""

import dataclasses

from shampoo_ref.algorithms import grafting, stale_roots
from shampoo_ref.algorithms.logs import logged_roots
from shampoo_ref.algorithms.shampoo_ceiling import shampoo_ceiling
from shampoo_ref.algorithms.shampoo_options import AdamWShampooOptions
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg.factors import accumulate_gram, mode_product


@dataclasses.dataclass(frozen=True)
class AdamWShampoo(AdamWShampooOptions):
    """AdamW-style Shampoo (Li, Dong and Lin, arXiv 2601.07326), one- or two-sided. For a matrix:

    M ← θM + (1−θ)G        L ← βL + (1−β)GGᵀ        R ← βR + (1−β)GᵀG
    U = (L+εI)^(−1/2p) · M · (R+εI)^(−1/2q)         X ← (1−λη)X − ηU
    """

    def statistics(self, step: Step, state: Entries) -> Entries:
        beta = self.betas[1]
        return self.first_moment(step, state) | self.second_moments(step, state, beta, 1 - beta)

    def first_moment(self, step: Step, state: Entries) -> Entries:
        """M ← θM + (1−θ)G."""
        theta = self.betas[0]
        momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        return {"momentum": momentum, "signal": self.signal(step, momentum)}

    def second_moments(self, step: Step, state: Entries, keep: Array, weight: Array) -> Entries:
        """L ← βL + (1−β)GGᵀ and R ← βR + (1−β)GᵀG: one factor for each axis."""
        new = grafting.statistics(self, step, state)
        for axis in self.axis_exponents(step.shape):
            old = state[f"factor{axis}"]
            new[f"factor{axis}"] = accumulate_gram(step.backend, old, keep, step.grad, weight, axis)
        return new

    def roots(self, step: Step, state: Entries) -> Entries:
        """(L+εI)^(−1/2p) and (R+εI)^(−1/2q)."""
        powers = {
            f"root{axis}": (self.estimate(step, state[f"factor{axis}"]), exponent)
            for axis, exponent in self.axis_exponents(step.shape).items()
        }
        return logged_roots(step, powers, self.eps, self.solver, self.relative_ridge)

    def direction(self, step: Step, state: Entries) -> Entries:
        """U = L's root · M · R's root."""
        direction = state["signal"]
        for axis in self.axis_exponents(step.shape):
            direction = mode_product(step.backend, direction, state[f"root{axis}"], axis)
        return {"direction": direction}

    def update(self, step: Step, state: Entries) -> Entries:
        """X ← (1−λη)X − ηU, as what is added to X."""
        eta, decay = self.lr, self.weight_decay
        return {"update": step.blend_param(-decay * eta, state["direction"], -eta)}

    # The options for real training. At the defaults, none of these changes anything.

    def signal(self, step: Step, momentum: Array) -> Array:
        """What is preconditioned: M, after any Nesterov step and bias correction."""
        theta, signal = self.betas[0], momentum
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        if self.bias_correction or self.diagonal:
            signal = step.debias(signal, theta, ahead=int(self.nesterov))
        return signal

    def estimate(self, step: Step, factor: Array) -> Array:
        """The matrix whose root is taken: the factor, after any bias correction."""
        return step.debias(factor, self.betas[1]) if self.bias_correction else factor

    def scaling(self, step: Step, state: Entries) -> Entries:
        """Between `direction` and `update`: graft, or else cap U while the roots are stale."""
        if self.graft_kind:
            return grafting.scaling(self, step, state)
        return stale_roots.cap(self, step, state) if self.caps_stale_directions else {}

    _ceiling = shampoo_ceiling

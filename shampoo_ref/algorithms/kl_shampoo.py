"""KL-Shampoo: each factor sees the gradient as the other factors have whitened it."""

import dataclasses
import math
from collections.abc import Mapping

from shampoo_ref.algorithms.declarations import (
    FLAG,
    POSITIVE,
    Entry,
    option,
    sequence_of,
)
from shampoo_ref.algorithms.method import Step, noise_floor
from shampoo_ref.algorithms.scaling import accumulate_squares
from shampoo_ref.algorithms.shampoo import AveragedShampoo
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram, block_norms, mode_product
from shampoo_ref.linalg.roots import inverse_root


@dataclasses.dataclass(frozen=True, kw_only=True)
class KLShampoo(AveragedShampoo):
    """KL-Shampoo (Lin and others, 2025). For an m×n matrix, with L and R starting at I:

    L ← βL + (1−β)·G R⁻¹ Gᵀ/n        R ← βR + (1−β)·Gᵀ L⁻¹ G/m
    M ← θM + (1−θ)G                  U = L^(−1/2) · M · R^(−1/2)
    """

    exponents: float | tuple[float, ...] | None = option(
        0.5,
        POSITIVE | sequence_of(POSITIVE),
        "Raise the factors to minus these powers: one for every axis, or one each.",
    )
    bias_correction: bool = option(
        False, FLAG, "Divide the momentum by 1−θᵏ. The factors start at I, and need no correction."
    )

    @property
    def keeps_roots(self) -> bool:
        """The next step's statistics need them."""
        return True

    def init(self, step: Step) -> Entries:
        state = super().init(step)
        for axis in self.axis_exponents(step.shape):
            for name in (f"factor{axis}", f"root{axis}"):
                state[name] = (
                    state[name] + 1 if state[name].ndim == 2 else step.eye(step.shape[axis])
                )
        return state

    def factor_entry(self, axis: int) -> Entry:
        return Entry("average", "whitened gram", self.betas[1], axis)

    def second_moments(self, step: Step, state: Entries, keep: Array, weight: Array) -> Entries:
        entries, axes = accumulate_squares(self, step, state), self.axis_exponents(step.shape)
        for axis in axes:
            whitened = step.grad
            for other in (other for other in axes if other != axis):
                whitened = mode_product(step.backend, whitened, state[f"root{other}"], other)
            fibres = math.prod(step.shape) // step.shape[axis]
            entries[f"factor{axis}"] = accumulate_gram(
                step.backend, state[f"factor{axis}"], keep, whitened, weight / fibres, axis
            )
        return entries

    def estimate(self, step: Step, factor: Array) -> Array:
        return factor

    def roots(self, step: Step, state: Entries) -> Entries:
        roots = {}
        for axis, exponent in self.axis_exponents(step.shape).items():
            factor = state[f"factor{axis}"]
            eps = self._ridge(step, factor)
            roots[f"root{axis}"] = inverse_root(
                step.backend, factor, exponent, eps, self.solver, self.relative_ridge
            )
        return roots

    def ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """Shampoo's, and the square of the whitened gradient."""
        largest, direction = super().ceiling(shape, norms)
        roots = [1 + norms[f"root{axis}"] for axis in self.axis_exponents(shape)]
        whitened = sum(norms["grad"] * math.prod(roots) / root for root in roots)
        return largest + whitened * whitened, direction

    def _ridge(self, step: Step, factor: Array) -> Array:
        """max(ε, c‖A‖). With a lower floor, two roots of −1/2 make rounding a full step."""
        if factor.ndim == 2:
            return self.eps
        floor = noise_floor(step) * block_norms(step.backend, factor)[:, None]
        return step.xp.maximum(floor, step.zeros(1) + self.eps)

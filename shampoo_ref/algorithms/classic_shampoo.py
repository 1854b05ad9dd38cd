"""Classic Shampoo, and a base for variants. Both are made of AdamW-style Shampoo's own stages.

They borrow those stages rather than inherit them, since they have fewer options.
"""

import dataclasses
from typing import Any

from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.algorithms.shampoo_options import KroneckerOptions, MomentumOptions
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries

_stages: Any = AdamWShampoo


@dataclasses.dataclass(frozen=True)
class Shampoo(KroneckerOptions):
    """Shampoo (Gupta, Koren and Singer, 2018), with one factor per axis. For a matrix:

    L ← L + GGᵀ      R ← R + GᵀG      X ← X − η (L+εI)^(−1/4) G (R+εI)^(−1/4)
    """

    def statistics(self, step: Step, state: Entries) -> Entries:
        """The factors are sums, and G itself is preconditioned."""
        factors: Entries = self.second_moments(step, state, keep=1, weight=1)
        return {"signal": step.grad} | factors

    def estimate(self, step: Step, factor: Array) -> Array:
        return factor

    second_moments = _stages.second_moments
    roots = _stages.roots
    direction = _stages.direction
    scaling = _stages.scaling
    _ceiling = _stages._ceiling

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if issubclass(cls, AdamWShampoo):
            raise TypeError(
                f"{cls.__name__} derives from both Shampoo and AdamWShampoo, whose stages would "
                "mix. Put what the variants share in a plain class with no base"
            )


@dataclasses.dataclass(frozen=True)
class AveragedShampoo(Shampoo, MomentumOptions):
    """AdamW-style Shampoo without `p` and `q`."""

    statistics = _stages.statistics
    first_moment = _stages.first_moment
    signal = _stages.signal
    estimate = _stages.estimate

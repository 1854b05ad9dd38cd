"""A stochastic Polyak step (Loizou and others, 2021), which `lr` caps.

Each step takes `loss`, and `grad_norm`: the norm of the whole model's gradient.
"""

from dataclasses import dataclass
from typing import ClassVar

from shampoo_ref import variants as v


@dataclass(frozen=True, kw_only=True)
class Polyak(v.Method):
    least_loss: float = v.option(0.0, v.NON_NEGATIVE, "The loss at the optimum.")
    extras: ClassVar = {"loss": "number", "grad_norm": "number"}

    def direction(self, step: v.Step, state: v.Entries) -> v.Entries:
        return {"direction": step.grad}

    def update(self, step: v.Step, state: v.Entries) -> v.Entries:
        xp, gap = step.xp, step.extras["loss"] - self.least_loss
        squared_norm = step.extras["grad_norm"] ** 2 + xp.finfo(step.dtype).smallest_normal
        rate = xp.clip(gap / squared_norm, 0.0, self.lr)
        return {"update": step.blend_param(-rate * self.weight_decay, state["direction"], -rate)}

"""Sophia (Liu and others, 2023). Each step takes `hessian`, an estimate of its diagonal."""

from dataclasses import dataclass
from typing import ClassVar

from shampoo_ref import variants as v


@dataclass(frozen=True, kw_only=True)
class Sophia(v.Method):
    betas: tuple[float, float] = v.option((0.96, 0.99), v.sequence_of(v.DECAY, 2), "M's and H's.")
    gamma: float = v.option(0.05, v.POSITIVE, "An entry is clipped where |M| is above γH.")
    extras: ClassVar = {"hessian": "array"}

    def init(self, step: v.Step) -> v.Entries:
        return {"momentum": step.zeros(*step.shape), "curvature": step.zeros(*step.shape)}

    def statistics(self, step: v.Step, state: v.Entries) -> v.Entries:
        theta, beta = self.betas
        momentum = theta * state["momentum"] + (1 - theta) * step.grad
        blended = beta * state["curvature"] + (1 - beta) * step.extras["hessian"]
        # The estimate is costly, so only that of every tenth step is used.
        curvature = step.select(step.k % 10 == 1, blended, state["curvature"])
        return {"momentum": momentum, "curvature": curvature}

    def direction(self, step: v.Step, state: v.Entries) -> v.Entries:
        floored = step.xp.clip(self.gamma * state["curvature"], 1e-12, None)
        return {"direction": step.xp.clip(state["momentum"] / floored, -1.0, 1.0)}

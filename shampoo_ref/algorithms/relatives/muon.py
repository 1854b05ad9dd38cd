"""Muon: the polar factor of the momentum."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

from shampoo_ref.algorithms.relatives import polar
from shampoo_ref.variants import (
    COUNT,
    FLAG,
    Array,
    Entries,
    MixedMethod,
    Shape,
    Step,
    one_of,
    option,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(MixedMethod):
    """Muon (Jordan and others, 2024). For an m×n matrix:

    M ← θM + (1−θ)G        U = √max(1, m/n) · polar(θM + (1−θ)G)

    A vector is one row. A tensor is its first axis against the rest. β and ε serve `diagonal` only.
    """

    nesterov: bool = option(True, FLAG, "Orthogonalize θM + (1−θ)G in place of M.")
    iterations: int | Literal["exact"] = option(
        5, COUNT | one_of("exact"), "The number of quintic steps towards the polar factor."
    )
    scale: Literal["rows", "columns", "adamw"] | None = option(
        "rows",
        one_of("rows", "columns", "adamw", None),
        'Multiply by √max(1, m/n) if the outputs are "rows", as in Torch; by √max(1, n/m) if they '
        'are "columns", as in Flax; or by 0.2·√max(m, n), to reuse the lr of "adamw".',
    )

    def refreshes(self, k: Array) -> Array:
        """Nothing is kept from one step to the next but M."""
        return False

    def init(self, step: Step) -> Entries:
        return {"momentum": step.zeros(*step.shape)}

    def statistics(self, step: Step, state: Entries) -> Entries:
        theta = self.betas[0]
        signal = momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        return {"momentum": momentum, "signal": signal}

    def direction(self, step: Step, state: Entries) -> Entries:
        rows = step.shape[0] if len(step.shape) > 1 else 1
        columns = math.prod(step.shape) // rows
        matrices = step.xp.reshape(state["signal"], (step.blocks, rows, columns))
        if self.iterations == "exact":
            direction = polar.exact(step, matrices, self.gain(rows, columns))
        else:
            direction = polar.quintic(step, matrices, self.gain(rows, columns), self.iterations)
        return {"direction": step.xp.reshape(direction, step.grad.shape)}

    def _ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """The quintic keeps every singular value below 2. An SVD could fail, so it has no bound."""
        direction = math.inf if self.iterations == "exact" else 2.0 * math.prod(shape)
        return norms["momentum"] + norms["grad"] + direction, direction

    def gain(self, m: int, n: int) -> float:
        """What the polar factor of an m×n matrix is multiplied by."""
        squares = {"rows": max(1, m / n), "columns": max(1, n / m), "adamw": max(m, n) / 25}
        return math.sqrt(squares[self.scale]) if self.scale else 1.0

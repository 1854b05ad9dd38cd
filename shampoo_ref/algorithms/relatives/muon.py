"""Muon: the polar factor of the momentum."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

from shampoo_ref.algorithms.relatives import polar
from shampoo_ref.variants import (
    COUNT,
    FLAG,
    Array,
    Cost,
    Entries,
    MixedMethod,
    Rule,
    Shape,
    Step,
    number,
    one_of,
    option,
    sequence_of,
)

_JORDANS = (3.4445, -4.775, 2.0315)
_QUINTIC = Rule("three finite numbers", sequence_of(number("finite", math.isfinite), 3).accepts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(MixedMethod):
    """Muon (Jordan and others, 2024). For an m×n matrix:

    M ← θM + (1−θ)G        U = √max(1, m/n) · polar(θM + (1−θ)G)

    A vector is one row. A tensor needs `merge` or `batch_axes`. β and ε serve `diagonal` only.
    """

    nesterov: bool = option(True, FLAG, "Orthogonalize θM + (1−θ)G in place of M.")
    iterations: int | Literal["exact"] = option(
        5, COUNT | one_of("exact"), "The number of quintic steps towards the polar factor."
    )
    coefficients: polar.Quintic | tuple[polar.Quintic, ...] = option(
        _JORDANS,
        _QUINTIC | sequence_of(_QUINTIC),
        "(a₁, a₃, a₅) in X ← a₁X + a₃(XXᵀ)X + a₅(XXᵀ)²X: one set, or one for each iteration.",
    )
    scale: Literal["rows", "columns", "adamw"] | None = option(
        "rows",
        one_of("rows", "columns", "adamw", None),
        'Multiply by √max(1, m/n) if the outputs are "rows", as in Torch; by √max(1, n/m) if they '
        'are "columns", as in Flax; or by 0.2·√max(m, n), to reuse the lr of "adamw".',
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.coefficients[0], tuple) and len(self.coefficients) != self.iterations:
            raise ValueError(
                f"coefficients has {len(self.coefficients)} sets, but iterations is "
                f"{self.iterations!r}. Give a set for each iteration, or a bare (a₁, a₃, a₅)"
            )

    @property
    def quintics(self) -> Any:
        """Each iteration's coefficients."""
        given = self.coefficients
        return given if isinstance(given[0], tuple) else (given,) * int(self.iterations)

    def refreshes(self, k: Array) -> Array:
        """Nothing is kept from one step to the next but M."""
        return False

    def cost(self, shape: Shape) -> Cost:
        if self.diagonal or self.iterations == "exact":
            return super().cost(shape)
        short = min(shape) if len(shape) > 1 else 1
        return Cost(self.iterations * (4 * short * math.prod(shape) + 2 * short**3))

    def init(self, step: Step) -> Entries:
        if len(step.shape) > 2:
            raise ValueError(
                f"Muon takes matrices, but its blocks are shaped {step.shape}. For a convolution, "
                'pass merge="first" in Torch or merge="last" in Flax. For a stack of matrices, '
                'pass batch_axes=(0,). A run saved with neither resumes with merge="first"'
            )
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
            direction = polar.quintic(step, matrices, self.gain(rows, columns), self.quintics)
        return {"direction": step.xp.reshape(direction, step.grad.shape)}

    def _ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """The usual quintic keeps every singular value below 2. Another, or an SVD, could fail."""
        is_usual = self.iterations != "exact" and self.coefficients == _JORDANS
        direction = 2.0 * math.prod(shape) if is_usual else math.inf
        return norms["momentum"] + norms["grad"] + direction, direction

    def gain(self, m: int, n: int) -> float:
        """What the polar factor of an m×n matrix is multiplied by."""
        squares = {"rows": max(1, m / n), "columns": max(1, n / m), "adamw": max(m, n) / 25}
        return math.sqrt(squares[self.scale]) if self.scale else 1.0

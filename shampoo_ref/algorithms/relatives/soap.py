"""SOAP: Adam in the eigenbases of Shampoo's factors."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

from shampoo_ref.algorithms.relatives.bases import eigenbasis, improve_basis, permute
from shampoo_ref.algorithms.relatives.floor import noise_floor
from shampoo_ref.variants import (
    COUNT,
    DECAY,
    DEFAULT_MAX_DIM,
    INTERVAL,
    NONE,
    Array,
    Entries,
    Interval,
    MixedMethod,
    Shape,
    Step,
    accumulate_gram,
    has_full_factor,
    interval_at,
    mode_product,
    option,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SOAP(MixedMethod):
    """SOAP (Vyas and others, 2024). With Q_L and Q_R the eigenbases of Shampoo's factors:

    G̃ = Q_Lᵀ G Q_R        M ← θM + (1−θ)G̃        V ← βV + (1−β)G̃²
    U = Q_L · M/(√V+ε) · Q_Rᵀ, with Adam's bias correction

    The first step only builds the bases. Vectors are not rotated.
    """

    refresh_every: Interval = option(
        10, INTERVAL, "F: improve the bases by one QR iteration after every F steps."
    )
    factor_beta: float | None = option(
        None, DECAY | NONE, "The decay of the factors. By default β.", traceable=True
    )
    max_dim: int | None = option(
        None,
        COUNT | NONE,
        "An axis longer than this after blocking is not rotated. By default, one longer than "
        f"{DEFAULT_MAX_DIM} is refused.",
        unset=DEFAULT_MAX_DIM,
    )

    # The direction uses the bases from before this gradient.
    order: ClassVar[tuple[str, ...]] = ("statistics", "direction", "roots", "scaling", "update")

    def rotated_axes(self, shape: Shape) -> list[int]:
        return [
            axis
            for axis, size in enumerate(shape)
            if len(shape) > 1 and has_full_factor(size, self.max_dim)
        ]

    def refreshes(self, k: Array) -> Array:
        return (k - 1) % interval_at(self.refresh_every, k) == 0

    def init(self, step: Step) -> Entries:
        state = {"momentum": step.zeros(*step.shape), "squares": step.zeros(*step.shape)}
        for axis in self.rotated_axes(step.shape):
            state[f"factor{axis}"] = step.zeros(step.shape[axis], step.shape[axis])
            state[f"basis{axis}"] = step.eye(step.shape[axis])
        return state

    def statistics(self, step: Step, state: Entries) -> Entries:
        """The momentum is kept in the bases, which saves rotating it on every step."""
        backend, (theta, beta), started = step.backend, self.betas, step.k > 1
        rotated = self.into_bases(step, state, step.grad)
        entries = {
            "momentum": backend.blend(state["momentum"], theta, rotated, started * (1 - theta)),
            "squares": backend.blend_squares(state["squares"], beta, rotated, started * (1 - beta)),
        }
        keep = beta if self.factor_beta is None else self.factor_beta
        for axis in self.rotated_axes(step.shape):
            name = f"factor{axis}"
            entries[name] = accumulate_gram(backend, state[name], keep, step.grad, 1 - keep, axis)
        return entries

    def direction(self, step: Step, state: Entries) -> Entries:
        xp, (theta, beta) = step.xp, self.betas
        spread = xp.sqrt(state["squares"])
        # Rotating a low-rank gradient leaves rounding noise, which Adam would make a full step.
        peak = xp.max(spread, axis=tuple(range(1, spread.ndim)), keepdims=True)
        eps = xp.maximum(noise_floor(step) * peak, xp.zeros_like(peak) + self.eps)
        lag = (step.k > 1) * -1  # Adam starts one step late. Until then M is zero.
        correction = step.debias(1.0, theta, lag) / step.debias(1.0, beta, lag) ** 0.5
        adam = state["momentum"] / step.backend.blend(spread, 1 / correction, eps, 1 / correction)
        return {"direction": self.out_of_bases(step, state, adam)}

    def roots(self, step: Step, state: Entries) -> Entries:
        return step.cond(
            step.k == 1,
            lambda: self._first_bases(step, state),
            lambda: self._next_bases(step, state),
        )

    def _ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        axes, (theta, beta) = self.rotated_axes(shape), self.betas
        rotation = math.prod(1 + norms[f"basis{axis}"] for axis in axes)
        moment = rotation * (norms["momentum"] + norms["grad"]) + 1
        direction = rotation * moment / (1 - theta) / self.eps
        seconds = norms["squares"] + sum(norms[f"factor{axis}"] for axis in axes)
        return (seconds + moment * moment + self.eps) / (1 - beta) + direction, direction

    def into_bases(self, step: Step, state: Entries, stack: Array) -> Array:
        for axis in self.rotated_axes(step.shape):
            stack = mode_product(step.backend, stack, state[f"basis{axis}"].mT, axis)
        return stack

    def out_of_bases(self, step: Step, state: Entries, stack: Array) -> Array:
        for axis in self.rotated_axes(step.shape):
            stack = mode_product(step.backend, stack, state[f"basis{axis}"], axis)
        return stack

    def _first_bases(self, step: Step, state: Entries) -> Entries:
        return {"momentum": state["momentum"], "squares": state["squares"]} | {
            f"basis{axis}": eigenbasis(step, state[f"factor{axis}"])
            for axis in self.rotated_axes(step.shape)
        }

    def _next_bases(self, step: Step, state: Entries) -> Entries:
        """M moves into the new bases. V cannot, and only follows the sorting."""
        entries, squares = {}, state["squares"]
        for axis in self.rotated_axes(step.shape):
            name = f"basis{axis}"
            entries[name], ranking = improve_basis(step, state[f"factor{axis}"], state[name])
            squares = permute(step, squares, ranking, axis)
        momentum = self.into_bases(step, entries, self.out_of_bases(step, state, state["momentum"]))
        return entries | {"momentum": momentum, "squares": squares}

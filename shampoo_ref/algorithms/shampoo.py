"""Shampoo on a stack of blocks: the lines of the papers, and then what the options add."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import GRADIENT, GRAM, NONE, SQUARES, Entry, number, option
from shampoo_ref.algorithms.method import Step
from shampoo_ref.algorithms.scaling import accumulate_squares, cap, graft, squares_decay
from shampoo_ref.algorithms.shampoo_options import (
    KroneckerOptions,
    MomentumOptions,
    has_full_factor,
)
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram, block_norms, mode_product
from shampoo_ref.linalg.roots import inverse_roots

_CONJUGATE_INDEX = number("a number in [1, inf]", lambda value: value >= 1)
_CONJUGACY_TOLERANCE = 1e-12


@dataclasses.dataclass(frozen=True)
class Shampoo(KroneckerOptions):
    """Shampoo (Gupta, Koren and Singer, 2018), with one factor per axis. For a matrix:

    L ← L + GGᵀ      R ← R + GᵀG      X ← X − η (L+εI)^(−1/4) G (R+εI)^(−1/4)
    """

    def statistics(self, step: Step, state: Entries) -> Entries:
        """The factors are sums, and G itself is the signal that is preconditioned."""
        return {"signal": step.grad} | self.second_moments(step, state, keep=1, weight=1)

    def second_moments(self, step: Step, state: Entries, keep: Array, weight: Array) -> Entries:
        """L ← keep·L + weight·GGᵀ and R ← keep·R + weight·GᵀG: one factor for each axis."""
        new = accumulate_squares(self, step, state)
        for axis in self.axis_exponents(step.shape):
            old = state[f"factor{axis}"]
            new[f"factor{axis}"] = accumulate_gram(step.backend, old, keep, step.grad, weight, axis)
        return new

    def roots(self, step: Step, state: Entries) -> Entries:
        """(L+εI)^(−e) and (R+εI)^(−e), each with its axis's exponent e."""
        powers = {
            axis: (self.estimate(step, state[f"factor{axis}"]), exponent)
            for axis, exponent in self.axis_exponents(step.shape).items()
        }
        roots = inverse_roots(
            step.backend, powers, self.eps, self.solver, self.relative_ridge, step.logs
        )
        new = {}
        for axis, (root, condition) in roots.items():
            new[f"root{axis}"] = root
            new |= step.log(f"condition{axis}", condition)
        return new

    def direction(self, step: Step, state: Entries) -> Entries:
        """U = L's root · signal · R's root. `Method.update` then takes X ← (1−λη)X − ηU."""
        direction = state["signal"]
        for axis in self.axis_exponents(step.shape):
            direction = mode_product(step.backend, direction, state[f"root{axis}"], axis)
        return {"direction": direction}

    def scaling(self, step: Step, state: Entries) -> Entries:
        """Graft, or else cap U while the roots are stale. At the defaults, it does neither."""
        if self.graft_kind:
            return graft(self, step, state)
        if self.caps_stale_directions:
            return cap(self, step, state, self.estimate)
        return {}

    def estimate(self, step: Step, factor: Array) -> Array:
        """The matrix whose root is taken."""
        return factor

    def init(self, step: Step) -> Entries:
        """The specification's state, all zero."""
        state = super().init(step)
        if self.graft_kind not in (None, "sgd"):
            state["squares"] = step.zeros(*step.shape)
        for axis in self.axis_exponents(step.shape):
            size = step.shape[axis]
            shape = (size, size) if has_full_factor(size, self.max_dim) else (size,)
            state[f"factor{axis}"] = step.zeros(*shape)
            if self.keeps_roots:
                state[f"root{axis}"] = step.zeros(*shape)
        if self.caps_stale_directions:
            state["refresh_norm"] = step.zeros()
        return state

    def entries(self, shape: Shape) -> dict[str, Entry]:
        declared = {"refresh_norm": Entry("derived", "the cap")}
        if self.graft_kind == "adagrad":
            declared["squares"] = Entry("sum", SQUARES)
        else:
            declared["squares"] = Entry("average", SQUARES, squares_decay(self))
        for axis in range(len(shape)):
            declared[f"factor{axis}"] = self.factor_entry(axis)
            declared[f"root{axis}"] = Entry("derived", "root", axis=axis)
        return declared

    def factor_entry(self, axis: int) -> Entry:
        return Entry("sum", GRAM, axis=axis)

    def derive(self, step: Step, state: Entries) -> Entries:
        derived = self.roots(step, state)
        if self.caps_stale_directions:
            signal = state.get("momentum", state["signal"])
            direction = self.direction(step, state | derived | {"signal": signal})["direction"]
            derived["refresh_norm"] = block_norms(step.backend, direction)
        return derived

    def ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        grad = norms["grad"]
        zero = 0 * grad  # Adding it makes a number that overflows to inf, and does not raise.
        betas = self.betas if isinstance(self, MomentumOptions) else ()
        debias = sum(1 / (zero + 1 - decay) for decay in (*betas, squares_decay(self)))
        signal = debias * (norms.get("momentum", 0) + grad)
        moments = debias * (norms.get("squares", 0) + grad * grad)

        # A stale root is in the state. A fresh one is below ε^(−e), and u^(−e) on the way there.
        preconditioned, ulp = signal + 1, float(np.finfo(self.state_dtype).eps)
        for axis, exponent in self.axis_exponents(shape).items():
            moments = moments + debias * norms[f"factor{axis}"]
            fresh = (zero + self.eps) ** -exponent + (zero + ulp) ** -exponent
            preconditioned = preconditioned * (norms.get(f"root{axis}", 0) + fresh)

        grafted = (signal + 1) * (1 + debias / self.graft_eps) * (1 + self.graft_gain)
        direction = grafted if self.graft_kind else preconditioned
        largest = moments + self.eps + preconditioned + direction
        return largest, direction


@dataclasses.dataclass(frozen=True)
class AveragedShampoo(Shampoo, MomentumOptions):
    """Shampoo with averages in place of sums, and with the momentum as its signal."""

    def statistics(self, step: Step, state: Entries) -> Entries:
        """M, and then L ← βL + (1−β)GGᵀ and R ← βR + (1−β)GᵀG."""
        beta = self.betas[1]
        return self.first_moment(step, state) | self.second_moments(step, state, beta, 1 - beta)

    def first_moment(self, step: Step, state: Entries) -> Entries:
        """M ← θM + (1−θ)G."""
        theta = self.betas[0]
        momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        return {"momentum": momentum, "signal": self.signal(step, momentum)}

    def signal(self, step: Step, momentum: Array) -> Array:
        """What is preconditioned: M, after any Nesterov step and bias correction."""
        theta, signal = self.betas[0], momentum
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        if self.bias_correction or self.diagonal:
            signal = step.debias(signal, theta, ahead=int(self.nesterov))
        return signal

    def estimate(self, step: Step, factor: Array) -> Array:
        """The factor, after any bias correction."""
        return step.debias(factor, self.betas[1]) if self.bias_correction else factor

    def init(self, step: Step) -> Entries:
        return {"momentum": step.zeros(*step.shape)} | super().init(step)

    def entries(self, shape: Shape) -> dict[str, Entry]:
        return {"momentum": Entry("average", GRADIENT, self.betas[0])} | super().entries(shape)

    def factor_entry(self, axis: int) -> Entry:
        return Entry("average", GRAM, self.betas[1], axis)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdamWShampoo(AveragedShampoo):
    """AdamW-style Shampoo (Li, Dong and Lin, arXiv 2601.07326), one- or two-sided. For a matrix:

    M ← θM + (1−θ)G        L ← βL + (1−β)GGᵀ        R ← βR + (1−β)GᵀG
    U = (L+εI)^(−1/2p) · M · (R+εI)^(−1/2q)         X ← (1−λη)X − ηU
    """

    p: float | None = option(
        None,
        _CONJUGATE_INDEX | NONE,
        "A matrix's left factor has exponent −1/2p, where 1/p + 1/q = 1. p is 2 unless q is "
        "given. p=1 is left-sided, and p=inf is right-sided.",
    )
    q: float | None = option(
        None, _CONJUGATE_INDEX | NONE, "A matrix's right factor has exponent −1/2q."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p and self.q and abs(1 / self.p + 1 / self.q - 1) > _CONJUGACY_TOLERANCE:
            raise ValueError(
                f"p and q must be conjugate, with 1/p + 1/q = 1; got p={self.p!r} and "
                f"q={self.q!r}. Give only one of them, or use exponents for free powers"
            )
        if self.exponents is not None and (self.p or self.q):
            raise ValueError("give either exponents or p and q, not both")

    @property
    def left_share(self) -> float:
        """1/p."""
        return 1 / self.p if self.p else 1 - 1 / (self.q or 2)

    def default_exponents(self, order: int) -> tuple[float, ...]:
        if order != 2:
            return super().default_exponents(order)
        return self.left_share / 2, (1 - self.left_share) / 2

    def settings(self) -> dict[str, Any]:
        # p=3 and q=1.5 are one setting, as are p=2 and the default.
        settings = super().settings()
        del settings["q"]
        return settings | {"p": round(1 / self.left_share, 9) if self.left_share else math.inf}

    @classmethod
    def transposed(cls, settings: dict[str, Any], order: Shape) -> dict[str, Any]:
        """Where the sides change places, p becomes q."""
        settings = super().transposed(settings, order)
        if order != (1, 0) or "p" not in settings:
            return settings
        right_share = 1 - 1 / float(settings["p"])
        return settings | {"p": round(1 / right_share, 9) if right_share else "inf"}

"""What a convention is, and those that several algorithms can have.

Each docstring completes "It matches …".
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import PlainPort, Run, Shape

SHAMPOOS = ("adamw_shampoo", "shampoo")
WITH_ROOTS = (*SHAMPOOS, "kl_shampoo")
ALGORITHMS = (*WITH_ROOTS, "soap", "muon", "full_matrix_adagrad")


class Values(NamedTuple):
    """The values that a convention takes. False always turns it off."""

    words: str
    accepts: Callable[[Any], bool]
    is_on: Callable[[Any], bool] = bool


def words(*choices: str) -> Values:
    return Values(" or ".join(map(repr, choices)), lambda value: value in choices)


FLAG = Values("true or false", lambda value: value in (0, 1))
NUMBER = Values(
    "a number that is at least 0",
    lambda value: type(value) in (int, float) and 0 <= value < math.inf,
)


class Convention(PlainPort):
    """It concerns the algorithms `of`, where each option in `needs` is given.

    `usual` has the values that a search tries.
    """

    name: ClassVar[str]
    of: ClassVar[tuple[str, ...]] = ALGORITHMS
    needs: ClassVar[tuple[str, ...]] = ()
    takes: ClassVar[Values] = FLAG
    usual: ClassVar[tuple[Any, ...]] = (True,)

    @classmethod
    def concerns(cls, algorithm: str, options: dict[str, Any]) -> bool:
        return algorithm in cls.of and all(options.get(name) for name in cls.needs)


class Fixed(Convention):
    """options that keep their own values, whatever they are given"""

    name = "fixed"
    takes = Values("an object of options and their values", lambda value: isinstance(value, dict))
    usual = ()

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        return super().read(options | self.conventions[Fixed.name])


class Maximize(Convention):
    """steps that follow the negated gradients"""

    name = "maximize"
    usual = ()  # Far more often, a reversed sign is a mistake.

    def step(self, param: Floats, grad: Floats) -> Floats:
        return super().step(param, -grad)


# Weight decay


class NoDecayOnFirstStep(Convention):
    """SOAP's first step without weight decay"""

    name = "no_decay_on_first_step"
    of = ("soap",)
    needs = ("weight_decay",)

    @property
    def weight_decay(self) -> float:
        return 0 if self.k == 1 and not self.options.get("diagonal") else super().weight_decay


class CoupledDecay(Convention):
    """weight decay that adds λX to the gradient, and not to the direction"""

    name = "coupled_decay"
    needs = ("weight_decay",)

    def step(self, param: Floats, grad: Floats) -> Floats:
        return super().step(param, grad + self.weight_decay * param)

    def update(self, param: Floats, direction: Floats) -> Floats:
        return super().update(0 * param, direction)


class DecayAfterStep(Convention):
    """weight decay of the new parameter, (1−λη)(X − ηU)"""

    name = "decay_after_step"
    needs = ("weight_decay",)

    def update(self, param: Floats, direction: Floats) -> Floats:
        return super().update(param, (1 - self.lr * self.weight_decay) * direction)


# Layout


class MergeFromFront(Convention):
    """axes merged from the first to the last"""

    name = "merge_from_front"
    needs = ("merge",)

    def merged_shape(self, shape: Shape) -> Shape:
        if not isinstance(self.options.get("merge"), int):
            return super().merged_shape(shape)
        return super().merged_shape(shape[::-1])[::-1]


class GraftByTensor(Convention):
    """grafting by the whole parameter's norms, and not each block's"""

    name = "graft_by_tensor"
    of = WITH_ROOTS
    needs = ("graft", "block_size")

    def advance(self, run: Run, param: Floats, grad: Floats) -> Floats:
        """A rehearsal on a copy of the state finds the norms."""
        self.norms: list[tuple[float, float]] = []
        self.ratio = 0.0
        copies = [block._replace(state=dict(block.state)) for block in run.blocks]
        super().advance(Run(copies, run.steps), param, grad)
        if self.norms:
            ours, theirs = (math.hypot(*column) for column in zip(*self.norms, strict=True))
            self.ratio = theirs / (ours or 1)
        return super().advance(run, param, grad)

    def graft(self, direction: Floats, grafted: Floats) -> Floats:
        self.norms.append((self.norm(direction), self.norm(grafted)))
        return self.ratio * direction


# Momentum, and Adam's ε


class SplitBiasCorrection(Convention):
    """optax's bias correction, N = θM/(1−θᵏ⁺¹) + (1−θ)G/(1−θᵏ), or M/(1−θᵏ) without Nesterov"""

    name = "split_bias_correction"

    @classmethod
    def concerns(cls, algorithm: str, options: dict[str, Any]) -> bool:
        return algorithm == "muon" or bool(options.get("nesterov"))

    def corrects_signal(self) -> bool:
        return self.algorithm == "muon" or super().corrects_signal()

    def look_ahead(self, momentum: Floats, grad: Floats) -> Floats:
        if not self.corrects_signal():
            return super().look_ahead(momentum, grad)
        ratio = self.signal_correction() / self.correction(self.betas()[0], self.k)
        return super().look_ahead(momentum, ratio * grad)


class _OfAdamsEps(Convention):
    @classmethod
    def concerns(cls, algorithm: str, options: dict[str, Any]) -> bool:
        has_squares = options.get("graft") in ("adam", "rmsprop", "adagrad")
        return algorithm == "soap" or has_squares or bool(options.get("diagonal"))


class EpsClamped(_OfAdamsEps):
    """Adam's ε as a clamp, max(√V, ε)"""

    name = "eps_clamped"

    def denominator(self, squares: Floats, eps: float) -> Floats:
        return np.asarray(np.maximum(np.sqrt(squares), eps))


class EpsInsideRoot(_OfAdamsEps):
    """Adam's ε inside the root, √(V + ε)"""

    name = "eps_inside_root"

    def denominator(self, squares: Floats, eps: float) -> Floats:
        return np.asarray(np.sqrt(squares + eps))


# Factors and roots


class SummedFactors(Convention):
    """factors that are sums, L ← L + GGᵀ, as with β = 1"""

    name = "summed_factors"
    of = ("adamw_shampoo", "soap")

    def factor_weights(self) -> tuple[float, float]:
        return 1, 1

    def factor_correction(self) -> float:
        return 1


class RefreshPhase(Convention):
    """refreshes only on the steps k that leave this remainder when divided by F"""

    name = "refresh_phase"
    of = (*WITH_ROOTS, "soap")
    takes = Values(
        "an integer that is at least 0",
        lambda value: NUMBER.accepts(value) and value % 1 == 0,
        lambda value: value is not False,
    )
    usual = (0, 1)

    def refreshes(self) -> bool:
        return self.refresh_is_due(self.interval(self.k))

    def refresh_is_due(self, every: int) -> bool:
        return bool((self.k - self.conventions[RefreshPhase.name]) % every == 0)

    def first_root(self, factor: Floats) -> Floats:
        ones = np.ones(len(factor), self.dtype)
        return ones if factor.ndim == 1 else np.diag(ones)


class NoCap(Convention):
    """stale roots without the cap on ‖U‖"""

    name = "no_cap"
    of = WITH_ROOTS
    needs = ("refresh_every",)

    def capped(self, direction: Floats, refreshes: bool, shortest: float) -> Floats:
        super().capped(direction, refreshes, shortest)  # It keeps the state's entry.
        return direction


class RelativeEps(Convention):
    """ε multiplied by the factor's largest eigenvalue"""

    name = "relative_eps"
    of = (*WITH_ROOTS, "inverse_root")

    def raised_eps(self, factor: Floats, eps: float) -> float:
        values = factor if factor.ndim == 1 else self.eigh(factor)[0]
        return super().raised_eps(factor, eps * (float(values.max()) or 1))

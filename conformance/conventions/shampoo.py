"""The conventions of the two Shampoos. Each docstring completes "It matches …"."""

from typing import ClassVar

import numpy as np

from shampoo_ref.conformance.conventions import shared
from shampoo_ref.conformance.conventions.shared import NUMBER, SHAMPOOS, words
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.model import Floats


class _OfShampoo(shared.Convention, PlainShampoo):
    of: ClassVar[tuple[str, ...]] = SHAMPOOS


class _OfLateMomentum(_OfShampoo):
    of = ("adamw_shampoo",)

    def has_late_momentum(self) -> bool:
        return MomentumAfter.name in self.conventions and not self.options.get("diagonal")


class SeparateGraftMomentum(_OfLateMomentum):
    """a late momentum that is kept apart for the grafted method, so that Shampoo's own, with its
    roots, is built up from step 1"""

    name = "separate_graft_momentum"
    needs = ("start_step",)

    def direction(self, grad: Floats) -> Floats:
        if not self.has_late_momentum():
            return super().direction(grad)
        if self.has_started():
            return self.without_start(grad)
        state, before = self.state, dict(self.state)
        self.without_start(grad)
        # The grafted method's step, from the same V and its own momentum.
        self.state = before | {"momentum": state.get("graft_momentum", 0 * grad)}
        direction = super().direction(grad)
        state["graft_momentum"], self.state = self.state["momentum"], state
        return direction

    def without_start(self, grad: Floats) -> Floats:
        options = self.options
        self.options = {name: value for name, value in options.items() if name != "start_step"}
        direction = super().direction(grad)
        self.options = options
        return direction


class DecayInMomentum(_OfLateMomentum):
    """weight decay that adds λX to the direction before a late momentum takes it in"""

    name = "decay_in_momentum"
    needs = ("weight_decay",)

    def step(self, param: Floats, grad: Floats) -> Floats:
        self.decay = self.weight_decay * param * self.has_late_momentum()
        return super().step(0 * param if self.has_late_momentum() else param, grad)

    def shampoo(self, grad: Floats, signal: Floats) -> Floats:
        return np.asarray(super().shampoo(grad, signal) + self.decay)


class MomentumAfter(_OfLateMomentum):
    """a late momentum, of the preconditioned and grafted gradient, as an average or a sum"""

    name = "momentum_after"
    takes = words("average", "sum")
    usual = ("average", "sum")

    def direction(self, grad: Floats) -> Floats:
        if not self.has_late_momentum():
            return super().direction(grad)
        direction = self.signal(self.shampoo(grad, grad))
        is_sum = self.conventions[MomentumAfter.name] == "sum"
        return direction / (1 - self.betas()[0]) if is_sum else direction


class InitialFactor(_OfShampoo):
    """factors that start at this multiple of I"""

    name = "initial_factor"
    takes = NUMBER
    usual = ()

    def first_factor(self, identity: Floats) -> Floats:
        return float(self.conventions[InitialFactor.name]) * identity


class PseudoInverse(_OfShampoo):
    """roots without ε, which drop each eigenvalue up to this share of the largest"""

    name = "pseudo_inverse"
    takes = NUMBER
    usual = (1e-6,)

    def power(self, values: Floats, exponent: float, ridge: float) -> Floats:
        is_kept = values > self.conventions[PseudoInverse.name] * values.max()
        return np.where(is_kept, np.where(is_kept, values, 1) ** -exponent, 0)


class PlainVectors(_OfShampoo):
    """no preconditioner for an array that has one axis after merging"""

    name = "plain_vectors"

    def shampoo(self, grad: Floats, signal: Floats) -> Floats:
        if grad.ndim > 1:
            return super().shampoo(grad, signal)
        method = self.options.get("graft")
        return self.grafted(method, grad, signal) if method else signal

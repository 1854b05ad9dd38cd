"""A right port in plain NumPy, cut into steps small enough to get wrong one at a time."""

from typing import Any, ClassVar

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.port import PER_AXIS
from shampoo_ref.conformance.ports.plain import PlainPort


class PlainShampoo(PlainPort):
    algorithms: ClassVar[dict[str, list[str] | None]] = {
        **dict.fromkeys(["gram_update", "inverse_root", "mode_product"]),
        **dict.fromkeys(["adamw_shampoo", "shampoo"]),
        "full_matrix_adagrad": [
            "lr",
            "delta",
            "weight_decay",
            "batch_axes",
            "merge",
            "block_size",
            PER_AXIS,
        ],
    }

    def step(self, param: Floats, grad: Floats) -> Floats:
        if self.algorithm == "full_matrix_adagrad":
            return self.update(param, self.adagrad(grad.ravel()).reshape(grad.shape))
        return self.update(param, self.direction(grad))

    def update(self, param: Floats, direction: Floats) -> Floats:
        return -self.lr * (direction + self.weight_decay * param)

    # Options

    @property
    def lr(self) -> float:
        return float(self.options["lr"])

    @property
    def weight_decay(self) -> float:
        return float(self.options.get("weight_decay", 0))

    @property
    def eps(self) -> float:
        return float(self.options["eps"])

    @property
    def averages(self) -> bool:
        return "betas" in self.options

    def betas(self) -> tuple[float, float]:
        theta, beta = self.options.get("betas", (0.0, 1.0))
        return theta, beta

    def exponents(self, order: int) -> list[float]:
        if given := self.options.get("exponents"):
            return given if isinstance(given, list) else [given] * order
        return self.sides() if order == 2 else [1 / (2 * order)] * order

    def sides(self) -> list[float]:
        left = 1 - 1 / self.options["q"] if "q" in self.options else 1 / self.options.get("p", 2)
        return [left / 2, (1 - left) / 2]

    # Shampoo

    def direction(self, grad: Floats) -> Floats:
        signal = self.signal(grad)
        if self.options.get("diagonal"):
            return self.diagonal(grad, signal)
        direction = self.precondition(grad, signal)
        if method := self.options.get("graft"):
            grafted = self.grafted(method, grad, signal)
            return self.graft(direction, grafted) if self.has_started() else grafted
        return (
            self.cap(direction, signal) if self.options.get("refresh_every", 1) > 1 else direction
        )

    def signal(self, grad: Floats) -> Floats:
        if not self.averages:
            return grad
        signal = self.state["momentum"] = self.blend(self.state.get("momentum", 0), grad)
        if self.options.get("nesterov"):
            signal = self.blend(signal, grad)
        return signal / self.signal_correction()

    def blend(self, momentum: Any, grad: Floats) -> Floats:
        theta = self.betas()[0]
        blended: Floats = theta * momentum + (1 - theta) * grad
        return blended

    def signal_correction(self) -> float:
        if not (self.options.get("bias_correction") or self.options.get("diagonal")):
            return 1
        return 1 - self.betas()[0] ** (self.k + int(self.options.get("nesterov", False)))

    def factor_correction(self) -> float:
        return 1 - self.betas()[1] ** self.k if self.options.get("bias_correction") else 1

    def factor_weights(self) -> tuple[float, float]:
        return (self.betas()[1], 1 - self.betas()[1]) if self.averages else (1, 1)

    def precondition(self, grad: Floats, signal: Floats) -> Floats:
        for axis, exponent in enumerate(self.exponents(grad.ndim)):
            if exponent:
                root = self.current_root(self.accumulate(grad, axis), axis, exponent)
                signal = self.mode_product(signal, root, axis)
        return signal

    def is_diagonal(self, length: int) -> bool:
        return bool(length > self.options.get("max_dim", 4096))

    def factor(self, grad: Floats, axis: int) -> Floats:
        length = grad.shape[axis]
        shape = (length,) if self.is_diagonal(length) else (length, length)
        return self.state.get(f"factor{axis}", np.zeros(shape, self.dtype))

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        factor = self.gram_update(self.factor(grad, axis), grad, axis, *self.factor_weights())
        self.state[f"factor{axis}"] = factor
        return factor

    def root(self, factor: Floats, exponent: float) -> Floats:
        factor = factor / self.factor_correction()
        return self.inverse_root(factor, exponent, self.raised_eps(factor, self.eps))

    # Stale roots

    def current_root(self, factor: Floats, axis: int, exponent: float) -> Floats:
        if self.options.get("refresh_every", 1) == 1 and "start_step" not in self.options:
            return self.root(factor, exponent)
        if self.refreshes():
            self.state[f"root{axis}"] = self.root(factor, exponent)
        return self.state.setdefault(f"root{axis}", np.zeros_like(factor))

    def cap(self, direction: Floats, signal: Floats) -> Floats:
        shortest = self.norm(signal)
        for axis, exponent in enumerate(self.exponents(signal.ndim)):
            factor = self.factor(signal, axis) / self.factor_correction()
            shortest *= self.least_gain(factor, exponent, self.eps)
        return self.capped(direction, self.refreshes(), shortest)

    # Grafting

    def diagonal(self, grad: Floats, signal: Floats) -> Floats:
        return self.grafted("adam", grad, signal)

    # Full-matrix AdaGrad

    def adagrad(self, g: Floats) -> Floats:
        zeros = np.zeros((g.size, g.size), self.dtype)
        factor = self.state["factor"] = self.gram_update(
            self.state.get("factor", zeros), g, 0, 1, 1
        )
        values, vectors = self.eigh(factor)
        cutoff = self.cutoff(factor)
        h = self.metric(np.where(values > cutoff, values, 0), self.options["delta"])
        inverse = np.where(h > cutoff**0.5, 1 / h, 0)
        return self.matmul(vectors, inverse * self.matmul(vectors.T, g))

    def cutoff(self, factor: Floats) -> float:
        return float(self.u**0.75 * self.norm(factor))

    def metric(self, values: Floats, delta: float) -> Floats:
        """H's eigenvalues, from S's."""
        return np.asarray(delta + np.sqrt(values))

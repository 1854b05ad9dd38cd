"""A right port in plain NumPy, cut into steps small enough to get wrong one at a time."""

from typing import ClassVar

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

    # Options

    @property
    def averages(self) -> bool:
        return self.algorithm == "adamw_shampoo"

    def betas(self) -> tuple[float, float]:
        return super().betas() if self.averages else (0.0, 1.0)

    def exponents(self, order: int) -> list[float]:
        if given := self.options.get("exponents"):
            return given if isinstance(given, list) else [given] * order
        return self.sides() if order == 2 else [1 / (2 * order)] * order

    def sides(self) -> list[float]:
        left = 1 - 1 / self.options["q"] if "q" in self.options else 1 / self.options.get("p", 2)
        return [left / 2, (1 - left) / 2]

    # Shampoo

    def direction(self, grad: Floats) -> Floats:
        if self.algorithm == "full_matrix_adagrad":
            return self.adagrad(grad.ravel()).reshape(grad.shape)
        signal = self.signal(grad) if self.averages else grad
        if self.options.get("diagonal"):
            return self.diagonal(grad, signal)
        return self.shampoo(grad, signal)

    def shampoo(self, grad: Floats, signal: Floats) -> Floats:
        direction = self.precondition(grad, signal)
        if method := self.options.get("graft"):
            grafted = self.grafted(method, grad, signal)
            return self.graft(direction, grafted) if self.has_started() else grafted
        return self.cap(direction, signal) if self.has_stale_roots() else direction

    def factor_correction(self) -> float:
        if not self.options.get("bias_correction"):
            return 1
        return self.correction(self.betas()[1], self.k)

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
        if f"factor{axis}" in self.state:
            return self.state[f"factor{axis}"]
        if self.is_diagonal(self.length(grad, axis)):
            return self.first_factor(np.ones(grad.shape[axis], self.dtype))
        return self.first_factor(np.eye(grad.shape[axis], dtype=self.dtype))

    def first_factor(self, identity: Floats) -> Floats:
        return 0 * identity

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        factor = self.gram_update(self.factor(grad, axis), grad, axis, *self.factor_weights())
        self.state[f"factor{axis}"] = factor
        return factor

    def root(self, factor: Floats, exponent: float) -> Floats:
        factor = factor / self.factor_correction()
        return self.inverse_root(factor, exponent, self.raised_eps(factor, self.eps))

    # Stale roots

    def current_root(self, factor: Floats, axis: int, exponent: float) -> Floats:
        if not self.has_stale_roots() and "start_step" not in self.options:
            return self.root(factor, exponent)
        if self.refreshes():
            self.state[f"root{axis}"] = self.root(factor, exponent)
        if f"root{axis}" not in self.state:
            self.state[f"root{axis}"] = self.first_root(factor)
        return self.state[f"root{axis}"]

    def first_root(self, factor: Floats) -> Floats:
        return np.zeros(factor.shape, self.dtype)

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
        inverse = self.inverse_metric(values, self.cutoff(factor))
        return self.matmul(vectors, inverse * self.matmul(vectors.T, g))

    def inverse_metric(self, values: Floats, cutoff: float) -> Floats:
        """The eigenvalues of H⁺, from S's."""
        h = self.metric(np.where(values > cutoff, values, 0), self.options.get("delta", 0))
        return np.where(h > cutoff**0.5, 1 / h, 0)

    def cutoff(self, factor: Floats) -> float:
        return float(self.u**0.75 * self.norm(factor))

    def metric(self, values: Floats, delta: float) -> Floats:
        """H's eigenvalues, from S's."""
        return np.asarray(delta + np.sqrt(values))

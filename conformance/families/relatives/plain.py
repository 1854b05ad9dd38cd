"""A plain NumPy port of the relatives, in small methods that mistakes and conventions override."""

import math
from typing import Any

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import PlainPort

QUINTIC = [3.4445, -4.775, 2.0315]


class PlainRelatives(PlainPort):
    algorithms = dict.fromkeys(["soap", "kl_shampoo", "muon"])

    def direction(self, grad: Floats) -> Floats:
        if self.options.get("diagonal"):
            return self.grafted("adam", grad, self.signal(grad))
        direction: Floats = getattr(self, self.algorithm)(grad)
        return direction

    @property
    def floor(self) -> float:
        """c."""
        return float(self.u**0.75)

    def uses_nesterov(self) -> bool:
        if self.algorithm == "muon":
            return self.options.get("nesterov", True) and not self.options.get("diagonal")
        return super().uses_nesterov()

    def graft_eps(self) -> float:
        return super().graft_eps() if self.algorithm == "kl_shampoo" else self.eps

    # SOAP

    def soap(self, grad: Floats) -> Floats:
        self.axes = self.rotated_axes(grad)
        is_first = "momentum" not in self.state
        for axis in self.axes:
            name = f"factor{axis}"
            factor = np.zeros((grad.shape[axis],) * 2, self.dtype) if is_first else self.state[name]
            self.state[name] = self.gram_update(factor, grad, axis, *self.factor_weights())
        if is_first:
            self.state |= {f"basis{axis}": self.first_basis(axis) for axis in self.axes}
            self.state |= {"momentum": 0 * grad, "squares": 0 * grad}
            return self.first_direction(grad)
        return self.step_and_refresh(grad)

    def rotated_axes(self, grad: Floats) -> list[int]:
        return self.short_axes(grad) if grad.ndim > 1 else []

    def short_axes(self, grad: Floats) -> list[int]:
        limit = self.options.get("max_dim", 4096)
        return [axis for axis in range(grad.ndim) if self.length(grad, axis) <= limit]

    def factor_weights(self) -> tuple[float, float]:
        keep = self.options.get("factor_beta", self.betas()[1])
        return keep, 1 - keep

    def first_direction(self, grad: Floats) -> Floats:
        return 0 * grad

    def step_and_refresh(self, grad: Floats) -> Floats:
        direction = self.adam(grad)
        if self.refresh_is_due(self.interval(self.k)):
            self.refresh_bases()
        return direction

    def adam(self, grad: Floats) -> Floats:
        theta, rotated = self.betas()[0], self.rotate_in(grad)
        momentum = self.accumulated("momentum", rotated, theta, 1 - theta)
        squares = self.accumulated("squares", rotated**2, *self.squares_weights())
        of_momentum, of_squares = self.adam_corrections()
        return self.rotate_out(momentum / of_momentum / self.spread(squares, of_squares))

    def squares_weights(self) -> tuple[float, float]:
        return self.betas()[1], 1 - self.betas()[1]

    def adam_steps(self) -> int:
        """t."""
        return self.k - 1

    def adam_corrections(self) -> tuple[float, float]:
        theta, beta = self.betas()
        return self.correction(theta, self.adam_steps()), self.correction(beta, self.adam_steps())

    def spread(self, squares: Floats, correction: float) -> Floats:
        return self.denominator(squares, self.adam_eps(squares)) / math.sqrt(correction)

    def adam_eps(self, squares: Floats) -> float:
        return max(self.eps, self.floor * math.sqrt(squares.max()))

    def refresh_is_due(self, every: int) -> bool:
        return (self.k - 1) % every == 0

    def rotate_in(self, tensor: Floats) -> Floats:
        return self.multiply(tensor, {axis: self.state[f"basis{axis}"].T for axis in self.axes})

    def rotate_out(self, tensor: Floats) -> Floats:
        return self.multiply(tensor, {axis: self.state[f"basis{axis}"] for axis in self.axes})

    def unit_factor(self, axis: int) -> Any:
        factor = self.state[f"factor{axis}"]
        return factor / (factor.diagonal().max() or 1)

    def first_basis(self, axis: int) -> Floats:
        return self.eigenbasis(axis)

    def eigenbasis(self, axis: int) -> Floats:
        values, vectors = self.eigh(self.unit_factor(axis))
        is_null = values <= self.floor
        null = self.null_basis(vectors[:, is_null])
        return self.signed(np.hstack([vectors[:, ~is_null][:, ::-1], null]))

    def null_basis(self, vectors: Floats) -> Floats:
        if vectors.shape[1] < 2:
            return vectors
        ramp = np.arange(1, len(vectors) + 1, dtype=self.dtype)
        return np.asarray(vectors @ np.linalg.eigh(self.matmul(vectors.T * ramp, vectors))[1])

    def refresh_bases(self) -> None:
        momentum = self.rotate_out(self.state["momentum"])
        for axis in self.axes:
            self.refresh_basis(axis)
        self.carry_momentum(momentum)

    def refresh_basis(self, axis: int) -> None:
        self.sort_basis(axis, self.ranking(self.estimates(axis)))
        self.improve_basis(axis)

    def estimates(self, axis: int) -> Floats:
        """diag(QᵀÂQ), and at least c."""
        basis = self.state[f"basis{axis}"]
        image = self.matmul(self.unit_factor(axis), basis)
        return np.asarray(np.maximum(np.sum(basis * image, axis=0), self.floor))

    def ranking(self, estimates: Floats) -> Floats:
        return np.argsort(-estimates, kind="stable")

    def sort_basis(self, axis: int, ranking: Floats) -> None:
        self.state[f"basis{axis}"] = self.state[f"basis{axis}"][:, ranking]
        self.sort_squares(ranking, axis)

    def sort_squares(self, ranking: Floats, axis: int) -> None:
        self.state["squares"] = np.take(self.state["squares"], ranking, axis)

    def improve_basis(self, axis: int) -> None:
        basis = self.state[f"basis{axis}"]
        image = self.matmul(self.unit_factor(axis), basis) + self.shift(axis) * basis
        self.state[f"basis{axis}"] = self.signed(self.stored(np.linalg.qr(self.stored(image)).Q))

    def shift(self, axis: int) -> float:
        return self.floor

    def carry_momentum(self, momentum: Floats) -> None:
        self.state["momentum"] = self.rotate_in(momentum)

    def signed(self, basis: Floats) -> Floats:
        return np.where(1 / (np.arange(len(basis)) + np.pi) @ basis < 0, -basis, basis)

    # KL-Shampoo

    def kl_shampoo(self, grad: Floats) -> Floats:
        beta = self.betas()[1]
        if "factor0" not in self.state:
            self.start_at_identity(grad)
        for axis in range(grad.ndim):
            name, weight = f"factor{axis}", (1 - beta) / self.fibres(grad, axis)
            whitened = self.whiten(grad, but=axis)
            self.state[name] = self.gram_update(self.state[name], whitened, axis, beta, weight)
        powers = self.kl_powers(grad.ndim)
        for axis, exponent in powers if self.refreshes() else ():
            self.state[f"root{axis}"] = self.kl_root(self.state[f"factor{axis}"], exponent)
        signal = self.signal(grad)
        direction = self.whiten(signal, but=None)
        if method := self.options.get("graft"):
            grafted = self.grafted(method, grad, signal)
            return self.graft(direction, grafted) if self.has_started() else grafted
        if not self.has_stale_roots():
            return direction
        gains = (self.least_gain(self.state[f"factor{i}"], e, self.eps) for i, e in powers)
        return self.capped(direction, self.refreshes(), self.norm(signal) * math.prod(gains))

    def kl_powers(self, order: int) -> list[tuple[int, float]]:
        given = self.options.get("exponents", 0.5)
        return list(enumerate(given if isinstance(given, list) else [given] * order))

    def start_at_identity(self, grad: Floats) -> None:
        for axis, size in enumerate(grad.shape):
            is_short = axis in self.short_axes(grad)
            identity = np.eye(size, dtype=self.dtype) if is_short else np.ones(size, self.dtype)
            self.state[f"factor{axis}"] = self.first_factor(identity)
            self.state[f"root{axis}"] = identity

    def first_factor(self, identity: Floats) -> Floats:
        return identity

    def fibres(self, grad: Floats, axis: int) -> int:
        return math.prod(self.length(grad, other) for other in range(grad.ndim) if other != axis)

    def whiten(self, tensor: Floats, but: int | None) -> Floats:
        axes = [axis for axis in range(tensor.ndim) if axis != but]
        return self.multiply(tensor, {axis: self.state[f"root{axis}"] for axis in axes})

    def kl_root(self, factor: Floats, exponent: float) -> Floats:
        return self.inverse_root(factor, exponent, self.raised_eps(factor, self.eps))

    def ridge(self, factor: Floats, eps: float) -> float:
        return max(eps, self.floor * self.norm(factor))

    # Muon

    def muon(self, grad: Floats) -> Floats:
        signal = self.signal(grad)
        x = self.unit(signal.reshape(len(signal) if signal.ndim > 1 else 1, -1))
        iterations = self.options.get("iterations", 5)
        if iterations == "exact":
            x = self.polar(x)
        else:
            given = self.options.get("coefficients", QUINTIC)
            steps = given if isinstance(given[0], list) else [given] * iterations
            x = self.iterate_tall(x, steps) if len(x) > x.shape[1] else self.iterate(x, steps)
        lengths = [self.length(grad, axis) for axis in range(grad.ndim)]
        rows = lengths[0] if grad.ndim > 1 else 1
        return self.gain(rows, math.prod(lengths) // rows) * x.reshape(grad.shape)

    def unit(self, matrix: Floats) -> Floats:
        return matrix / self.divisor(self.norm(matrix))

    def divisor(self, norm: float) -> float:
        return max(norm, 1e-16)

    def polar(self, x: Floats) -> Floats:
        left, values, right = np.linalg.svd(self.stored(x), full_matrices=False)
        return self.matmul(left * self.is_signal(values) * self.norm(x), right)

    def is_signal(self, singular_values: Floats) -> Floats:
        return singular_values**2 > self.floor * self.norm(singular_values) ** 2

    def iterate_tall(self, x: Floats, steps: list[list[float]]) -> Floats:
        """The transpose has the smaller Gram matrix."""
        return self.iterate(x.T, steps).T

    def iterate(self, x: Floats, steps: list[list[float]]) -> Floats:
        for a, b, c in steps:
            gram = self.gram(x)
            x = a * x + self.matmul(b * gram + c * self.matmul(gram, gram), x)
        return x

    def gain(self, m: int, n: int) -> float:
        squares = {
            None: 1,
            "rows": max(1, m / n),
            "columns": max(1, n / m),
            "adamw": max(m, n) / 25,
        }
        return math.sqrt(squares[self.options.get("scale", "rows")])

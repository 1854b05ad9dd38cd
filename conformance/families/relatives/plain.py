"""A plain NumPy port of the relatives, in small methods that the wrong ports override."""

import math
from typing import Any

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import PlainPort


class PlainRelatives(PlainPort):
    algorithms = dict.fromkeys(["soap", "kl_shampoo", "muon"])

    def step(self, param: Floats, grad: Floats) -> Floats:
        self.theta, self.beta = self.options.get("betas", (0.95, 0.95))
        self.eps = self.options.get("eps", 1e-12 if self.algorithm == "kl_shampoo" else 1e-8)
        self.floor = self.u**0.75
        method = self.adamw if self.options.get("diagonal") else getattr(self, self.algorithm)
        direction = method(grad) + self.options.get("weight_decay", 0) * param
        update: Floats = -self.options.get("lr", 1e-3) * direction
        return update

    def average(self, name: str, new: Floats, decay: float) -> Floats:
        self.state[name] = decay * self.state.get(name, 0 * new) + (1 - decay) * new
        return self.state[name]

    def signal(self, grad: Floats, nesterov: bool) -> Floats:
        momentum = self.average("momentum", grad, self.theta)
        return self.theta * momentum + (1 - self.theta) * grad if nesterov else momentum

    def adamw(self, grad: Floats) -> Any:
        is_kl = self.algorithm == "kl_shampoo"
        nesterov = is_kl and self.options.get("nesterov", False)
        mean = self.signal(grad, nesterov) / (1 - self.theta ** (self.k + nesterov))
        if is_kl:
            return self.grafted("adam", grad, mean)
        squares = self.average("squares", grad**2, self.beta) / (1 - self.beta**self.k)
        return mean / (np.sqrt(squares) + self.eps)

    def multiply(self, tensor: Floats, matrices: dict[int, Floats]) -> Floats:
        for axis, matrix in matrices.items():
            tensor = self.mode_product(tensor, matrix, axis)
        return tensor

    # SOAP

    def soap(self, grad: Floats) -> Floats:
        limit = self.options.get("max_dim", 4096) if grad.ndim > 1 else 0
        self.axes = [axis for axis, size in enumerate(grad.shape) if size <= limit]
        for axis in self.axes:
            rows = self.unfold(grad, axis)
            self.average(f"factor{axis}", rows @ rows.T, self.options.get("factor_beta", self.beta))
        if self.k == 1:
            self.state |= {f"basis{axis}": self.first_basis(axis) for axis in self.axes}
            self.state |= {"momentum": 0 * grad, "squares": 0 * grad}
            return 0 * grad
        rotated = self.rotate_in(grad)
        momentum = self.average("momentum", rotated, self.theta)
        spread = np.sqrt(self.average("squares", rotated**2, self.beta))
        direction = self.rotate_out(self.adam(momentum, spread, self.k - 1))
        if self.refresh_is_due(self.options.get("refresh_every", 10)):
            self.refresh_bases()
        return direction

    def adam(self, momentum: Floats, spread: Floats, t: int) -> Any:
        correction = math.sqrt(1 - self.beta**t) / (1 - self.theta**t)
        return correction * momentum / (spread + max(self.eps, self.floor * spread.max()))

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
        factor = self.unit_factor(axis)
        values, vectors = self.eigh(factor)
        null = (vectors * (values <= self.floor)) @ vectors.T
        ramp = np.arange(1, len(factor) + 1, dtype=self.dtype) / len(factor)
        return self.signed(self.eigh(factor - (null * ramp) @ null)[1][:, ::-1])

    def refresh_bases(self) -> None:
        momentum = self.rotate_out(self.state["momentum"])
        for axis in self.axes:
            basis = self.state[f"basis{axis}"]
            image = self.unit_factor(axis) @ basis
            ranking = np.argsort(-np.maximum((basis * image).sum(0), self.floor), kind="stable")
            self.sort_squares(ranking, axis)
            improved = np.linalg.qr((image + self.floor * basis)[:, ranking]).Q
            self.state[f"basis{axis}"] = self.signed(improved)
        self.carry_momentum(momentum)

    def sort_squares(self, ranking: Floats, axis: int) -> None:
        self.state["squares"] = np.take(self.state["squares"], ranking, axis)

    def carry_momentum(self, momentum: Floats) -> None:
        self.state["momentum"] = self.rotate_in(momentum)

    def signed(self, basis: Floats) -> Floats:
        return np.where(1 / (np.arange(len(basis)) + np.pi) @ basis < 0, -basis, basis)

    # KL-Shampoo

    def kl_shampoo(self, grad: Floats) -> Floats:
        every, nesterov = self.options.get("refresh_every", 1), self.options.get("nesterov", False)
        for axis, size in enumerate(grad.shape):
            identity = np.eye(size, dtype=self.dtype)
            identity = identity if size <= self.options.get("max_dim", 4096) else identity.sum(0)
            self.state.setdefault(f"factor{axis}", self.first_factor(identity))
            self.state.setdefault(f"root{axis}", identity)
        for axis in range(grad.ndim):
            name, weight = f"factor{axis}", (1 - self.beta) / self.fibres(grad, axis)
            whitened = self.whiten(grad, but=axis)
            self.state[name] = self.gram_update(self.state[name], whitened, axis, self.beta, weight)
        given = self.options.get("exponents", 0.5)
        powers = list(enumerate(given if isinstance(given, list) else [given] * grad.ndim))
        for axis, exponent in powers if self.refreshes() else ():
            self.state[f"root{axis}"] = self.kl_root(self.state[f"factor{axis}"], exponent)
        signal = self.signal(grad, nesterov)
        if self.options.get("bias_correction"):
            signal = signal / (1 - self.theta ** (self.k + nesterov))
        direction = self.whiten(signal, but=None)
        if method := self.options.get("graft"):
            grafted = self.grafted(method, grad, signal)
            return self.graft(direction, grafted) if self.has_started() else grafted
        gains = (self.least_gain(self.state[f"factor{i}"], e, self.eps) for i, e in powers)
        shortest = self.norm(signal) * math.prod(gains)
        return self.capped(direction, self.refreshes(), shortest) if every > 1 else direction

    def first_factor(self, identity: Floats) -> Floats:
        return identity

    def fibres(self, grad: Floats, axis: int) -> int:
        return int(grad.size // grad.shape[axis])

    def whiten(self, tensor: Floats, but: int | None) -> Floats:
        axes = [axis for axis in range(tensor.ndim) if axis != but]
        return self.multiply(tensor, {axis: self.state[f"root{axis}"] for axis in axes})

    def kl_root(self, factor: Floats, exponent: float) -> Floats:
        floor = self.floor * self.norm(factor) if factor.ndim == 2 else 0
        return self.inverse_root(factor, exponent, self.raised_eps(factor, max(self.eps, floor)))

    # Muon

    def muon(self, grad: Floats) -> Floats:
        signal = self.signal(grad, self.options.get("nesterov", True))
        x = self.unit(signal.reshape(len(signal) if signal.ndim > 1 else 1, -1))
        iterations = self.options.get("iterations", 5)
        if iterations == "exact":
            left, values, right = np.linalg.svd(x, full_matrices=False)
            x = (left * (values**2 > self.floor * self.norm(x) ** 2)) @ right * self.norm(x)
        else:
            given = self.options.get("coefficients", [3.4445, -4.775, 2.0315])
            for a, b, c in given if isinstance(given[0], list) else [given] * iterations:
                gram = x @ x.T
                x = a * x + (b * gram + c * gram @ gram) @ x
        return self.gain(*x.shape) * x.reshape(grad.shape)

    def unit(self, matrix: Floats) -> Floats:
        return matrix / max(self.norm(matrix), 1e-16)

    def gain(self, m: int, n: int) -> float:
        squares = {
            None: 1,
            "rows": max(1, m / n),
            "columns": max(1, n / m),
            "adamw": max(m, n) / 25,
        }
        return math.sqrt(squares[self.options.get("scale", "rows")])

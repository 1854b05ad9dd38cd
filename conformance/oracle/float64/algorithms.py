"""One step on one block, as docs/specification.md and docs/relatives.md word it."""

import math
from typing import Any

import numpy as np

from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.oracle.float64.arithmetic import Accurate, IllPosed

_QUIET = 16
_TIE = 1e3  # In units of u.


class Block:
    """A block's state, and its step. `o` has every option, with the defaults filled in."""

    def __init__(self, ar: Accurate, algorithm: str) -> None:
        self.ar, self.algorithm, self.k = ar, algorithm, 0
        self.state: dict[Any, Any] = {}
        self.noise = ar.u**0.75

    def step(self, grad: Floats, options: dict[str, Any]) -> tuple[Floats, Floats | None]:
        """The direction, and the one whose norm it is to be given."""
        self.k, self.o, grad = self.k + 1, options, self.ar.stored(grad)
        if self.algorithm == "full_matrix_adagrad":
            return self.adagrad(grad), None
        if self.algorithm.endswith("shampoo"):
            return self.shampoo(grad)
        if not options["diagonal"]:
            return getattr(self, self.algorithm)(grad), None
        self.o = options | {"nesterov": False, "graft_eps": options["eps"]}
        return self.grafted("adam", grad, self.signal(grad)), None

    def average(self, name: str, new: Floats, keep: float, weight: float | None = None) -> Floats:
        weight = 1 - keep if weight is None else weight
        self.state[name] = self.ar.stored(keep * self.state.get(name, 0) + weight * new)
        return np.asarray(self.state[name])

    def correction(self, decay: float, k: int) -> float:
        return float(1 - self.ar.stored(decay**k))

    def multiply(self, tensor: Floats, matrices: dict[int, Floats]) -> Floats:
        for axis, matrix in matrices.items():
            moved = np.moveaxis(tensor, axis, 0)
            rows = moved.reshape(len(moved), -1)
            rows = self.ar.matmul(matrix, rows) if matrix.ndim == 2 else matrix[:, None] * rows
            tensor = np.moveaxis(rows.reshape(moved.shape), 0, axis)
        return tensor

    def accumulate(self, tensor: Floats, axis: int, keep: float, weight: float) -> None:
        rows = np.moveaxis(tensor, axis, 0).reshape(tensor.shape[axis], -1)
        if (factor := self.state["factor", axis]).ndim == 2:
            self.state["factor", axis] = self.ar.accumulate(factor, keep, rows, weight)
        else:
            self.state["factor", axis] = self.ar.stored(keep * factor + weight * (rows**2).sum(1))

    def signal(self, grad: Floats) -> Floats:
        o, k, conventions = self.o, self.k, self.ar.conventions
        theta, split = o["betas"][0], conventions.get("split_bias_correction")
        momentum = self.average("momentum", grad, theta)
        corrects = o["bias_correction"] or o["diagonal"] or (split and self.algorithm == "muon")
        now, ahead = (self.correction(theta, at) if corrects else 1 for at in (k, k + 1))
        if not o["nesterov"]:
            return momentum / now
        return np.asarray(theta * momentum / ahead + (1 - theta) * grad / (now if split else ahead))

    def grafted(self, method: str, grad: Floats, signal: Floats) -> Floats:
        if method == "sgd":
            return np.asarray(self.o["graft_gain"] * signal)
        o = self.o
        decay = o["graft_beta"]
        if decay is None:
            decay = 0.999 if self.algorithm == "shampoo" else o["betas"][1]
        squares = self.average("squares", grad**2, *((1, 1) if method == "adagrad" else [decay]))
        squares = squares / (self.correction(decay, self.k) if method == "adam" else 1)
        return np.asarray(o["graft_gain"] * signal / (np.sqrt(squares) + o["graft_eps"]))

    # Shampoo, in its three forms

    def shampoo(self, grad: Floats) -> tuple[Floats, Floats | None]:
        o, k, state = self.o, self.k, self.state
        signal = grad if self.algorithm == "shampoo" else self.signal(grad)
        if o["diagonal"]:
            return self.grafted("adam", grad, signal), None
        exponents, is_kl = self.exponents(grad.ndim), self.algorithm == "kl_shampoo"
        for axis in exponents if k == 1 else ():
            length = grad.shape[axis]
            start = np.ones(length) if length > o["max_dim"] else np.eye(length)
            state["factor", axis] = state["root", axis] = start * is_kl

        keep = 1 if self.algorithm == "shampoo" else o["betas"][1]
        for axis in exponents:
            whiteners = {other: state["root", other] for other in exponents if other != axis}
            seen = self.multiply(grad, whiteners) if is_kl else grad
            share = grad.shape[axis] / grad.size if is_kl else 1
            self.accumulate(seen, axis, keep, ((1 - keep) or 1) * share)

        every, start = o["refresh_every"], o["start_step"]
        due = (
            k == start or (k > start and k % every == 0) if start else k <= every or k % every == 0
        )
        debias = 1 / self.correction(keep, k) if o["bias_correction"] and not is_kl else 1
        for axis in exponents if due else ():
            state["root", axis] = self.root(state["factor", axis], debias, exponents[axis])
        direction = self.multiply(signal, {axis: state["root", axis] for axis in exponents})

        if o["graft"]:
            grafted = self.grafted(o["graft"], grad, signal)
            return (grafted, None) if k < (start or 1) else (direction, grafted)
        if every == 1:
            return direction, None
        shortest = float(np.linalg.norm(signal))
        for axis, exponent in exponents.items():
            factor = state["factor", axis]
            trace = np.sum(self.ar.diagonal(factor) if factor.ndim == 2 else factor)
            shortest *= ((1 + o["relative_ridge"]) * debias * trace + o["eps"]) ** -exponent
        return self.cap(direction, due, shortest), None

    def exponents(self, order: int) -> dict[int, float]:
        o = self.o
        if given := o["exponents"]:
            return dict(enumerate(given if isinstance(given, list) else [given] * order))
        if order == 2 and (o["p"] or o["q"]):
            left = 1 / o["p"] if o["p"] else 1 - 1 / o["q"]
            return {axis: share / 2 for axis, share in enumerate([left, 1 - left]) if share}
        return dict.fromkeys(range(order), 1 / (2 * order))

    def root(self, factor: Floats, debias: float, exponent: float) -> Floats:
        ar = self.ar
        values, vectors = ar.spectrum(factor) if factor.ndim == 2 else (factor, None)
        values, eps = debias * np.maximum(values, 0), self.o["eps"]
        if ar.conventions.get("relative_eps"):
            eps *= values.max() or 1
        eps = max(eps, self.o["relative_ridge"] * float(np.linalg.norm(values)))
        if vectors is None:
            return np.asarray(ar.stored((values + eps) ** -exponent))
        floor = self.noise if self.algorithm == "kl_shampoo" else max(4 * ar.u, 2.0**-42)
        if (ridge := max(eps, floor * float(np.linalg.norm(values)))) > eps:
            ar.rules.add("raised_ridge_rule" if floor == 2.0**-42 else "ridge_rule")
        return ar.matmul(vectors * (values + ridge) ** -exponent, vectors.T)

    def cap(self, direction: Floats, due: bool, shortest: float) -> Floats:
        size, most = float(np.linalg.norm(direction)), self.state.get("cap", 0.0)
        is_quiet = _QUIET * size < most if due else min(size, shortest) > _QUIET * most
        if is_quiet:
            self.ar.rules.add("quiet_rule")
        if due != is_quiet:
            most = self.state["cap"] = size if due else min(size, shortest)
        return direction * (most / size) if size > most else direction

    # The others

    def adagrad(self, grad: Floats) -> Floats:
        ar, g = self.ar, grad.reshape(-1, 1)
        self.state.setdefault(("factor", 0), np.zeros((len(g), len(g))))
        self.accumulate(g, 0, 1, 1)
        values, vectors = ar.spectrum(self.state["factor", 0])
        cutoff = self.noise * float(np.linalg.norm(values))
        h = self.o["delta"] + np.sqrt(np.where(values > cutoff, values, 0))
        if h.min() <= cutoff**0.5 or np.any((values > 1e-12 * cutoff) & (values <= cutoff)):
            ar.rules.add("rank_rule")
        inverse = 1 / np.where(h > cutoff**0.5, h, math.inf)
        return ar.matmul(vectors, inverse[:, None] * ar.matmul(vectors.T, g)).reshape(grad.shape)

    def muon(self, grad: Floats) -> Floats:
        ar, o, signal = self.ar, self.o, self.signal(grad)
        if ar.conventions.get("summed_momentum"):
            signal = signal / (1 - o["betas"][0])
        x = signal.reshape(len(signal) if signal.ndim > 1 else 1, -1)
        size = float(np.linalg.norm(x))
        added, least = (ar.conventions.get(f"norm_eps_{how}", 0) for how in ("added", "clamped"))
        if 0 < size < 1e-16 and not (added or least):
            ar.rules.add("norm_floor_rule")
        x = x / max(size + added, least, 1e-16)
        if o["iterations"] == "exact":
            left, values, right = np.linalg.svd(ar.stored(x), full_matrices=False)
            length = float(np.linalg.norm(values))
            if not (kept := values**2 > self.noise * length**2).all():
                ar.rules.add("rank_rule")
            x = ar.matmul(left * kept * length, right)
        else:
            given = o["coefficients"]
            x = ar.quintic(x, given if isinstance(given[0], list) else [given] * o["iterations"])
        m, n = x.shape
        squares = {
            "rows": max(1, m / n),
            "columns": max(1, n / m),
            "adamw": max(m, n) / 25,
            None: 1,
        }
        return x.reshape(grad.shape) * math.sqrt(squares[o["scale"]])

    def soap(self, grad: Floats) -> Floats:
        o, state, t = self.o, self.state, self.k - 1
        theta, beta = o["betas"]
        keep = beta if o["factor_beta"] is None else o["factor_beta"]
        axes = [at for at, size in enumerate(grad.shape) if size <= o["max_dim"] and grad.ndim > 1]
        for axis in axes:
            state.setdefault(("factor", axis), np.zeros((grad.shape[axis],) * 2))
            self.accumulate(grad, axis, keep, 1 - keep)
        if t == 0:
            state["bases"] = {axis: self.first_basis(state["factor", axis]) for axis in axes}
            return 0 * grad

        def into_bases(tensor: Floats) -> Floats:
            return self.multiply(tensor, {axis: q.T for axis, q in state["bases"].items()})

        rotated = into_bases(grad)
        momentum = self.average("momentum", rotated, theta)
        spread = np.sqrt(self.average("squares", rotated**2, beta))
        if (eps := max(o["eps"], self.noise * spread.max())) > o["eps"]:
            self.ar.rules.add("rank_rule")
        gain = math.sqrt(self.correction(beta, t)) / self.correction(theta, t)
        direction = self.multiply(gain * momentum / (spread + eps), state["bases"])
        if t % o["refresh_every"] == 0:
            plain_momentum = self.multiply(momentum, state["bases"])
            for axis in axes:
                self.improve_basis(axis)
            state["momentum"] = into_bases(plain_momentum)
        return direction

    def first_basis(self, factor: Floats) -> Floats:
        values, vectors = self.ar.spectrum(factor)
        rank = int(np.sum(values > self.noise * self.ar.diagonal(factor).max()))
        null = vectors[:, rank:]
        if null.shape[1] > 1:
            self.ar.rules.add("rank_rule")
            ramp = np.arange(1.0, len(null) + 1)
            null = null @ np.linalg.eigh(self.ar.matmul(null.T * ramp, null))[1]
        return np.hstack([vectors[:, :rank], null])

    def improve_basis(self, axis: int) -> None:
        ar, factor, basis = self.ar, self.state["factor", axis], self.state["bases"][axis]
        image = ar.times(factor, basis) / (ar.diagonal(factor).max() or 1)
        values = np.maximum(np.sum(basis * image, axis=0), self.noise)
        ranking = np.argsort(-values, kind="stable")
        gaps = -np.diff(values[ranking])
        if np.any((gaps > 0) & (gaps < _TIE * ar.u * values[ranking][1:])):
            raise IllPosed("SOAP's sort meets a near tie")
        if "rank_rule" in ar.claimed or values.min() <= self.noise:
            ar.rules.add("rank_rule")
            image = image + self.noise * basis
        self.state["bases"][axis] = ar.stored(np.linalg.qr(ar.stored(image)[:, ranking]).Q)
        self.state["squares"] = np.take(self.state["squares"], ranking, axis)

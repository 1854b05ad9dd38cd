"""The regret of Shampoo, full-matrix AdaGrad and diagonal AdaGrad stays within its bound."""

import functools
from typing import Any

import numpy as np

from shampoo_ref.adapters.numpy import FullMatrixAdaGrad, Shampoo
from shampoo_ref.backend import Array
from shampoo_ref.conformance.claims.findings import (
    Attempt,
    Finding,
    Panel,
    Role,
    Series,
    Track,
    Verdict,
)
from shampoo_ref.conformance.claims.problems import rotations
from shampoo_ref.theory import adagrad_regret_bound, shampoo_regret_bound

SHAPE = (3, 2)
LR = 0.5

# Each optimizer, its bound, and the norm in which the bound takes distances.
METHODS: dict[str, tuple[Any, Any, float]] = {
    "Shampoo": (Shampoo, shampoo_regret_bound, 2),
    "full-matrix AdaGrad": (FullMatrixAdaGrad, adagrad_regret_bound, 2),
    "diagonal AdaGrad": (
        functools.partial(FullMatrixAdaGrad, block_size=1),
        functools.partial(adagrad_regret_bound, diagonal=True),
        np.inf,
    ),
}


class Regression:
    """Online regression with the loss |⟨abᵀ, X⟩ − y|. The features a and b are ill-conditioned."""

    def __init__(self, steps: int) -> None:
        rng = np.random.default_rng(0)
        a, b = (
            rng.standard_normal((steps, size)) * 0.4 ** np.arange(size) @ rotations(rng, 1, size)[0]
            for size in SHAPE
        )
        self.features = a[:, :, None] * b[:, None, :]
        self.optimum = rng.standard_normal(SHAPE)
        self.optimum /= np.linalg.norm(self.optimum)
        self.noise = 0.02 * rng.standard_normal(steps)

    def residuals(self, x: Array, rounds: Any = slice(None)) -> Array:
        return (
            np.sum(self.features[rounds] * (x - self.optimum), axis=(-2, -1)) - self.noise[rounds]
        )

    def play(self, optimizer: Any) -> Array:
        """The iterates X_1 = 0, X_2, and so on."""
        x, path = np.zeros(SHAPE), np.empty_like(self.features)
        running = optimizer(x, lr=LR)
        for k, feature in enumerate(self.features):
            path[k] = x
            running.step(np.sign(self.residuals(x, k)) * feature)
        return path

    def regret(self, path: Array, ks: Array) -> Array:
        return np.cumsum(np.abs(self.residuals(path)) - np.abs(self.noise))[ks - 1]

    def bounds(self, path: Array, ks: Array, bound: Any, norm: float) -> Array:
        grads = np.sign(self.residuals(path))[:, None, None] * self.features
        distances = np.linalg.vector_norm(path - self.optimum, axis=(1, 2), ord=norm)
        return np.array([bound(grads[:k], lr=LR, distance=distances[:k].max()) for k in ks])


def run(quick: bool, track: Track) -> Finding:
    steps = 2000 if quick else 20000
    problem, ks = Regression(steps), np.geomspace(10, steps, 12).round().astype(int)
    panels, verdicts = [], []
    for name, (optimizer, bound, norm) in track(list(METHODS.items())):
        path = problem.play(optimizer)
        players: list[tuple[str, Role, Array]] = [
            (name, "subject", path),
            ("stands still", "control", np.zeros_like(path)),
        ]
        series, trials = [], []
        for player, role, iterates in players:
            regret, limit = problem.regret(iterates, ks), problem.bounds(iterates, ks, bound, norm)
            series.append(Series(player, role, ks, regret))
            if role == "subject":
                series.append(Series("its bound", "bound", ks, limit))
            else:
                series.append(Series("the control's own bound", "comparison", ks, limit))
            share = float(np.max(regret / limit))
            trials.append(Attempt(player, role, {"regret/bound": share}, share <= 1))
        panels.append(Panel(name, "K", "regret", series))
        test = "at every K, within the bound computed from the run's own gradients and iterates"
        verdicts.append(Verdict(f"The regret of {name} is within its bound", test, trials))
    return Finding(panels, verdicts)

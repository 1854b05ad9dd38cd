"""Composite steps stated without the library: their KKT residual, and CVXPY's answer."""

import dataclasses
import itertools
import math
from typing import Any

import cvxpy as cp
import numpy as np

Vector = np.ndarray
CELLS = list(itertools.product(("none", "squared_l2", "l2_norm", "l1"), ("free", "ball", "box")))
CONDITIONINGS = ("well", "ill", "singular")


def gradients(conditioning: str, size: int, random: np.random.Generator) -> np.ndarray:
    """Rows that give H a condition number near 6 or 1e5, or a rank of a quarter of its size."""
    rows = random.standard_normal((size // 4 if conditioning == "singular" else 2 * size, size))
    if conditioning == "ill":
        rotation = np.linalg.qr(random.standard_normal((size, size))).Q
        return rows * np.logspace(0, -4.7, size) @ rotation
    return rows


def cell_options(penalty: str, constraint: str, history: np.ndarray) -> dict[str, Any]:
    """Options that bind for standard normal parameters."""
    size, typical = history.shape[1], float(np.sqrt(np.mean(history**2)))
    weight = typical / 4 * (math.sqrt(size) if penalty == "l2_norm" else 1)
    sets = {"free": {}, "ball": {"radius": size**0.5 / 4}, "box": {"lower": -0.5, "upper": 0.75}}
    return ({} if penalty == "none" else {penalty: weight, "delta": 0.0}) | sets[constraint]


@dataclasses.dataclass(frozen=True)
class Instance:
    """Minimise ½yᵀHy − bᵀy + ηφ(y), with H = half·halfᵀ and b = Hx − ηg."""

    half: np.ndarray
    pull: Vector
    param: Vector
    options: dict[str, Any]

    @classmethod
    def after(cls, history: np.ndarray, param: Vector, options: dict[str, Any]) -> "Instance":
        """The step on the last of these gradients, whose singular values the rank rule spares."""
        _, values, rows = np.linalg.svd(history)
        values = np.pad(values, (0, len(rows) - len(values)))
        spectrum = options.get("delta", 0) + values * (values > 1e-12 * values.max())
        half = (rows.T * np.sqrt(spectrum))[:, spectrum > 0]
        return cls(half, half @ (param @ half) - options["lr"] * history[-1], param, options)

    def weight(self, penalty: str) -> float:
        return self.options["lr"] * self.options.get(penalty, 0)

    @property
    def box(self) -> tuple[Any, Any]:
        return self.options.get("lower", -np.inf), self.options.get("upper", np.inf)

    def residual(self, point: Vector) -> float:
        """The relative KKT residual: the length of a proximal gradient step of size 1/‖H‖₂, over
        the larger of ‖x‖ and ‖y‖. It is zero only at a minimiser."""
        step = 1 / (np.max(np.sum(self.half**2, axis=0), initial=0) or 1)
        moved = point - step * (self.half @ (point @ self.half) - self.pull)
        moved = np.sign(moved) * np.maximum(np.abs(moved) - step * self.weight("l1"), 0)
        moved = moved / (1 + step * self.weight("squared_l2"))
        if length := np.linalg.norm(point):  # Away from zero, ‖y‖ acts as ½‖y‖²/length.
            moved = np.clip(moved / (1 + step * self.weight("l2_norm") / length), *self.box)
        elif length := np.linalg.norm(moved := np.clip(moved, *self.box)):
            moved = np.clip(moved * max(0, 1 - step * self.weight("l2_norm") / length), *self.box)
        if (length := np.linalg.norm(moved)) > (radius := self.options.get("radius", np.inf)):
            moved = moved * (radius / length)
        scale = max(np.linalg.norm(self.param), np.linalg.norm(point)) or 1
        return float(np.linalg.norm(point - moved) / scale)

    def penalty(self, y: cp.Variable) -> Any:
        terms = {"l1": cp.norm1, "l2_norm": cp.norm2, "squared_l2": lambda y: cp.sum_squares(y) / 2}
        return sum(self.weight(name) * terms[name](y) for name in terms if name in self.options)

    def constraints(self, y: cp.Variable) -> list[Any]:
        sets = {"radius": lambda r: cp.norm2(y) <= r, "lower": y.__ge__, "upper": y.__le__}
        return [within(self.options[name]) for name, within in sets.items() if name in self.options]

    def model(self, quadratic: Any, pull: Any, y: cp.Variable) -> cp.Problem:
        objective = quadratic / 2 - pull @ y + self.penalty(y)
        return cp.Problem(cp.Minimize(objective), self.constraints(y))

    def solve_with_cvxpy(self, solver: str = "CLARABEL") -> Vector:
        y = cp.Variable(len(self.param))
        quadratic = cp.quad_form(y, cp.psd_wrap(self.half @ self.half.T))
        self.model(quadratic, self.pull, y).solve(solver=solver, **SOLVER_SETTINGS[solver])
        return y.value


# What each solver needs to come near a residual of 1e-9. The caps keep a hopeless run short.
SOLVER_SETTINGS: dict[str, dict[str, Any]] = {
    "CLARABEL": {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11},
    "OSQP": {"eps_abs": 1e-9, "eps_rel": 1e-9, "max_iter": 4000},
    "SCS": {"eps_abs": 1e-9, "eps_rel": 1e-9, "max_iters": 2000},
}

"""A right port, in steps small enough to get wrong. Only the solver itself is the core's."""

from typing import Any, ClassVar

import array_api_compat.numpy
import numpy as np

from shampoo_ref.algorithms.composite.options import PENALTIES
from shampoo_ref.algorithms.composite.problem import Problem
from shampoo_ref.algorithms.composite.step import minimise
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import Shape

Metric = tuple[Floats, Floats]  # H's eigenvalues and eigenvectors.


class PlainComposite(PlainShampoo):
    algorithms: ClassVar[dict[str, list[str] | None]] = {"full_matrix_adagrad": None}

    def places(self, shape: Shape) -> list[Floats]:
        self.shape = shape
        return super().places(shape)

    def step(self, param: Floats, grad: Floats) -> Floats:
        target = param + super().step(param, grad)
        values, vectors = self.eigh(self.state["factor"])
        cutoff = self.cutoff(self.state["factor"])
        h = self.metric(np.where(values > cutoff, values, 0), self.options.get("delta", 0))
        answer = self.composite((np.where(h > cutoff**0.5, h, 0), vectors), target)
        return np.asarray(answer - param, self.dtype)

    def composite(self, metric: Metric, target: Floats) -> Floats:
        return self.solve(metric, target, self.options)

    def weight(self, penalty: str) -> float:
        """κ."""
        return float(self.lr * self.options[penalty])

    def solve(self, metric: Metric, target: Floats, options: dict[str, Any]) -> Floats:
        """The nearest minimiser, with the penalty and the constraint that `options` name."""
        penalty = next((name for name in PENALTIES if name in options), None)
        number, row = np.zeros((1, 1, 1), self.dtype), target.reshape(1, 1, -1)
        lower, upper = (
            np.broadcast_to(options.get(name, default), self.shape).flat[self.block.places]
            for name, default in (("lower", -np.inf), ("upper", np.inf))
        )
        box = (
            lower.astype(self.dtype).reshape(row.shape),
            upper.astype(self.dtype).reshape(row.shape),
        )
        problem = Problem(
            Backend(array_api_compat.numpy),
            basis=metric[1][None],
            spectrum=metric[0].reshape(row.shape),
            target=row,
            start=row,
            penalty=penalty,
            weight=number + (self.weight(penalty) if penalty else 0),
            radius=number + options["radius"] if "radius" in options else None,
            box=box if options.keys() & {"lower", "upper"} else None,
            max_iterations=100,
        )
        return np.reshape(minimise(problem), target.shape)

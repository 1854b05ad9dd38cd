"""Plausible wrong ports of the composite step. Each docstring completes "It matches …"."""

from typing import Any

import numpy as np

from shampoo_ref.algorithms.composite.options import PENALTIES
from shampoo_ref.conformance.families.composite.plain import Metric, PlainComposite
from shampoo_ref.conformance.model import Floats


def _euclidean(like: Floats) -> Metric:
    return np.ones(like.size, like.dtype), np.eye(like.size, dtype=like.dtype)


class EuclideanProx(PlainComposite):
    """the plain step and then the Euclidean prox or projection; expected the prox in H's metric."""

    def composite(self, metric: Metric, target: Floats) -> Floats:
        return super().composite(_euclidean(target), target)


class DiagonalProx(PlainComposite):
    """a prox in the metric of H's diagonal, as in diagonal AdaGrad; expected all of H."""

    def composite(self, metric: Metric, target: Floats) -> Floats:
        return super().composite((metric[1] ** 2 @ metric[0], _euclidean(target)[1]), target)


class ProxInSquaredMetric(PlainComposite):
    """a prox in the metric of H², which is S when δ = 0; expected H = δI + S^(1/2)."""

    def composite(self, metric: Metric, target: Floats) -> Floats:
        return super().composite((metric[0] ** 2, metric[1]), target)


class ProjectedAfterPenalty(PlainComposite):
    """the penalised step and then a clip or a rescaling; expected one minimisation over the set."""

    def composite(self, metric: Metric, target: Floats) -> Floats:
        penalty: dict[str, Any] = {n: v for n, v in self.options.items() if n in PENALTIES}
        rest = {name: value for name, value in self.options.items() if name not in PENALTIES}
        return self.solve(_euclidean(target), self.solve(metric, target, penalty), rest)


class ErasedNullSpace(PlainComposite):
    """the minimiser of least norm, which erases x's part in H's null space; expected the minimiser
    nearest x."""

    def composite(self, metric: Metric, target: Floats) -> Floats:
        seen = metric[1][:, metric[0] > 0]
        return super().composite(metric, (seen @ (target.ravel() @ seen)).reshape(target.shape))


class PenaltyWithoutLearningRate(PlainComposite):
    """a penalty that the learning rate does not multiply; expected ηφ."""

    def weight(self, penalty: str) -> float:
        return super().weight(penalty) / self.lr


class UnhalvedSquaredPenalty(PlainComposite):
    """squared_l2 as the weight of ‖y‖²; expected ½‖y‖²."""

    def weight(self, penalty: str) -> float:
        return super().weight(penalty) * (2 if penalty == "squared_l2" else 1)

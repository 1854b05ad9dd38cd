"""Two ways to hold a factor: as its history, which is accurate, and as ports do, with errors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from shampoo_ref.conformance.model import (
    PARAM_DTYPE,
    RULES,
    STATE_DTYPE,
    Conventions,
    Floats,
    Profile,
    Rule,
)

_BFLOAT16_ROUNDING = 2.0**-8


class IllPosed(ValueError):
    """Rounding could decide a choice in this case, so that right ports could differ widely."""


class Accurate:
    """A factor A is held as rows H with A = HᵀH, and A is never formed. H has twice its digits.

    `rules` collects those that take effect. SOAP's shift always does, so it needs to be `claimed`.
    """

    def __init__(
        self,
        profile: Profile,
        conventions: Conventions | None = None,
        claimed: Iterable[Rule] = RULES,
    ) -> None:
        self.profile, self.u = profile, float(np.finfo(STATE_DTYPE[profile]).eps)
        self.conventions, self.claimed = conventions or {}, set(claimed)
        self.rules: set[Rule] = set()

    def option(self, value: float) -> float:
        return value

    def stored(self, array: Any) -> Any:
        """`array` as the state's dtype would hold it."""
        return array

    def added(self, param: Floats, update: Floats) -> Floats:
        """How far the parameter is seen to move."""
        return update

    def matmul(self, left: Floats, right: Floats) -> Floats:
        return np.asarray(left @ right)

    def accumulate(self, factor: Floats, keep: float, rows: Floats, weight: float) -> Floats:
        """keep·A + weight·rows·rowsᵀ. A zero matrix and an identity stand for themselves."""
        history = np.vstack([math.sqrt(keep) * factor, math.sqrt(weight) * rows.T])
        return (
            np.asarray(np.linalg.qr(history, mode="r")) if len(history) > 2 * len(rows) else history
        )

    def spectrum(self, factor: Floats) -> tuple[Floats, Floats]:
        """Falling eigenvalues, and eigenvectors as columns."""
        _, values, vectors = np.linalg.svd(factor, full_matrices=False)
        return values**2, vectors.T

    def diagonal(self, factor: Floats) -> Floats:
        return np.asarray(np.sum(factor**2, axis=0))

    def times(self, factor: Floats, matrix: Floats) -> Floats:
        return np.asarray(factor.T @ (factor @ matrix))

    def quintic(self, matrix: Floats, steps: list[list[float]]) -> Floats:
        """Muon's iteration, which acts on each singular value alone."""
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        for a, b, c in steps:
            values = a * values + b * values**3 + c * values**5
        return np.asarray(left * values @ right)


class PerturbedGram(Accurate):
    """The Gram form that ports compute, with random errors as large as the profile's rounding."""

    def __init__(self, like: Accurate, seed: int) -> None:
        super().__init__(like.profile, like.conventions, like.claimed)
        self._random = np.random.default_rng(seed)
        self._param_u = float(np.finfo(PARAM_DTYPE[self.profile]).eps)

    def option(self, value: float) -> float:
        return float(np.dtype(STATE_DTYPE[self.profile]).type(value))

    def stored(self, array: Any) -> Any:
        return array + self._noise(array, self.u)

    def added(self, param: Floats, update: Floats) -> Floats:
        return np.where(update == 0, 0, update + self._noise(param + update, self._param_u))

    def matmul(self, left: Floats, right: Floats) -> Floats:
        return np.asarray(left @ right + self._noise(np.abs(left) @ np.abs(right), self.u))

    def accumulate(self, factor: Floats, keep: float, rows: Floats, weight: float) -> Floats:
        return np.asarray(self.stored(keep * factor + weight * self.matmul(rows, rows.T)))

    def spectrum(self, factor: Floats) -> tuple[Floats, Floats]:
        ones = np.ones_like(factor)
        if not factor.any():
            return factor[0], np.eye(len(factor))
        values, vectors = np.linalg.eigh(
            factor + self._noise(ones, self.u * np.linalg.eigvalsh(factor)[-1])
        )
        return values[::-1], (vectors + self._noise(ones, self.u))[:, ::-1]

    def diagonal(self, factor: Floats) -> Floats:
        return factor.diagonal()

    def times(self, factor: Floats, matrix: Floats) -> Floats:
        return self.matmul(factor, matrix)

    def quintic(self, matrix: Floats, steps: list[list[float]]) -> Floats:
        """In bfloat16, a product is summed in float32, and then rounded like any other result."""

        def rounded(array: Floats) -> Floats:
            u = _BFLOAT16_ROUNDING if self.profile == "bfloat16" else self.u
            return np.asarray(array + self._noise(array, u))

        tall = len(matrix) > matrix.shape[1]
        x = rounded(matrix.T if tall else matrix) * rounded(np.ones(1))  # The norm is rounded too.
        for a, b, c in steps:
            gram = rounded(self.matmul(x, x.T))
            polynomial = rounded(rounded(b * gram) + rounded(c * self.matmul(gram, gram)))
            x = rounded(rounded(a * x) + rounded(self.matmul(polynomial, x)))
        return x.T if tall else x

    def _noise(self, sizes: Any, u: float) -> Any:
        return self._random.uniform(-u, u, np.shape(sizes)) * sizes

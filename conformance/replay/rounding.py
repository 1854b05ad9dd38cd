"""Imitate the rounding of another right implementation, to see how far it moves the reference."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import array_api_compat.numpy
import numpy as np

from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Backend, Entries
from shampoo_ref.methods import Muon

T = TypeVar("T")

# The standard deviation of one rounding's relative error, in machine epsilons, at its largest.
ONE_ROUNDING = 12**-0.5


class NoisyBackend(Backend):
    """NumPy, with a random relative error of about `noise` in every sum, product and solver.

    With the same seed, `noise` and `-noise` make opposite errors.
    """

    def __init__(self, noise: float, seed: int) -> None:
        super().__init__(array_api_compat.numpy)
        self._noise, self._rng = noise, np.random.default_rng(seed)

    def disturb(self, array: Array, scale: Array) -> Array:
        """`array`, with an error in each entry that is relative to `scale`."""
        draws = self._rng.standard_normal(array.shape, dtype=np.float32)
        return (array + draws * (self._noise * scale)).astype(array.dtype)

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        kept, added = keep * old, weight * new
        return self.disturb(kept + added, np.hypot(kept, added))

    def matmul(self, left: Array, right: Array) -> Array:
        """The error follows the terms of each sum, which may be far larger than the sum."""
        (a, a_peak), (b, b_peak) = _scaled(left), _scaled(right)
        return self.disturb(left @ right, np.sqrt((a * a) @ (b * b)) * a_peak * b_peak)

    def gram(self, rows: Array) -> Array:
        return _symmetric(self.matmul(rows, rows.mT))

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """A solver's error follows the whole matrix's norm, so small eigenvalues suffer most.

        The gradients' rounding does not show this, and NumPy's `eigh` always works in float64.
        """
        values, vectors = super().eigh(_symmetric(self._normwise(matrices)))
        # They may also all move one way, as in code without our floor of 4u‖A‖ under the ridge.
        shift = self._noise * np.linalg.vector_norm(values, axis=-1, keepdims=True)
        return values + shift, self._normwise(vectors, axis=-2)

    def batched(self, function: Callable[[Array], T], stack: Array) -> T:
        """QR and the SVD. The error of each column follows that column's norm."""
        return function(self._normwise(stack, axis=-2))

    def _normwise(self, matrices: Array, axis: int | tuple[int, int] = (-2, -1)) -> Array:
        norms = np.linalg.vector_norm(matrices, axis=axis, keepdims=True)
        return self.disturb(matrices, norms / math.sqrt(matrices.shape[-2]))


class FoldingMuon(Muon):
    """A recorded Muon has taken each tensor as its first axis against the rest."""

    folds_tensors = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class NarrowMuon(FoldingMuon):
    """Muon as it is usually written for 16 bits. Our own iteration would round quite differently.

    It runs on a `NoisyBackend`. `boost` is how much coarser the iteration is than the state.
    """

    boost: float = 1.0

    def direction(self, step: Step, state: Entries) -> Entries:
        def rounded(array: Array) -> Array:
            return cast(NoisyBackend, step.backend).disturb(array, self.boost * array)

        rows = step.shape[0] if len(step.shape) > 1 else 1
        y = rounded(np.reshape(state["signal"], (step.blocks, rows, -1)))
        columns = y.shape[2]
        y = y.mT if rows > columns else y
        norms = np.linalg.matrix_norm(y.astype(np.float64), keepdims=True).astype(y.dtype)
        y = rounded(y / rounded(np.maximum(norms, 1e-7)))  # The floor of torch.optim.Muon.
        for a, b, c in self.quintics:
            gram = rounded(y @ y.mT)
            y = rounded(a * y + rounded(c * gram @ gram + b * gram) @ y)
        y = y.mT if rows > columns else y
        return {"direction": np.reshape(self.gain(rows, columns) * y, step.grad.shape)}


def _scaled(array: Array) -> tuple[Array, Any]:
    """Each block over its largest entry, so that it can be squared, and that entry."""
    peak = np.max(abs(array), axis=(-2, -1), keepdims=True) + np.finfo(array.dtype).smallest_normal
    return array / peak, peak


def _symmetric(matrices: Array) -> Array:
    return np.tril(matrices) + np.tril(matrices, -1).mT

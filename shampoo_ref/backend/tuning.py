"""What a backend may make faster. An override here changes nothing but time and rounding."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

from shampoo_ref.backend.aliases import Array

_MODERATE = 1e11


class Tuning:
    xp: Any

    # Kernels

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        return keep * old + weight * new

    def combine(self, weights: Sequence[float], arrays: Sequence[Array]) -> Array:
        """Σ weight·array. The first array has the result's shape."""
        total = weights[0] * arrays[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total += weight * array
        return total

    def blend_squares(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        return self.blend(old, keep, new * new, weight)

    def over_root(self, gain: Array, stack: Array, squares: Array, eps: Array) -> Array:
        """gain·stack / (√squares + eps)."""
        return gain * stack / (self.xp.sqrt(squares) + eps)

    def matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def gram(self, rows: Array) -> Array:
        """rows·rowsᵀ, which a backend may compute with half the work."""
        return self.matmul(rows, rows.mT)

    def blend_gram(self, old: Array, keep: Array, rows: Array, weight: Array) -> Array:
        return self.blend(old, keep, self.gram(rows), weight)

    def magnitude(self, array: Array) -> Array:
        """A whole array's norm, to `read`. It is infinite if the squares overflow."""
        return self.xp.sum(array * array) ** 0.5

    def magnitudes(self, arrays: Sequence[Array], device: Any) -> list[Array]:
        costs = [math.prod(array.shape) for array in arrays]
        return self.map(self.magnitude, arrays, costs, device)

    def peaks(self, stack: Array) -> Array:
        """Each block's largest absolute entry."""
        return self.xp.max(self.xp.abs(stack), axis=tuple(range(1, stack.ndim)))

    def norms(self, stack: Array) -> Array:
        """Each block's Frobenius norm. The squares may overflow or underflow."""
        return self.xp.linalg.vector_norm(stack, axis=tuple(range(1, stack.ndim)))

    def looks_freely(self, array: Array) -> bool:
        """Whether reading this array's values on the host costs next to nothing."""
        return False

    def are_moderate(self, norms: Array) -> bool:
        """Whether a free look shows that no square behind them overflowed, or underflowed."""
        if not self.looks_freely(norms):
            return False
        values = norms.tolist()
        return bool(sum(values) < _MODERATE and min(values, default=1) > 1 / _MODERATE)

    def cholesky_solver(self, matrices: Array) -> Callable[[Array], Array] | None:
        """The function B ↦ M⁻¹B for positive definite M, if the library can keep a factor."""
        return None

    def contiguous(self, array: Array) -> Array:
        """`array` in row-major order: a product's rounding can depend on its operands' strides."""
        return self.xp.reshape(self.xp.reshape(array, (-1,)), array.shape)

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[Array]:
        ends = accumulate(sizes)
        return [array[end - size : end, ...] for size, end in zip(sizes, ends, strict=True)]

    # Scheduling

    def map[T, R](
        self, function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], device: Any
    ) -> list[R]:
        """Apply `function` to independent items, whose costs are roughly `flops`."""
        return [function(item) for item in items]

    def between_maps(self, flops: Sequence[float], device: Any) -> AbstractContextManager[Any]:
        """The context of light work that comes between two calls of `map` with these `flops`."""
        return nullcontext()

    def workers(self, device: Any) -> int:
        """The most items that `map` works on at once."""
        return 1

    def if_any[T](self, flags: Array, function: Callable[[], T], otherwise: T) -> T:
        """`function()`, which comes to `otherwise` if no flag is set. Where a look at the flags
        is cheap, it need not run."""
        return function() if not self.looks_freely(flags) or any(flags.tolist()) else otherwise

    def eigh_cost(self, matrices: Array) -> float:
        """How many products of these matrices take as long as `eigh`. 0 leaves them to `eigh`."""
        return 0

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        """How many of `total` numbers, whose step costs `flops`, one stack should hold.

        This default fits a CPU's cache.
        """
        return 2**18

    def small_model(self, device: Any) -> float:
        """Up to this many numbers, it is quicker to stage a whole step than to screen it."""
        return 2**20

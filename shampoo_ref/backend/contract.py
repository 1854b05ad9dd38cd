"""The seams at which backends differ. The defaults suit any eager Array API library."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import array_api_compat
import numpy as np

from shampoo_ref.backend.aliases import Array

T = TypeVar("T")
R = TypeVar("R")


class Backend:
    """An Array API namespace, and the few operations that an adapter may do its own way."""

    solver_errors: tuple[type[Exception], ...] = (np.linalg.LinAlgError,)

    def __init__(self, xp: Any) -> None:
        self.xp = xp

    # Control

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context of a step. The step finds overflow itself, so warnings are noise."""
        return np.errstate(all="ignore")

    def on_device(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        """The context of any work on arrays that are on `device`."""
        return contextlib.nullcontext()

    def read(self, scalar: Array) -> float:
        """Bring one number back to the host. On a GPU, this waits for all the work before it."""
        return float(scalar)

    def holds(self, flag: Array) -> bool:
        return bool(flag)

    def cond(self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if self.holds(flag) else if_false()

    def while_loop(self, keep_going: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
        while self.holds(keep_going(carry)):
            carry = body(carry)
        return carry

    def batched(self, function: Callable[[Array], T], stack: Array) -> T:
        """Apply a LAPACK function, such as `xp.linalg.qr`, to a stack."""
        return function(stack)

    def redo(
        self, missed: Array, results: Array, function: Callable[..., Array], stacks: Sequence[Array]
    ) -> Array:
        """`results`, with `function` of `stacks` in place of each block that `missed`."""
        xp = self.xp
        if self.holds(xp.all(~missed)):
            return results
        if self.holds(xp.all(missed)):
            return function(*stacks)
        (chosen,) = xp.nonzero(missed)
        redone = function(*(xp.take(stack, chosen, axis=0) for stack in stacks))
        places = xp.arange(results.shape[0], device=self.device(results))
        behind = xp.cumulative_sum(xp.astype(missed, places.dtype)) + (results.shape[0] - 1)
        return xp.take(xp.concat([results, redone]), xp.where(missed, behind, places), axis=0)

    def map(
        self, function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], device: Any
    ) -> list[R]:
        """Apply `function` to independent items, whose costs are roughly `flops`."""
        return [function(item) for item in items]

    # Kernels

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        return keep * old + weight * new

    def combine(self, weights: Sequence[float], arrays: Sequence[Array]) -> Array:
        """Σ weight·array. The first array has the result's shape."""
        total = weights[0] * arrays[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total += weight * array
        return total

    def norms(self, stack: Array) -> Array:
        """Each block's Frobenius norm. The squares may overflow or underflow."""
        return self.xp.linalg.vector_norm(stack, axis=tuple(range(1, stack.ndim)))

    def norms_if_moderate(self, stack: Array) -> Array | None:
        """`norms`, if a look at them is free and shows that the squares were in range."""
        return None

    def matmul(self, left: Array, right: Array) -> Array:
        return left @ right

    def gram(self, rows: Array) -> Array:
        """rows·rowsᵀ, which a backend may compute with half the work."""
        return self.matmul(rows, rows.mT)

    def blend_gram(self, old: Array, keep: Array, rows: Array, weight: Array) -> Array:
        return self.blend(old, keep, self.gram(rows), weight)

    def checksum(self, arrays: Sequence[Array]) -> Array:
        """The quickest screen for NaN and inf: a sum, which may also just overflow."""
        return sum(map(self.xp.sum, arrays[1:]), self.xp.sum(arrays[0]))

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Eigenvalues, in no set order, and eigenvectors of a stack; NaN if the solver fails."""
        xp = self.xp
        # Reversing the coordinates is exact, and sends a solver that failed down another path.
        for reverse in (False, True):
            with contextlib.suppress(*self.solver_errors):
                values, vectors = xp.linalg.eigh(
                    xp.flip(matrices, axis=(1, 2)) if reverse else matrices
                )
                if math.isfinite(self.read(self.checksum([values, vectors]))):
                    return values, xp.flip(vectors, axis=1) if reverse else vectors
        return matrices[:, 0, :] * math.nan, matrices * math.nan

    def solve(self, matrices: Array, right: Array) -> Array:
        """The solution of each system in a stack; NaN if the solver fails."""
        try:
            return self.xp.linalg.solve(matrices, right)
        except self.solver_errors:
            return right * math.nan

    def cholesky_solver(self, matrices: Array) -> Callable[[Array], Array] | None:
        """The function B ↦ M⁻¹B for positive definite M, if the library can keep a factor."""
        return None

    # Arrays and devices

    def device(self, array: Array) -> Any:
        return array_api_compat.device(array)

    def contiguous(self, array: Array) -> Array:
        """`array` in row-major order: a product's rounding can depend on its operands' strides."""
        return self.xp.reshape(self.xp.reshape(array, (-1,)), array.shape)

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[Array]:
        ends = accumulate(sizes)
        return [array[end - size : end, ...] for size, end in zip(sizes, ends, strict=True)]

    def to_numpy(self, array: Array) -> Array:
        return np.from_dlpack(array, device="cpu").copy()

    def move(self, array: Array, device: Any) -> Array:
        """A copy, on `device`, of one of this backend's arrays or of a NumPy array."""
        return self.xp.asarray(array, device=device, copy=True)

    def is_dense(self, array: Any) -> bool:
        """Whether `array` is an ordinary array of this backend."""
        return (
            array_api_compat.is_array_api_obj(array)
            and array_api_compat.array_namespace(array) is self.xp
            and not isinstance(array, np.matrix | np.ma.MaskedArray)
            and not getattr(array, "is_sparse", False)
        )

    def has_dtype(self, name: str, device: Any) -> bool:
        return name in self.xp.__array_namespace_info__().dtypes(device=device)

    def eigh_cost(self, matrices: Array) -> float:
        """How many products of these matrices take as long as `eigh`. 0 leaves them to `eigh`."""
        return 0

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        """How many of `total` numbers, whose step costs `flops`, one stack should hold.

        This default fits a CPU's cache.
        """
        return 2**18

    def memory(self, device: Any) -> float:
        """The device's total memory in bytes."""
        if not hasattr(os, "sysconf"):
            return math.inf
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

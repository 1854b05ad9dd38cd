"""What a backend must mean. A wrong override here gives a wrong result."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat
import numpy as np

from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.backend.host import host_memory

MOST_MATRICES = 2**14  # In one call of a solver. CUDA's batched eigh fails at about 32,000.


class Contract:
    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.solver_message = ""  # Of the last solver that raised, for the step's error.

    # Control

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context of a step. The step finds overflow itself, so warnings are noise."""
        return np.errstate(all="ignore")

    def on_device(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        """The context of any work on arrays that are on `device`."""
        return contextlib.nullcontext()

    def read(self, scalars: Sequence[Array]) -> list[float]:
        """Bring one device's numbers to the host. On a GPU, this waits for the work before it."""
        return list(map(float, scalars))

    def holds(self, flag: Array) -> bool:
        return bool(flag)

    def cond[T](self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if self.holds(flag) else if_false()

    def while_loop[T](
        self, keep_going: Callable[[T], Array], body: Callable[[T], T], carry: T
    ) -> T:
        while self.holds(keep_going(carry)):
            carry = body(carry)
        return carry

    def redo(
        self, missed: Array, kept: Entries, function: Callable[[Entries], Entries], given: Entries
    ) -> Entries:
        """`kept`, with `function` of the `given` stacks in place of each block that `missed`.

        Only those blocks are computed. An entry that `kept` lacks is NaN for the others.
        """
        xp = self.xp
        if self.holds(xp.all(~missed)):
            return kept
        if self.holds(xp.all(missed)):
            return kept | function(given)
        (chosen,) = xp.nonzero(missed)
        redone = function({name: xp.take(stack, chosen, axis=0) for name, stack in given.items()})
        count = missed.shape[0]
        places = xp.arange(count, device=self.device(missed))
        behind = xp.cumulative_sum(xp.astype(missed, places.dtype)) + (count - 1)
        order, found = xp.where(missed, behind, places), dict(kept)
        for name, new in redone.items():
            old = kept[name] if name in kept else xp.take(new * math.nan, 0 * places, axis=0)
            found[name] = xp.take(xp.concat([old, new]), order, axis=0)
        return found

    # Solvers

    @property
    def solver_errors(self) -> tuple[type[Exception], ...]:
        return (np.linalg.LinAlgError,)

    def batched[T](self, function: Callable[[Array], T], stack: Array) -> T:
        """Apply a LAPACK function, such as `xp.linalg.qr`, to a stack."""
        result: T = self.in_batches(function, stack)
        return result

    def in_batches(
        self, function: Callable[[Array], Any], stack: Array, most: int = MOST_MATRICES
    ) -> Any:
        """`function` gives a stack, or a tuple of them."""
        if stack.shape[0] <= most:
            return function(stack)
        starts = range(0, stack.shape[0], most)
        parts = [function(stack[at : min(at + most, stack.shape[0]), ...]) for at in starts]
        if isinstance(parts[0], tuple):
            return tuple(map(self.xp.concat, zip(*parts, strict=True)))
        return self.xp.concat(parts)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        """Eigenvalues, in no set order, and eigenvectors of a stack; NaN if both solvers fail."""
        xp = self.xp
        for solve in (self.eigh_by_library, self.eigh_by_svd):
            try:
                values, vectors = solve(matrices)
            except self.solver_errors as error:
                self.solver_message = str(error)
            else:
                if self.holds(xp.isfinite(xp.sum(values) + xp.sum(vectors))):
                    return values, vectors
        return matrices[:, 0, :] * math.nan, matrices * math.nan

    def eigh_by_library(self, matrices: Array) -> Any:
        return self.in_batches(self.xp.linalg.eigh, matrices)

    def eigh_by_svd(self, matrices: Array) -> tuple[Array, Array]:
        """The fallback. A + ‖A‖I is positive, so its singular vectors are A's eigenvectors."""
        xp = self.xp
        finite = xp.where(xp.isfinite(matrices), matrices, xp.zeros_like(matrices))  # NaN can hang.
        identity = xp.eye(finite.shape[1], dtype=finite.dtype, device=self.device(finite))
        shifted = finite + xp.linalg.matrix_norm(finite, keepdims=True) * identity
        vectors = self.batched(lambda stack: xp.linalg.svd(stack)[0], shifted)
        return xp.sum(vectors * (matrices @ vectors), axis=1), vectors

    def solve(self, matrices: Array, right: Array) -> Array:
        """The solution of each system in a stack; NaN if the solver fails."""
        try:
            return self.xp.linalg.solve(matrices, right)
        except self.solver_errors as error:
            self.solver_message = str(error)
            return right * math.nan

    # Arrays and devices

    def device(self, array: Array) -> Any:
        return array_api_compat.device(array)

    def find_device(self, wanted: Any = None) -> Any:
        """The library's own form of a device. None is the one for state that cannot stay put."""
        return self.device(self.xp.empty(0, dtype=self.xp.float32, device=wanted))

    def to_numpy(self, array: Array) -> Array:
        return np.from_dlpack(array, device="cpu").copy()

    def move(self, array: Array, device: Any) -> Array:
        """A copy, on `device`, of one of this backend's arrays or of a NumPy array."""
        return self.xp.asarray(array, device=device, copy=True)

    def round_to(self, array: Array, dtype: str) -> Array:
        """The nearest numbers that `dtype` holds, in the array's own dtype."""
        return self.xp.astype(self.xp.astype(array, getattr(self.xp, dtype)), array.dtype)

    def divide(self, stack: Array, scales: Array) -> Array:
        """Each block over its own scale, even if the stack is itself a quotient.

        A compiler must not make a/b/c into a/(b·c), where a tiny b·c would underflow.
        """
        return stack / scales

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

    def memory(self, device: Any) -> float:
        """The most bytes that this process can hold on the device."""
        return host_memory()

    # Only for a backend that updates parameters in place

    def address(self, array: Array) -> int:
        """Where the first entry lies in memory."""
        return int(array.__array_interface__["data"][0])

    def strides(self, array: Array) -> Sequence[int]:
        """The bytes between neighbours along each axis."""
        return tuple(array.strides)

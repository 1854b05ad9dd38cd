"""The seams at which array libraries differ. The defaults suit any eager Array API library.

`Contract` is what a backend must get right, and `Tuning` is what it may make faster.
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any

import array_api_compat
import numpy as np

# Type aliases. The Array API has no static array type yet, so arrays are `Any`.

type Array = Any
type Shape = tuple[int, ...]

# An array, or nested lists, tuples and dicts of arrays.
type Tree = Any

# The named arrays that a method keeps for a stack. Each has the block axis first.
type Entries = dict[str, Array]


@functools.lru_cache(typed=True)  # One library's dtypes are not to be compared with another's.
def dtype_name(dtype: Any) -> str:
    """Such as "float32", whichever library it is from."""
    return str(dtype).rpartition(".")[2]


# How much of the host's memory this process may use.

# By the controllers that /proc/self/cgroup lists: version 2 has none, and version 1 "memory".
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def host_memory(root: Path = Path("/")) -> float:
    """The machine's memory in bytes, or the least limit of the containers around this process."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents) if controllers in _LIMIT_FILES else ():
            file = root / "sys/fs/cgroup" / controllers / level / _LIMIT_FILES[controllers]
            with contextlib.suppress(OSError, ValueError):  # No such level, or "max".
                limits.append(int(file.read_text()))
    return min(limits)


# What the pure core needs of an array library: these parts of the Array API.

_FUNCTIONS = """__array_namespace_info__ abs all any arange argsort asarray asin astype bool
    broadcast_to clip concat copysign cos cumulative_sum empty expm1 eye finfo float32 floor
    full_like iinfo int32 isdtype isfinite isinf isnan log log1p log2 max maximum min minimum
    nonzero ones_like permute_dims pi reshape sign sin sqrt stack sum take take_along_axis uint8
    where zeros zeros_like"""
_LINEAR_ALGEBRA = "diagonal eigh eigvalsh matrix_norm qr solve svd vector_norm"
_ATTRIBUTES = "device mT"


def require_array_api(xp: Any, array: Array) -> None:
    """Refuse a library that a step would fail on, with all that it lacks."""
    linalg = getattr(xp, "linalg", None)
    missing = [f"linalg.{name}" for name in _LINEAR_ALGEBRA.split() if not hasattr(linalg, name)]
    missing += [name for name in _FUNCTIONS.split() if not hasattr(xp, name)]
    # By `dir`, since reading mT raises for a vector.
    missing += [f"array.{name}" for name in _ATTRIBUTES.split() if name not in dir(array)]
    if missing:
        library = xp.__name__.removeprefix("array_api_compat.")
        raise TypeError(
            f"{library} lacks these parts of the Array API, which a step needs: "
            f"{', '.join(missing)}. Convert the arrays, for example to NumPy's"
        )


# What a backend must mean. A wrong override here gives a wrong result.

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


# What a backend may make faster. An override here changes nothing but time and rounding.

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


__all__ = ["Array", "Backend", "Entries", "Shape", "Tree", "dtype_name"]


class Backend(Contract, Tuning):
    """An Array API namespace, with what an adapter must get right and what it may make faster."""

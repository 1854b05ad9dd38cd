"""In-place optimizers for CuPy arrays: `AdamWShampoo([w, b], lr=0.02).step([gw, gb])`."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx

from shampoo_ref import methods
from shampoo_ref.adapters import tuning
from shampoo_ref.adapters.inplace import InPlaceOptimizer, optimizer_class
from shampoo_ref.backend import Array, Backend

# CuPy's side of the core's seams.

# Each takes one pass through memory, where CuPy's operators would take three or four.
_BLEND = cupy.ElementwiseKernel(
    "T old, T keep, T fresh, T weight", "T out", "out = keep * old + weight * fresh", "blend"
)
_BLEND_SQUARES = cupy.ElementwiseKernel(
    "T old, T keep, T fresh, T weight",
    "T out",
    "out = keep * old + weight * (fresh * fresh)",
    "blend_squares",
)
_OVER_ROOT = cupy.ElementwiseKernel(
    "T gain, T stack, T squares, T eps",
    "T out",
    "out = gain * stack / (sqrt(squares) + eps)",
    "over_root",
)


def _suit_a_kernel(*operands: Array) -> bool:
    """A kernel takes numbers, and arrays of one floating dtype."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, cupy.ndarray)]
    return len(set(dtypes)) == 1 and dtypes[0].kind == "f"


def _as_matrices(stack: Array) -> Array:
    """CuPy gives each result of a reduction to one multiprocessor, so rows go first."""
    return stack.reshape(len(stack), stack.shape[1], math.prod(stack.shape[2:]))


class CuPyBackend(Backend):
    def on_device(self, device: Any) -> Any:
        return device  # CuPy runs every kernel on the current device.

    def scope(self) -> Any:
        return cupyx.errstate(linalg="raise")  # CuPy ignores its solvers' status by default.

    @property
    def solver_errors(self) -> tuple[type[Exception], ...]:
        """Naming cuSOLVER loads it, so this waits until a solver has raised."""
        return (*super().solver_errors, cupy.cuda.cusolver.CUSOLVERError)

    def eigh_by_library(self, matrices: Array) -> Any:
        """CuPy sends any stack to Jacobi's method, and only a lone matrix to `syevd`."""
        if matrices.shape[1] <= tuning.MOST_FOR_JACOBI:
            return super().eigh_by_library(matrices)
        values, vectors = zip(*map(cupy.linalg.eigh, matrices), strict=True)
        return cupy.stack(values), cupy.stack(vectors)

    def find_device(self, wanted: Any = None) -> Any:
        if isinstance(wanted, cupy.cuda.Device):
            wanted = wanted.id
        match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", "cuda" if wanted is None else str(wanted))
        if not match:
            raise ValueError('CuPy keeps arrays only on a GPU, such as "cuda" or "cuda:1"')
        if match[1] is None:
            return cupy.cuda.Device()
        count = cupy.cuda.runtime.getDeviceCount()
        if int(match[1]) >= count:
            raise ValueError(f"CuPy sees no GPU after cuda:{count - 1}")
        return cupy.cuda.Device(int(match[1]))

    def read(self, scalars: Sequence[Array]) -> list[float]:
        return list(cupy.stack(scalars).tolist()) if scalars else []

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        operands = old, keep, new, weight
        return _BLEND(*operands) if _suit_a_kernel(*operands) else super().blend(*operands)

    def combine(self, weights: Sequence[float], arrays: Sequence[Array]) -> Array:
        total, keep = arrays[0], weights[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total, keep = self.blend(total, keep, array, weight), 1
        return total if keep == 1 else keep * total

    def blend_squares(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        operands = old, keep, new, weight
        if _suit_a_kernel(*operands):
            return _BLEND_SQUARES(*operands)
        return super().blend_squares(*operands)

    def over_root(self, gain: Array, stack: Array, squares: Array, eps: Array) -> Array:
        operands = gain, stack, squares, eps
        return _OVER_ROOT(*operands) if _suit_a_kernel(*operands) else super().over_root(*operands)

    def peaks(self, stack: Array) -> Array:
        if stack.ndim < 3:
            return super().peaks(stack)
        return abs(_as_matrices(stack)).max(axis=2).max(axis=1)

    def norms(self, stack: Array) -> Array:
        if stack.ndim < 3:
            return super().norms(stack)
        return cupy.sqrt(cupy.square(_as_matrices(stack)).sum(axis=2).sum(axis=1))

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def small_model(self, device: Any) -> float:
        return tuning.GPU_SMALL_MODEL

    def contiguous(self, array: Array) -> Array:
        return cupy.ascontiguousarray(array)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def move(self, array: Array, device: Any) -> Array:
        with device:
            return cupy.array(array)

    def has_dtype(self, name: str, device: Any) -> bool:
        return True

    def eigh_cost(self, matrices: Array) -> float:
        digits = matrices.device.compute_capability  # Such as "90".
        capability = f"{digits[:-1]}.{digits[-1]}"
        return tuning.gpu_eigh_cost(capability, 8 * matrices.itemsize, matrices.shape[1])

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        return tuning.GPU_STACK_ENTRIES

    def memory(self, device: Any) -> float:
        return float(device.mem_info[1])


def from_method[**P](method: Callable[P, methods.Method]) -> type[InPlaceOptimizer[P]]:
    """A CuPy optimizer class that takes the parameters, then the method's options."""
    return optimizer_class(method, CuPyBackend(array_api_compat.cupy), __name__)


AdamWShampoo = from_method(methods.AdamWShampoo)
Shampoo = from_method(methods.Shampoo)
FullMatrixAdaGrad = from_method(methods.FullMatrixAdaGrad)
SOAP = from_method(methods.SOAP)
KLShampoo = from_method(methods.KLShampoo)
Muon = from_method(methods.Muon)

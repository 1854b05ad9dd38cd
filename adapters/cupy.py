"""In-place optimizers for CuPy arrays: `AdamWShampoo([w, b], lr=0.02).step([gw, gb])`."""

from collections.abc import Callable
from typing import Any, ParamSpec

import array_api_compat.cupy
import cupy
import cupyx

from shampoo_ref import methods
from shampoo_ref.adapters.inplace import InPlaceOptimizer, optimizer_class
from shampoo_ref.aliases import Array
from shampoo_ref.backend import GPU_STACK_ENTRIES, Backend

P = ParamSpec("P")


class CuPyBackend(Backend):
    def on_device(self, device: Any) -> Any:
        return device  # CuPy runs every kernel on the current device.

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        with cupyx.errstate(linalg="raise"):  # CuPy ignores the solver's status by default.
            return super().eigh(matrices)

    def contiguous(self, array: Array) -> Array:
        return cupy.ascontiguousarray(array)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def move(self, array: Array, device: Any) -> Array:
        with device:
            return cupy.array(array)

    def has_dtype(self, name: str, device: Any) -> bool:
        return True

    def stack_entries(self, device: Any) -> float:
        return GPU_STACK_ENTRIES

    def memory(self, device: Any) -> float:
        return float(device.mem_info[1])


def from_method(method: Callable[P, methods.Method]) -> type[InPlaceOptimizer[P]]:
    """A CuPy optimizer class that takes the parameters, then the method's options."""
    return optimizer_class(method, CuPyBackend(array_api_compat.cupy), __name__)


AdamWShampoo = from_method(methods.AdamWShampoo)
Shampoo = from_method(methods.Shampoo)
FullMatrixAdaGrad = from_method(methods.FullMatrixAdaGrad)

"""In-place optimizers for NumPy arrays: `AdamWShampoo([w, b], lr=0.02).step([gw, gb])`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import array_api_compat.numpy
import numpy as np

from shampoo_ref import methods
from shampoo_ref.adapters import tuning
from shampoo_ref.adapters.inplace import InPlaceOptimizer, optimizer_class
from shampoo_ref.backend import Array, Backend

# Below this, waking a thread and sharing the GIL cost more than they save.
_MIN_FLOPS_PER_WORKER = 4e7


class NumPyBackend(Backend):
    def __init__(self) -> None:
        super().__init__(array_api_compat.numpy)

    def map[T, R](
        self, function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], device: Any
    ) -> list[R]:
        workers = tuning.count_workers(flops, _MIN_FLOPS_PER_WORKER, _blas_threads)
        if workers == 1:
            return super().map(function, items, flops, device)
        with _blas().limit(limits=_blas_threads() // workers):
            return tuning.spread_over_threads(function, items, flops, workers, self.scope)

    def workers(self, device: Any) -> int:
        return _blas_threads()

    def magnitude(self, array: Array) -> Array:
        flat = array.ravel("K")
        return math.sqrt(np.einsum("i,i", flat, flat))  # `dot` would wake BLAS's threads.

    def norms(self, stack: Array) -> Array:
        flat = stack.reshape(len(stack), math.prod(stack.shape[1:]))
        return np.sqrt(np.vecdot(flat, flat))

    def looks_freely(self, array: Array) -> bool:
        return True

    def device(self, array: Array) -> Any:
        return "cpu"

    def has_dtype(self, name: str, device: Any) -> bool:
        return True

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def eigh_cost(self, matrices: Array) -> float:
        return tuning.cpu_eigh_cost("numpy", 8 * matrices.itemsize, matrices.shape)

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        return tuning.cpu_stack_entries(total, flops, _MIN_FLOPS_PER_WORKER)

    def is_dense(self, array: Any) -> bool:
        return type(array) is np.ndarray or super().is_dense(array)


BACKEND = NumPyBackend()


@functools.cache
def _blas() -> Any:
    import threadpoolctl  # Importing it sets an environment variable.

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    """The user's limit. It is 1 for a BLAS that cannot be limited, which is then left alone."""
    return min((library.num_threads for library in _blas().lib_controllers), default=1)


def from_method[**P](method: Callable[P, methods.Method]) -> type[InPlaceOptimizer[P]]:
    """A NumPy optimizer class that takes the parameters, then the method's options."""
    return optimizer_class(method, BACKEND, __name__)


AdamWShampoo = from_method(methods.AdamWShampoo)
Shampoo = from_method(methods.Shampoo)
FullMatrixAdaGrad = from_method(methods.FullMatrixAdaGrad)
SOAP = from_method(methods.SOAP)
KLShampoo = from_method(methods.KLShampoo)
Muon = from_method(methods.Muon)

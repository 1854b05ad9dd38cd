"""CuPy's side of the core's seams."""

import re
from collections.abc import Sequence
from typing import Any

import cupy
import cupyx

from shampoo_ref.adapters.tuning import gpu
from shampoo_ref.backend import Array, Backend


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
        if matrices.shape[1] <= gpu.MOST_FOR_JACOBI:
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

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def small_model(self, device: Any) -> float:
        return gpu.SMALL_MODEL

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
        return gpu.eigh_cost(capability, 8 * matrices.itemsize, matrices.shape[1])

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        return gpu.STACK_ENTRIES

    def memory(self, device: Any) -> float:
        return float(device.mem_info[1])

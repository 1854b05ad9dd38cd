"""JAX's side of the core's seams, and true float64 whatever the user's x64 setting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.aliases import Array
from shampoo_ref.backend import Backend

T = TypeVar("T")


class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__(jnp)

    def cond(self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        result: T = jax.lax.cond(flag, if_true, if_false)
        return result

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        def solve(matrix: Array) -> tuple[Array, Array]:
            values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
            return values, vectors

        if jax.default_backend() != "cpu":
            return solve(matrices)
        # Batched calls that run side by side deadlock in XLA's CPU thread pool.
        values, vectors = jax.lax.map(solve, matrices)
        return values, vectors

    def device(self, array: Array) -> Any:
        return None  # The compiler places every array.

    def contiguous(self, array: Array) -> Array:
        return array

    def to_numpy(self, array: Array) -> Array:
        return np.array(array)

    def is_dense(self, array: Any) -> bool:
        return isinstance(array, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)

    def has_dtype(self, name: str, device: Any) -> bool:
        return name == "float32" or jax.default_backend() in ("cpu", "gpu")

    def memory(self, device: Any) -> float:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return limit * jax.device_count() if limit else super().memory(device) * jax.process_count()


@contextlib.contextmanager
def precision(state_dtype: str) -> Iterator[None]:
    """Real float64 if the state needs it, and never TF32. The user's configuration is untouched."""
    wide = jax.enable_x64(True) if state_dtype == "float64" else contextlib.nullcontext()
    with wide, jax.default_matmul_precision("highest"):
        yield


def pack(array: Array) -> Array:
    """float64 as pairs of uint32, which a `jit` without x64 cannot truncate."""
    return jax.lax.bitcast_convert_type(array, jnp.uint32) if array.dtype == "float64" else array


def unpack(array: Array) -> Array:
    return jax.lax.bitcast_convert_type(array, jnp.float64) if array.dtype == "uint32" else array

"""JAX's side of the core's seams, and true float64 whatever the user's x64 setting."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters import tuning
from shampoo_ref.backend import Array, Backend, Entries


class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__(jnp)

    def cond[T](self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        result: T = jax.lax.cond(flag, if_true, if_false)
        return result

    def while_loop[T](
        self, keep_going: Callable[[T], Array], body: Callable[[T], T], carry: T
    ) -> T:
        return jax.lax.while_loop(keep_going, body, carry)

    def batched[T](self, function: Callable[[Array], T], stack: Array) -> T:
        if jax.default_backend() != "cpu":
            return function(stack)  # jaxlib divides a large batch itself.
        # Batched LAPACK calls that run side by side deadlock in XLA's CPU thread pool.
        result: T = jax.lax.map(function, stack)
        return result

    def redo(
        self, missed: Array, kept: Entries, function: Callable[[Entries], Entries], given: Entries
    ) -> Entries:
        def redo_block(block: tuple[Array, Entries, Entries]) -> Entries:
            miss, old, its = block
            return self.cond(miss, lambda: old | function(its), lambda: old)

        def redo_all() -> Entries:
            blocks = missed, *jax.tree.map(lambda x: x[:, None], (kept, given))
            return {name: x[:, 0] for name, x in jax.lax.map(redo_block, blocks).items()}

        return self.cond(missed.any(), redo_all, lambda: kept)

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        solve = functools.partial(jnp.linalg.eigh, symmetrize_input=False)
        values, vectors = self.batched(solve, matrices)
        found = jnp.isfinite(values.sum() + vectors.sum())
        return self.cond(found, lambda: (values, vectors), lambda: self.eigh_by_svd(matrices))

    def solve(self, matrices: Array, right: Array) -> Array:
        return self.batched(lambda system: jnp.linalg.solve(*system), (matrices, right))

    def cholesky_solver(self, matrices: Array) -> Callable[[Array], Array]:
        def substitute(system: tuple[Array, Array]) -> Array:
            return jax.scipy.linalg.cho_solve((system[0], True), system[1])

        lower = self.batched(jnp.linalg.cholesky, matrices)
        return lambda right: self.batched(substitute, (lower, right))

    def eigh_cost(self, matrices: Array) -> float:
        bits = 8 * matrices.dtype.itemsize
        if jax.default_backend() == "cpu":
            return tuning.cpu_eigh_cost("jax", bits, matrices.shape)
        capability = getattr(jax.local_devices()[0], "compute_capability", None)
        return tuning.gpu_eigh_cost(capability, bits, matrices.shape[1]) if capability else 0

    def device(self, array: Array) -> Any:
        return None  # The compiler places every array.

    def contiguous(self, array: Array) -> Array:
        return array

    def move(self, array: Array, device: Any) -> Array:
        return jnp.array(array)

    def to_numpy(self, array: Array) -> Array:
        return np.array(array)

    def round_to(self, array: Array, dtype: str) -> Array:
        # XLA may skip a cast there and back, but not one through the bits.
        bits = jax.lax.optimization_barrier(array.astype(dtype).view(jnp.uint16))
        return bits.view(dtype).astype(array.dtype)

    def divide(self, stack: Array, scales: Array) -> Array:
        return jax.lax.optimization_barrier(stack) / scales  # XLA would join two divisions.

    def is_dense(self, array: Any) -> bool:
        return isinstance(array, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)

    def has_dtype(self, name: str, device: Any) -> bool:
        return name == "float32" or jax.default_backend() in ("cpu", "gpu")

    def memory(self, device: Any) -> float:
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        if limit is None:
            return super().memory(device) * int(jax.process_count())
        return float(limit * jax.device_count())


BACKEND = JaxBackend()


@contextlib.contextmanager
def precision(state_dtype: str) -> Iterator[None]:
    """Real float64, no TF32, and the Array API's broadcasting. The user's settings come back."""
    wide = jax.enable_x64(True) if state_dtype == "float64" else contextlib.nullcontext()
    with (
        wide,
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def x64_is_off() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) != np.float64


def pack(array: Array) -> Array:
    """float64 as pairs of uint32, which a `jit` without x64 cannot truncate."""
    return jax.lax.bitcast_convert_type(array, jnp.uint32) if array.dtype == "float64" else array


def unpack(array: Array) -> Array:
    return jax.lax.bitcast_convert_type(array, jnp.float64) if array.dtype == "uint32" else array

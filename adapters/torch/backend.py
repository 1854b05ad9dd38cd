"""Torch's side of the core's seams."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat.torch
import torch

from shampoo_ref.adapters.torch import kernels
from shampoo_ref.adapters.torch.precision import full_precision
from shampoo_ref.adapters.tuning import cpu, gpu, threads
from shampoo_ref.backend import Array, Backend

# Below this, Torch's own threads do better than ours, which must share the GIL.
_MIN_FLOPS_PER_WORKER = 1e8


class TorchBackend(Backend):
    solver_errors = (torch.linalg.LinAlgError,)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        super().__init__(array_api_compat.torch)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return full_precision()

    # A dry run on the meta device has no values to refuse.

    def read(self, scalars: Sequence[Array]) -> list[float]:
        """They may lie on several devices. Each device is read once."""
        numbers = list(scalars)
        by_device = defaultdict(list)
        for at, scalar in enumerate(scalars):
            if not isinstance(scalar, float):
                by_device[scalar.device].append(at)
        for places in by_device.values():
            together = torch.stack([scalars[at] for at in places])
            values = [0.0] * len(places) if together.is_meta else together.tolist()
            for at, value in zip(places, values, strict=True):
                numbers[at] = value
        return numbers

    def holds(self, flag: Array) -> bool:
        return getattr(flag, "is_meta", False) or bool(flag)

    def while_loop[T](
        self, keep_going: Callable[[T], Array], body: Callable[[T], T], carry: T
    ) -> T:
        if getattr(keep_going(carry), "is_meta", False):
            return body(carry)
        return super().while_loop(keep_going, body, carry)

    def map[T, R](
        self, function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], device: Any
    ) -> list[R]:
        if (workers := _count_workers(flops, device)) > 1:
            return spread(function, items, flops, workers)
        return super().map(function, items, flops, device)

    def between_maps(self, flops: Sequence[float], device: Any) -> Any:
        """Once woken, Torch's threads would spin on the cores that ours are about to need."""
        if _count_workers(flops, device) > 1:
            return _openmp().limit(limits=1)
        return super().between_maps(flops, device)

    def workers(self, device: Any) -> int:
        return torch.get_num_threads() if device.type == "cpu" else 1

    def small_model(self, device: Any) -> float:
        return super().small_model(device) if device.type == "cpu" else gpu.SMALL_MODEL

    def magnitude(self, array: Array) -> Array:
        norm = torch.linalg.vector_norm(array)
        return norm.item() if array.is_cpu else norm

    def magnitudes(self, arrays: Sequence[Array], device: Any) -> list[Array]:
        if device.type == "cuda" and arrays and hasattr(torch, "_foreach_norm"):
            return kernels.norms_together(arrays)
        return super().magnitudes(arrays, device)

    def peaks(self, stack: Array) -> Array:
        if stack.is_cpu:  # There, the one pass of this norm is slower than two.
            return super().peaks(stack)
        return torch.linalg.vector_norm(stack, math.inf, dim=tuple(range(1, stack.ndim)))

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        if kernels.is_average(keep, weight):
            return torch.lerp(old, new, weight)
        return self.combine((keep, weight), (old, new))

    def combine(self, weights: Sequence[float], arrays: Sequence[Array]) -> Array:
        total = arrays[0] if weights[0] == 1 else arrays[0] * weights[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total = (total.add if total is arrays[0] else total.add_)(array, alpha=weight)
        return total

    def blend_squares(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        return (old * keep).addcmul_(new, new, value=weight)

    def over_root(self, gain: Array, stack: Array, squares: Array, eps: Array) -> Array:
        spread = squares.sqrt().add_(eps)
        return torch.addcdiv(stack.new_zeros(()), stack, spread, value=gain, out=spread)

    def norms(self, stack: Array) -> Array:
        return torch.linalg.vector_norm(stack, dim=tuple(range(1, stack.ndim)))

    def looks_freely(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def matmul(self, left: Array, right: Array) -> Array:
        return kernels.matmul(left, right)

    def gram(self, rows: Array) -> Array:
        return kernels.gram(rows)

    def blend_gram(self, old: Array, keep: Array, rows: Array, weight: Array) -> Array:
        return kernels.blend_gram(old, keep, rows, weight)

    def solve(self, matrices: Array, right: Array) -> Array:
        if not matrices.is_cpu:
            return super().solve(matrices, right)
        # After `torch.set_num_threads`, MKL's batched LU returns bad pivots for large matrices.
        return torch.cat(list(map(super().solve, matrices.split(1), right.split(1))))

    def device(self, array: Array) -> Any:
        return array.device

    def find_device(self, wanted: Any = None) -> Any:
        probe = torch.empty(0, device="cpu" if wanted is None else wanted)
        if probe.is_meta:
            raise ValueError("it holds no values")
        return probe.device

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def strides(self, array: Array) -> Sequence[int]:
        return [stride * array.itemsize for stride in array.stride()]

    def contiguous(self, array: Array) -> Array:
        return array.contiguous()

    def split(self, array: Array, sizes: Sequence[int]) -> Sequence[Array]:
        return [array] if len(sizes) == 1 else array.split_with_sizes(sizes)

    def to_numpy(self, array: Array) -> Array:
        return array.to("cpu", copy=True).numpy()

    def move(self, array: Array, device: Any) -> Array:
        if isinstance(array, torch.Tensor):
            return array.detach().to(device, copy=True)
        return torch.tensor(array, device=device)

    def is_dense(self, array: Any) -> bool:
        return isinstance(array, torch.Tensor) and array.layout is torch.strided

    def has_dtype(self, name: str, device: Any) -> bool:
        return device.type in ("cpu", "cuda", "meta") or super().has_dtype(name, device)

    def eigh_cost(self, matrices: Array) -> float:
        bits = 8 * matrices.element_size()
        if matrices.is_cuda:
            capability = "{}.{}".format(*torch.cuda.get_device_capability(matrices.device))
            return gpu.eigh_cost(capability, bits, matrices.shape[1])
        return cpu.eigh_cost("torch", bits, matrices.shape) if matrices.is_cpu else 0

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        if device.type != "cpu":
            return gpu.STACK_ENTRIES
        return threads.stack_entries(total, flops, _MIN_FLOPS_PER_WORKER)

    def memory(self, device: Any) -> float:
        if device.type == "cuda":
            return float(torch.cuda.get_device_properties(device).total_memory)
        return super().memory(device) if device.type == "cpu" else math.inf


BACKEND = TorchBackend()


def _count_workers(flops: Sequence[float], device: Any) -> int:
    if device.type != "cpu":
        return 1
    return threads.count_workers(flops, _MIN_FLOPS_PER_WORKER, torch.get_num_threads)


def spread[T, R](
    function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], workers: int
) -> list[R]:
    """Map on our own threads, which divide Torch's among them."""
    if not _openmp().lib_controllers:
        return list(map(function, items))
    scope = functools.partial(_worker_scope, torch.get_num_threads() // workers)
    return threads.spread(function, items, flops, workers, scope)


@contextlib.contextmanager
def _worker_scope(limit: int) -> Iterator[None]:
    """Limit this thread alone. `torch.set_num_threads` would change the whole process."""
    torch.get_num_threads()  # On a thread's first use, Torch sets its limit.
    with _openmp().limit(limits=limit), torch.inference_mode():
        yield


@functools.cache
def _openmp() -> Any:
    import threadpoolctl  # Importing it sets an environment variable.

    return threadpoolctl.ThreadpoolController().select(user_api="openmp")

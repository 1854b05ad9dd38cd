"""Torch's side of the core's seams."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import array_api_compat.torch
import torch
from torch import Tensor

from shampoo_ref.adapters import tuning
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
        going = keep_going(carry)
        if getattr(going, "is_meta", False):
            return body(carry)
        while going:
            carry = body(carry)
            going = keep_going(carry)
        return carry

    def map[T, R](
        self, function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], device: Any
    ) -> list[R]:
        workers = _count_workers(flops, device)
        if workers > 1:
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
        return super().small_model(device) if device.type == "cpu" else tuning.GPU_SMALL_MODEL

    def magnitude(self, array: Array) -> Array:
        norm = torch.linalg.vector_norm(array)
        return norm.item() if array.is_cpu else norm

    def magnitudes(self, arrays: Sequence[Array], device: Any) -> list[Array]:
        if device.type == "cuda" and arrays and hasattr(torch, "_foreach_norm"):
            return norms_together(arrays)
        return super().magnitudes(arrays, device)

    def peaks(self, stack: Array) -> Array:
        if stack.is_cpu:  # There, the one pass of this norm is slower than two.
            return super().peaks(stack)
        return torch.linalg.vector_norm(stack, math.inf, dim=tuple(range(1, stack.ndim)))

    def blend(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        if _any_tensor(keep, weight):
            return super().blend(old, keep, new, weight)
        if is_average(keep, weight):
            return torch.lerp(old, new, weight)
        return self.combine((keep, weight), (old, new))

    def combine(self, weights: Sequence[float], arrays: Sequence[Array]) -> Array:
        total = arrays[0] if weights[0] == 1 else arrays[0] * weights[0]
        for weight, array in zip(weights[1:], arrays[1:], strict=True):
            total = (total.add if total is arrays[0] else total.add_)(array, alpha=weight)
        return total

    def blend_squares(self, old: Array, keep: Array, new: Array, weight: Array) -> Array:
        if _any_tensor(keep, weight):
            return super().blend_squares(old, keep, new, weight)
        return (old * keep).addcmul_(new, new, value=weight)

    def over_root(self, gain: Array, stack: Array, squares: Array, eps: Array) -> Array:
        if _any_tensor(gain, eps):
            return super().over_root(gain, stack, squares, eps)
        spread = squares.sqrt().add_(eps)
        return torch.addcdiv(stack.new_zeros(()), stack, spread, value=gain, out=spread)

    def norms(self, stack: Array) -> Array:
        return torch.linalg.vector_norm(stack, dim=tuple(range(1, stack.ndim)))

    def looks_freely(self, array: Array) -> bool:
        return bool(array.is_cpu)

    def matmul(self, left: Array, right: Array) -> Array:
        return matmul(left, right)

    def gram(self, rows: Array) -> Array:
        return gram(rows)

    def blend_gram(self, old: Array, keep: Array, rows: Array, weight: Array) -> Array:
        if _any_tensor(keep, weight):
            return super().blend_gram(old, keep, rows, weight)
        return blend_gram(old, keep, rows, weight)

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
            return tuning.gpu_eigh_cost(capability, bits, matrices.shape[1])
        return tuning.cpu_eigh_cost("torch", bits, matrices.shape) if matrices.is_cpu else 0

    def stack_entries(self, device: Any, total: int, flops: float) -> float:
        if device.type != "cpu":
            return tuning.GPU_STACK_ENTRIES
        return tuning.cpu_stack_entries(total, flops, _MIN_FLOPS_PER_WORKER)

    def memory(self, device: Any) -> float:
        if device.type == "cuda":
            return float(torch.cuda.get_device_properties(device).total_memory)
        return super().memory(device) if device.type == "cpu" else math.inf


BACKEND = TorchBackend()


def _any_tensor(one: Array, other: Array) -> bool:
    """Torch's fused kernels take only plain numbers as weights."""
    return isinstance(one, Tensor) or isinstance(other, Tensor)


def _count_workers(flops: Sequence[float], device: Any) -> int:
    if device.type != "cpu":
        return 1
    return tuning.count_workers(flops, _MIN_FLOPS_PER_WORKER, torch.get_num_threads)


def spread[T, R](
    function: Callable[[T], R], items: Sequence[T], flops: Sequence[float], workers: int
) -> list[R]:
    """Map on our own threads, which divide Torch's among them."""
    if not _openmp().lib_controllers:
        return list(map(function, items))
    scope = functools.partial(_worker_scope, torch.get_num_threads() // workers)
    return tuning.spread_over_threads(function, items, flops, workers, scope)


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


# Products and norms that are faster than Torch's plain ones.

# Below these sizes the extra calls cost more than they save.
_MIN_ONEDNN_SIZE = 128
_MIN_STRIP_SIZE = 128
_STRIP_ROWS = 48


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right.shape[2]):
        return torch.bmm(left, right)
    linear = torch.ops.mkldnn._linear_pointwise.default
    pairs = zip(left.unbind(), right.mT.unbind(), strict=True)
    products = [linear(a, b, None, "none", [], "") for a, b in pairs]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def blend_gram(old: Tensor, keep: float, rows: Tensor, weight: float) -> Tensor:
    size = rows.shape[1]
    if not (_suits_onednn(rows, size) or _suits_strips(rows, size)):
        return torch.baddbmm(old, rows, rows.mT, beta=keep, alpha=weight)
    new = gram(rows)
    if is_average(keep, weight):
        return torch.lerp(old, new, weight, out=new)
    return (new if weight == 1 else new.mul_(weight)).add_(old, alpha=keep)


def is_average(keep: float, weight: float) -> bool:
    """Whether `lerp` can blend in one pass. It rounds `weight`, which would blur a small `keep`."""
    return keep + weight == 1 and 0 <= weight <= keep


def gram(rows: Tensor) -> Tensor:
    """rows·rowsᵀ. Torch has no `syrk`, so this multiplies out one triangle, in strips."""
    blocks, size, _ = rows.shape
    if _suits_onednn(rows, size) or not _suits_strips(rows, size):
        return matmul(rows, rows.mT)
    result = rows.new_empty(blocks, size, size)
    height = max(_STRIP_ROWS, size // 8)
    for top in range(0, size, height):
        bottom = top + height
        strip = torch.bmm(rows[:, top:bottom], rows[:, :bottom].mT)
        result[:, top:bottom, :bottom] = strip
        result[:, :top, top:bottom] = strip[:, :, :top].mT
    return result


def norms_together(arrays: Sequence[Tensor]) -> list[Tensor]:
    """A GPU finds all the norms of one dtype in a few launches."""
    norms: dict[int, Tensor] = {}
    for dtype in {array.dtype for array in arrays}:
        alike = {at: array for at, array in enumerate(arrays) if array.dtype == dtype}
        norms.update(zip(alike, torch._foreach_norm(list(alike.values())), strict=True))
    return [norms[at] for at in range(len(arrays))]


def _suits_strips(rows: Tensor, size: int) -> bool:
    return size >= _MIN_STRIP_SIZE and rows.shape[2] >= _MIN_STRIP_SIZE and rows.is_cpu


def _suits_onednn(left: Tensor, columns: int) -> bool:
    return (
        columns >= _MIN_ONEDNN_SIZE
        and left.dtype is torch.float32
        and min(left.shape[1:]) >= _MIN_ONEDNN_SIZE
        and left.is_cpu
        and _onednn_beats_mkl()
        and bool(torch.backends.mkldnn.enabled)
    )


@functools.cache
def _onednn_beats_mkl() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not."""
    capabilities: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in capabilities.get("cpu_name", "")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


# Keep the user's autocast and TF32 settings out of the step, and leave them as they were.
#
# Torch has two interfaces to the precision of products: one global setting, and from 2.9 a setting
# for each backend. Reading `allow_tf32` raises while they disagree, so both change together.

_FULL = ("ieee", "none")
_PRIVATE: Any = getattr(torch, "_C", None)
_backends: Any = torch.backends
_PRODUCTS: list[Any] = (
    [_backends.cuda.matmul, _backends.mkldnn.matmul] if hasattr(_backends, "fp32_precision") else []
)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Inference mode is part of it only because it makes each small operation cheaper."""
    settings = [of.fp32_precision for of in _PRODUCTS]
    is_full = settings and all(setting in _FULL for setting in settings)
    with (
        contextlib.nullcontext() if is_full else _without_tf32(settings),
        _inference_mode(),
        _without_autocast(),
    ):
        yield


def _inference_mode() -> Any:
    """Here and below, Torch's private context does the same as its public one, in less time."""
    return getattr(_PRIVATE, "_InferenceMode", torch.inference_mode)(True)


def _without_autocast() -> Any:
    if hasattr(_PRIVATE, "_DisableAutocast"):
        return _PRIVATE._DisableAutocast()
    contexts = contextlib.ExitStack()
    for device_type in ("cpu", "cuda", "mps", "xpu"):
        if torch.is_autocast_enabled(device_type):
            contexts.enter_context(torch.autocast(device_type, enabled=False))
    return contexts


@contextlib.contextmanager
def _without_tf32(settings: list[str]) -> Iterator[None]:
    overall = _global_setting()
    try:
        torch.set_float32_matmul_precision("highest")  # It sets each backend's too.
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for of, setting in zip(_PRODUCTS, settings, strict=True):
            of.fp32_precision = "none"  # Go on inheriting the setting, if it was inherited.
            if of.fp32_precision != setting:
                of.fp32_precision = setting


def _global_setting() -> str:
    """It can be read only while no backend's setting contradicts it."""
    for of in _PRODUCTS:
        of.fp32_precision = "ieee"
    return torch.get_float32_matmul_precision()

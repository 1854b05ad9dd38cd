"""Products and norms that are faster than Torch's plain ones."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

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

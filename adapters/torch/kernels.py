"""Products that are faster on a CPU than Torch's own batched one."""

import functools

import torch
from torch import Tensor

# Below these sizes the extra calls cost more than they save.
_MIN_ONEDNN_SIZE = 128
_MIN_STRIP_SIZE = 192
_STRIP_ROWS = 64


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right.shape[2]):
        return torch.bmm(left, right)
    linear = torch.ops.mkldnn._linear_pointwise.default
    products = [linear(a, b.T, None, "none", [], "") for a, b in zip(left, right, strict=True)]
    return products[0][None] if len(products) == 1 else torch.stack(products)


def has_fast_gram(rows: Tensor) -> bool:
    _, size, length = rows.shape
    large = min(size, length) >= _MIN_STRIP_SIZE
    return _suits_onednn(rows, size) or (large and rows.is_cpu)


def gram(rows: Tensor) -> Tensor:
    """rows·rowsᵀ. Torch has no `syrk`, so this multiplies out one triangle, in strips."""
    blocks, size, _ = rows.shape
    if _suits_onednn(rows, size) or not has_fast_gram(rows):
        return matmul(rows, rows.mT)
    result = rows.new_empty(blocks, size, size)
    height = max(_STRIP_ROWS, size // 8)
    for top in range(0, size, height):
        bottom = top + height
        strip = torch.bmm(rows[:, top:bottom], rows[:, :bottom].mT)
        result[:, top:bottom, :bottom] = strip
        result[:, :top, top:bottom] = strip[:, :, :top].mT
    return result


def _suits_onednn(left: Tensor, columns: int) -> bool:
    return (
        left.dtype is torch.float32
        and min(*left.shape[1:], columns) >= _MIN_ONEDNN_SIZE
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

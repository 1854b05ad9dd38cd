"""Keep the user's autocast and TF32 settings out of the step, and leave them as they were.

Torch has two interfaces to the precision of products: one global setting, and from 2.9 a setting
for each backend. Reading `allow_tf32` raises while they disagree, so both change together.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_FULL = ("ieee", "none")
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
        torch._C._InferenceMode(True),
        torch._C._DisableAutocast(),
    ):
        yield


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

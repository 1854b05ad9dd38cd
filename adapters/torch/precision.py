"""Keep the user's autocast and TF32 settings out of the step, and leave them as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_FULL = ("ieee", "none")
_backends: Any = torch.backends


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Inference mode is part of it only because it makes each small operation cheaper."""
    reduced = [(of, setting) for of in _PRODUCTS if (setting := of.fp32_precision) not in _FULL]
    try:
        for of, _ in reduced:
            of.fp32_precision = "ieee"
        with torch._C._InferenceMode(True), torch._C._DisableAutocast():
            yield
    finally:
        for of, setting in reduced:
            of.fp32_precision = "none"  # Go on inheriting the setting, if it was inherited.
            if of.fp32_precision != setting:
                of.fp32_precision = setting


class _BeforeTorch29:
    """The one global setting, under the name that later versions give each backend's."""

    @property
    def fp32_precision(self) -> str:
        return torch.get_float32_matmul_precision().replace("highest", "ieee")

    @fp32_precision.setter
    def fp32_precision(self, setting: str) -> None:
        torch.set_float32_matmul_precision("highest" if setting in _FULL else setting)


_PRODUCTS: list[Any] = (
    [_backends.cuda.matmul, _backends.mkldnn.matmul]
    if hasattr(_backends, "fp32_precision")
    else [_BeforeTorch29()]
)

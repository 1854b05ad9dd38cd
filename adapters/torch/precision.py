"""Keep the user's autocast and TF32 settings out of the step, and leave them as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_FULL = ("ieee", "none")


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._InferenceMode(True))
        stack.enter_context(torch._C._DisableAutocast())
        if hasattr(torch.backends, "fp32_precision"):
            backends: Any = torch.backends
            for products in (backends.cuda.matmul, backends.mkldnn.matmul):
                if (precision := products.fp32_precision) not in _FULL:
                    stack.callback(_restore, products, precision)
                    products.fp32_precision = "ieee"
        else:  # Torch before 2.9.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def _restore(products: Any, precision: str) -> None:
    products.fp32_precision = "none"  # Go on inheriting the setting, if it was inherited.
    if products.fp32_precision != precision:
        products.fp32_precision = precision

"""What a measurement was made on."""

import os
import platform
import sys
from typing import Any

import torch

import shampoo_ref


def describe_machine(device: str = "cpu") -> dict[str, Any]:
    capabilities = getattr(torch.cpu, "get_capabilities", dict)()
    loaded = [name for name in ("numpy", "torch", "jax", "cupy") if name in sys.modules]
    return {
        "cpu": f"{capabilities.get('cpu_name', platform.machine())}, {os.cpu_count()} cores",
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "python": platform.python_version(),
        "shampoo-ref": shampoo_ref.__version__,
    } | {name: str(sys.modules[name].__version__) for name in loaded}

"""The NumPy adapter as a port."""

from types import ModuleType
from typing import Any

import numpy as np

from shampoo_ref.adapters import numpy as adapter
from shampoo_ref.conformance.drivers import Driver
from shampoo_ref.conformance.model import Case, Floats
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.base import BackendPort
from shampoo_ref.conformance.ports.driving import Run
from shampoo_ref.methods import Method


class NumPyPort(BackendPort):
    name, version, backend = "numpy", np.__version__, adapter.Shampoo.backend
    classes: ModuleType = adapter
    lacks = ("bfloat16_parameters",)

    def find_device(self, name: str | None) -> Any:
        if name not in (None, "cpu"):
            raise Unavailable(f"NumPy runs on the CPU only, and not on {name}")
        return "cpu"

    def start(
        self, method: type[Method], params: dict[str, Floats], options: dict[str, Any], case: Case
    ) -> Run:
        arrays = self.tensors(params, case)
        optimizer = getattr(self.classes, method.__name__)(arrays, **options)
        return self.watch(Driver(optimizer, arrays), case)


PORT = NumPyPort

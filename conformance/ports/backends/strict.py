"""The pure core as a port, under array-api-strict."""

from typing import Any

import array_api_strict
import numpy as np

import shampoo_ref
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.base import BackendPort, Run
from shampoo_ref.conformance.ports.backends.pure import pure_run
from shampoo_ref.methods import Method


class StrictPort(BackendPort):
    name, version, backend = "strict", array_api_strict.__version__, Backend(array_api_strict)

    def find_device(self, name: str | None) -> Any:
        try:
            return array_api_strict.Device(name or "CPU_DEVICE")
        except ValueError as error:
            raise Unavailable(str(error)) from None

    def start(self, method: type[Method], param: Floats, options: dict[str, Any]) -> Run:
        optimizer = getattr(shampoo_ref, method.function_name())(**options)

        def advance(old: Any, gradient: Floats, state: Any) -> tuple[Floats, Any, Any]:
            new, state = optimizer.step(old, self.tensor(gradient), state)
            return np.subtract(self.numpy(new), self.numpy(old), dtype=np.float64), new, state

        return pure_run(optimizer, self.tensor(param), advance)


PORT = StrictPort

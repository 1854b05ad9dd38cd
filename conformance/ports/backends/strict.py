"""The pure core as a port, under array-api-strict."""

from typing import Any

import array_api_strict

import shampoo_ref
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.drivers import PureDriver
from shampoo_ref.conformance.model import Case, Floats
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.base import BackendPort
from shampoo_ref.conformance.ports.driving import Run
from shampoo_ref.methods import Method


class StrictPort(BackendPort):
    name, version, backend = "strict", array_api_strict.__version__, Backend(array_api_strict)
    lacks = ("bfloat16_parameters", "float16_parameters")

    def find_device(self, name: str | None) -> Any:
        try:
            return array_api_strict.Device(name or "CPU_DEVICE")
        except ValueError as error:
            raise Unavailable(str(error)) from None

    def start(
        self, method: type[Method], params: dict[str, Floats], options: dict[str, Any], case: Case
    ) -> Run:
        optimizer = getattr(shampoo_ref, method.function_name())(**options)
        return self.watch(PureDriver(optimizer, self.tensors(params, case)), case)


PORT = StrictPort

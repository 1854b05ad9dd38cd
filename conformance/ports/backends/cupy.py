"""The CuPy adapter as a port."""

import re
from typing import Any

import cupy

from shampoo_ref.adapters import cupy as adapter
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.numpy import NumPyPort


class CuPyPort(NumPyPort):
    name, version, backend = "cupy", cupy.__version__, adapter.Shampoo.backend
    classes = adapter

    def find_device(self, name: str | None) -> Any:
        if not (match := re.fullmatch(r"cuda(?::(\d+))?", name or "cuda")):
            raise Unavailable(f"CuPy runs on cuda or cuda:N only, and not on {name}")
        try:
            with cupy.cuda.Device(int(match[1] or 0)) as device:
                cupy.zeros(1)
        except RuntimeError as error:
            raise Unavailable(f"CuPy cannot use {match[0]}: {error}") from None
        return device


PORT = CuPyPort

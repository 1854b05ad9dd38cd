"""The Torch adapter as a port."""

from typing import Any

import torch

from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.conformance.drivers import TorchDriver
from shampoo_ref.conformance.model import Case, Floats
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.base import BackendPort
from shampoo_ref.conformance.ports.driving import Run
from shampoo_ref.methods import Method


class TorchPort(BackendPort):
    """A subclass may replace `tensor` and `numpy`."""

    name, version, backend = "torch", str(torch.__version__), TorchBackend()

    def find_device(self, name: str | None) -> Any:
        try:
            probe = torch.zeros(1, device=name or "cpu")
            probe.item()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Unavailable(f"Torch cannot use the device {name}: {cause}") from None
        return probe.device

    def narrow(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def numpy(self, tensor: Any) -> Floats:
        return super().numpy(tensor.detach().double())  # NumPy has no bfloat16.

    def start(
        self, method: type[Method], params: dict[str, Floats], options: dict[str, Any], case: Case
    ) -> Run:
        tensors = {name: torch.nn.Parameter(x) for name, x in self.tensors(params, case).items()}
        optimizer = getattr(adapter, method.__name__)(list(tensors.items()), **options)
        return self.watch(TorchDriver(optimizer, tensors), case)


PORT = TorchPort

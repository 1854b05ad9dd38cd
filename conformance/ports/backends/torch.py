"""The Torch adapter as a port."""

from typing import Any

import torch

from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.torch.backend import TorchBackend
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.port import Unavailable
from shampoo_ref.conformance.ports.backends.base import BackendPort, Run
from shampoo_ref.methods import Method


class TorchPort(BackendPort):
    """A subclass may replace `tensor`, `numpy` and `optimizer`."""

    name, version, backend = "torch", str(torch.__version__), TorchBackend()

    def find_device(self, name: str | None) -> Any:
        try:
            probe = torch.zeros(1, device=name or "cpu")
            probe.item()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise Unavailable(f"Torch cannot use the device {name}: {cause}") from None
        return probe.device

    def optimizer(self, algorithm_class: Any, param: torch.Tensor, options: dict[str, Any]) -> Any:
        return algorithm_class([param], **options)

    def start(self, method: type[Method], param: Floats, options: dict[str, Any]) -> Run:
        tensor = torch.nn.Parameter(self.tensor(param))
        optimizer = self.optimizer(getattr(adapter, method.__name__), tensor, options)

        def move(gradient: torch.Tensor) -> None:
            tensor.grad = gradient
            optimizer.step()

        return Run(self.watch(tensor.detach(), move), optimizer.checkpoint, optimizer.restore)


PORT = TorchPort

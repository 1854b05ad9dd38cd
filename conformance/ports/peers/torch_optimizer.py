"""`torch_optimizer.Shampoo`."""

from importlib.metadata import version
from typing import Any

import torch_optimizer

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.peers import ORDERS
from shampoo_ref.conformance.ports.wrappers import TorchPort


def build(params: Any, case: Case) -> Any:
    return torch_optimizer.Shampoo(params, lr=case.options["lr"], epsilon=case.options["eps"])


def port() -> TorchPort:
    return TorchPort(
        build,
        name="torch-optimizer",
        version=version("torch-optimizer"),
        algorithms={"shampoo": ["lr", "eps"]},
        profiles=["float64", "float32"],
        orders=ORDERS,
    )

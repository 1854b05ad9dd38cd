"""`pytorch_optimizer.Shampoo`."""

from importlib.metadata import version
from typing import Any

import pytorch_optimizer

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.peers import ORDERS
from shampoo_ref.conformance.ports.wrappers import TorchPort


def build(params: Any, case: Case) -> Any:
    options: dict[str, Any] = dict(case.options)
    return pytorch_optimizer.Shampoo(
        params, matrix_eps=options.pop("eps"), weight_decouple=True, **options
    )


def port() -> TorchPort:
    return TorchPort(
        build,
        name="pytorch-optimizer",
        version=version("pytorch-optimizer"),
        algorithms={"shampoo": ["lr", "eps", "weight_decay"]},
        profiles=["float64", "float32"],
        orders=ORDERS,
    )

"""Google's `precondition.distributed_shampoo`."""

import math
from typing import Any

import precondition
from precondition import distributed_shampoo as google

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.peers import ORDERS
from shampoo_ref.conformance.ports.wrappers import OptaxPort


def build(case: Case) -> Any:
    options: dict[str, Any] = case.options
    return google.distributed_shampoo(
        options["lr"],
        block_size=options.get("block_size", 4096),
        beta1=0.0,
        beta2=1.0,
        nesterov=False,
        weight_decay=options.get("weight_decay", 0.0),
        matrix_epsilon=options["eps"] / 2,  # It starts the factors at εI, and adds ε again.
        relative_matrix_epsilon=False,
        start_preconditioning_step=0,
        best_effort_shape_interpretation=False,
        graft_type=google.GraftingType.NONE,
        eigh=True,
        inverse_failure_threshold=math.inf,  # It is absolute, so it rejects large factors' roots.
    )


def port() -> OptaxPort:
    return OptaxPort(
        build,
        name="google",
        version=precondition.__version__,
        algorithms={"shampoo": ["lr", "eps", "weight_decay", "block_size"]},
        profiles=["float32"],
        orders=ORDERS,
    )

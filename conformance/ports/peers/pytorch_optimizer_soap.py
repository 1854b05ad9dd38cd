"""`pytorch_optimizer.SOAP`, whose QR is in float32 whatever the parameters' dtype."""

from importlib.metadata import version
from typing import Any

import pytorch_optimizer

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.wrappers import TorchPort


def settings(case: Case) -> dict[str, Any]:
    options: dict[str, Any] = case.options
    return {
        "lr": options["lr"],
        "betas": tuple(options.get("betas", (0.95, 0.95))),
        "shampoo_beta": options.get("factor_beta"),
        "weight_decay": options.get("weight_decay", 0.0),
        "precondition_frequency": options.get("refresh_every", 10),
        "max_precondition_dim": options.get("max_dim", 4096),
        "eps": options.get("eps", 1e-8),
    }


def port() -> TorchPort:
    claimed = ["lr", "betas", "eps", "weight_decay", "refresh_every", "factor_beta", "max_dim"]
    return TorchPort(
        lambda params, case: pytorch_optimizer.SOAP(params, **settings(case)),
        name="pytorch-optimizer-soap",
        version=version("pytorch-optimizer"),
        algorithms={"soap": claimed},
        profiles=["float32"],
        orders=[1, 2, 3, 4],
        conventions={"decay_after_step": True, "no_decay_on_first_step": True},
    )

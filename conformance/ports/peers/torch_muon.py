"""`torch.optim.Muon`, which iterates in bfloat16."""

from typing import Any

import torch
from torch.optim import Muon

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.wrappers import TorchPort


def settings(case: Case) -> dict[str, Any]:
    options: dict[str, Any] = case.options
    return {
        "lr": options["lr"],
        "weight_decay": options.get("weight_decay", 0.0),
        "momentum": options.get("betas", [0.95])[0],
        "nesterov": options.get("nesterov", True),
        "ns_steps": options.get("iterations", 5),
        "adjust_lr_fn": "match_rms_adamw" if options.get("scale") == "adamw" else "original",
    }


def port() -> TorchPort:
    return TorchPort(
        lambda params, case: Muon(params, **settings(case)),
        name="torch-muon",
        version=str(torch.__version__),
        algorithms={
            "muon": ["lr", "betas", "weight_decay", "nesterov", "iterations=3", "scale=adamw"]
        },
        profiles=["bfloat16"],
        orders=[2],
        protocol=2,
        conventions={"norm_eps_clamped": 1e-7},
    )

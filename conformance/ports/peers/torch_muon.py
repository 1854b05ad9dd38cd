"""`torch.optim.Muon`, which iterates in bfloat16."""

from typing import Any

import torch
from torch.optim import Muon

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.peers.muons import USUAL, Settings
from shampoo_ref.conformance.ports.wrappers import TorchPort


def build(params: Any, case: Case) -> Any:
    s = Settings.of(case)
    scale = "match_rms_adamw" if s.scale == "adamw" else "original"
    momentum, steps = s.betas[0], s.iterations
    return Muon(
        params, s.lr, s.weight_decay, momentum, s.nesterov, ns_steps=steps, adjust_lr_fn=scale
    )


def port() -> TorchPort:
    return TorchPort(
        build,
        algorithms={"muon": [*USUAL, "nesterov", "iterations=3", "scale=adamw"]},
        profiles=["bfloat16"],
        orders=[2],
        name="torch-muon",
        version=str(torch.__version__),
        protocol=2,
        conventions={"norm_eps_clamped": 1e-7},
    )

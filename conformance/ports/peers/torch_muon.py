"""`torch.optim.Muon`, which iterates in bfloat16."""

from typing import Any

import torch
from torch.optim import Muon

from shampoo_ref.conformance.port import Port
from shampoo_ref.conformance.ports.peers.muons import Settings, in_torch


def build(params: Any, s: Settings) -> Any:
    scale = "match_rms_adamw" if s.scale == "adamw" else "original"
    momentum, steps = s.betas[0], s.iterations
    return Muon(
        params, s.lr, s.weight_decay, momentum, s.nesterov, ns_steps=steps, adjust_lr_fn=scale
    )


def port() -> Port:
    return in_torch(
        build,
        ["nesterov", "iterations=3", "scale=adamw"],
        name="torch-muon",
        version=str(torch.__version__),
        protocol=2,
        conventions={"norm_eps_clamped": 1e-7},
    )

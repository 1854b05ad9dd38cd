"""`timm.optim.Muon`, with the original coefficients in place of its default ones."""

from importlib.metadata import version
from typing import Any

from timm.optim.muon import Muon

from shampoo_ref.conformance.port import Port
from shampoo_ref.conformance.ports.peers.muons import Settings, in_torch


def build(params: Any, s: Settings) -> Any:
    scale = "match_rms_adamw" if s.scale == "adamw" else "original"
    given = s.lr, s.weight_decay, s.betas[0], s.nesterov, s.iterations
    return Muon(params, *given, ns_coefficients="original", adjust_lr_fn=scale)


def port() -> Port:
    conventions = {"norm_eps_clamped": 1e-7}
    return in_torch(
        build,
        ["nesterov", "iterations=3", "scale=adamw"],
        name="timm-muon",
        version=version("timm"),
        conventions=conventions,
    )

"""The Muon of NVIDIA's Emerging Optimizers, with the original coefficients."""

from importlib.metadata import version
from typing import Any

from emerging_optimizers.orthogonalized_optimizers.muon import Muon

from shampoo_ref.conformance.port import Port
from shampoo_ref.conformance.ports.peers.muons import Settings, in_torch


def build(params: Any, s: Settings) -> Any:
    mode, factor = ("spectral", 0.2) if s.scale == "adamw" else ("shape_scaling", 1.0)
    return Muon(
        params,
        s.lr,
        s.betas[0],
        s.weight_decay,
        nesterov=s.nesterov,
        coefficient_type="simple",
        num_ns_steps=s.iterations,
        scale_mode=mode,
        extra_scale_factor=factor,
    )


def port() -> Port:
    conventions = {"norm_eps_clamped": 1e-7}
    return in_torch(
        build,
        ["nesterov", "iterations=3", "scale=adamw"],
        name="nvidia-muon",
        version=version("emerging-optimizers"),
        conventions=conventions,
    )

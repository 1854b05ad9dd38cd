"""Keller Jordan's `SingleDeviceMuon`, which always has Nesterov's momentum."""

from importlib.metadata import version
from typing import Any

from muon import SingleDeviceMuon

from shampoo_ref.conformance.port import Port
from shampoo_ref.conformance.ports.peers.muons import Settings, in_torch


def build(params: Any, s: Settings) -> Any:
    return SingleDeviceMuon(params, s.lr, s.weight_decay, s.betas[0])


def port() -> Port:
    conventions = {"norm_eps_added": 1e-7}
    return in_torch(
        build, [], name="jordan-muon", version=version("muon-optimizer"), conventions=conventions
    )

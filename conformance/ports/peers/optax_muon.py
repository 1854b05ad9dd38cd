"""`optax.contrib.muon`."""

from typing import Any

import optax

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.peers.muons import USUAL, Settings
from shampoo_ref.conformance.ports.wrappers import OptaxPort


def build(case: Case) -> Any:
    s = Settings.of(case)
    inputs_and_outputs = (0, 1) if s.scale == "columns" else (1, 0)
    return optax.contrib.muon(
        s.lr,
        ns_steps=s.iterations,
        beta=s.betas[0],
        weight_decay=s.weight_decay,
        nesterov=s.nesterov,
        consistent_rms=0.2 if s.scale == "adamw" else None,
        muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(*inputs_and_outputs),
    )


def port() -> OptaxPort:
    return OptaxPort(
        build,
        name="optax-muon",
        version=optax.__version__,
        algorithms={"muon": [*USUAL, "nesterov", "iterations=3", "scale"]},
        profiles=["float64", "float32"],
        orders=[2],
        conventions={"norm_eps_added": 1e-8, "split_bias_correction": True},
    )

"""`optax.contrib.muon`."""

from typing import Any

import optax

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.wrappers import OptaxPort


def settings(case: Case) -> dict[str, Any]:
    options: dict[str, Any] = case.options
    scale = options.get("scale", "rows")
    inputs_and_outputs = (0, 1) if scale == "columns" else (1, 0)
    return {
        "learning_rate": options["lr"],
        "weight_decay": options.get("weight_decay", 0.0),
        "beta": options.get("betas", [0.95])[0],
        "nesterov": options.get("nesterov", True),
        "ns_steps": options.get("iterations", 5),
        "consistent_rms": 0.2 if scale == "adamw" else None,
        "muon_weight_dimension_numbers": optax.contrib.MuonDimensionNumbers(*inputs_and_outputs),
    }


def port() -> OptaxPort:
    return OptaxPort(
        lambda case: optax.contrib.muon(**settings(case)),
        name="optax-muon",
        version=optax.__version__,
        algorithms={"muon": ["lr", "betas", "weight_decay", "nesterov", "iterations=3", "scale"]},
        profiles=["float64", "float32"],
        orders=[2],
        conventions={"norm_eps_added": 1e-8, "split_bias_correction": True},
    )

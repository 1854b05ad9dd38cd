"""The optimizers, and the settings that the search may choose among."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from shampoo_ref.adapters import torch as ours

Settings = dict[str, Any]

BASELINE, RECOMMENDED = "AdamW", "recommended"

# The search moves between neighbours on each scale.
SCALES: Mapping[str, tuple[float, ...]] = {
    "lr": tuple(0.01 * 2.0**power for power in range(-6, 7)),
    "exponents": (0.25, 0.5),
    "beta1": (0.4, 0.6, 0.8, 0.9, 0.95, 0.98),
    "diagonal_lr": tuple(0.01 * 4.0**power for power in range(-3, 4)),
    "warmup": (0.01, 0.03, 0.1, 0.25, 0.5),
    "beta2": (0.6, 0.8, 0.9, 0.95, 0.99, 0.999),
    "weight_decay": (0.0, 0.01, 0.1, 0.3, 1.0),
    "eps": (1e-15, 1e-12, 1e-9, 1e-6),
}

_START = {
    "lr": 0.01,
    "beta1": 0.9,
    "diagonal_lr": 0.01,
    "warmup": 0.1,
    "beta2": 0.95,
    "weight_decay": 0.1,
}


class Contender(NamedTuple):
    """The options that are never tuned, and where the search starts for the others."""

    optimizer: Callable[..., torch.optim.Optimizer]
    fixed: Settings
    start: Settings


_STALE = {"merge": "first", "refresh_every": 10}
_GRAFTED = _STALE | {"graft": "adam", "bias_correction": True}
_SHAMPOO_START = _START | {"exponents": 0.25, "eps": 1e-12}

CONTENDERS = {
    BASELINE: Contender(torch.optim.AdamW, {"fused": True}, _START),
    "AdamWShampoo": Contender(ours.AdamWShampoo, _GRAFTED, _SHAMPOO_START),
    "SOAP": Contender(ours.SOAP, _STALE, _START),
    # Its factors start at I. With β = 0.95, forgetting that would take half of a run.
    "KLShampoo": Contender(ours.KLShampoo, _GRAFTED, _START | {"beta2": 0.8}),
    "Muon": Contender(ours.Muon, {"merge": "first"}, _START),
    RECOMMENDED: Contender(ours.recommended, {"weight_decay": 0.1}, {"lr": 0.005}),
}


def build(
    name: str, model: torch.nn.Module, settings: Settings, output: str
) -> torch.optim.Optimizer:
    """Embeddings, biases and norms take AdamW's step, at their own rate and with no decay.

    The `output` layer goes with the other matrices, except in `recommended`.
    """
    options = CONTENDERS[name].fixed | settings
    options.pop("warmup", None)
    if name == RECOMMENDED:
        return CONTENDERS[name].optimizer(model, **options)
    options["betas"] = options.pop("beta1"), options.pop("beta2")
    roles = {output: "matrix"} if output else None
    groups = ours.mixed_groups(model, roles=roles, lr=options.pop("diagonal_lr"), weight_decay=0.0)
    return CONTENDERS[name].optimizer(groups, **options)

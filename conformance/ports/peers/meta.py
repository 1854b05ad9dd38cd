"""Meta's Distributed Shampoo."""

import math
from importlib import metadata
from typing import Any

import distributed_shampoo as meta
import numpy as np
import torch

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.port import NotCovered
from shampoo_ref.conformance.ports.peers import ORDERS
from shampoo_ref.conformance.ports.wrappers import TorchPort

_SHARED = [
    *("lr", "eps", "weight_decay", "exponents", "block_size", "merge"),
    *("graft", "graft_beta", "graft_eps", "start_step", "refresh_every"),
]


def build(params: Any, case: Case) -> Any:
    options: dict[str, Any] = case.options
    _refuse_what_it_lacks(options)
    every, dtype = options.get("refresh_every", 1), params[0].dtype
    if dtype == torch.float64 and not _has_float32_scalars(options, len(case.gradients)):
        raise NotCovered("an lr or bias correction that float32 rounds, in float64")
    return meta.DistributedShampoo(
        params,
        lr=options["lr"],
        betas=tuple(options.get("betas", (0.0, 1.0))),
        epsilon=options["eps"],
        weight_decay=options.get("weight_decay", 0.0),
        max_preconditioner_dim=options.get("block_size", options.get("merge", math.inf)),
        precondition_frequency=every,
        start_preconditioning_step=options.get("start_step", every),
        use_bias_correction=options.get("bias_correction", False),
        grafting_config=_grafting(options),
        distributed_config=meta.SingleDeviceDistributedConfig(
            target_parameter_dimensionality=1 if "merge" in options else math.inf
        ),
        preconditioner_config=meta.RootInvShampooPreconditionerConfig(
            factor_matrix_dtype=dtype,
            inv_factor_matrix_dtype=dtype,
            inverse_exponent_override=_exponents(options),
        ),
    )


def _refuse_what_it_lacks(options: dict[str, Any]) -> None:
    merge, every = options.get("merge"), options.get("refresh_every", 1)
    if merge and (isinstance(merge, str) or options.get("block_size") != merge):
        raise NotCovered("merge other than block_size: one setting gives both")
    if every > 1 and options.get("start_step", 0) < every:
        raise NotCovered("refreshes before step refresh_every")


def _has_float32_scalars(options: dict[str, Any], steps: int) -> bool:
    """It holds lr and its bias corrections in float32, whatever the other dtypes."""
    corrected = list(options["betas"]) if options.get("bias_correction") else []
    if options.get("graft") == "adam":
        corrected.append(_graft_beta(options))
    scalars = [options["lr"], *(1 - beta**k for beta in corrected for k in range(1, steps + 1))]
    return all(float(np.float32(scalar)) == scalar for scalar in scalars)


def _graft_beta(options: dict[str, Any]) -> Any:
    return options.get("graft_beta", options["betas"][1] if "betas" in options else 0.999)


def _exponents(options: dict[str, Any]) -> dict[int, Any]:
    if isinstance(exponents := options.get("exponents"), list):
        return {len(exponents): dict(enumerate(exponents))}
    if exponents:
        return dict.fromkeys(ORDERS, float(exponents))
    left = 1 / options["p"] if "p" in options else 1 - 1 / options.get("q", 2)
    return {2: {0: left / 2, 1: (1 - left) / 2}}


def _grafting(options: dict[str, Any]) -> Any:
    epsilon = options.get("graft_eps", 1e-8)
    beta = _graft_beta(options)
    match options.get("graft"):
        case "sgd":
            return meta.SGDPreconditionerConfig()
        case "adagrad":
            return meta.AdaGradPreconditionerConfig(epsilon=epsilon)
        case "rmsprop":
            return meta.RMSpropPreconditionerConfig(beta2=beta, epsilon=epsilon)
        case "adam":
            return meta.AdamPreconditionerConfig(beta2=beta, epsilon=epsilon)
    return None


def port() -> TorchPort:
    installed = metadata.packages_distributions().get("distributed_shampoo")
    return TorchPort(
        build,
        name="meta",
        version=metadata.version(installed[0]) if installed else "",
        algorithms={
            "shampoo": _SHARED,
            "adamw_shampoo": [*_SHARED, "betas", "p", "q", "bias_correction"],
        },
        profiles=["float64", "float32"],
        orders=ORDERS,
    )

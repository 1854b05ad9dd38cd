"""Time SOAP's and Muon's step against peers at equal precision: python -m benchmarks.relatives

Each contender must first follow our NumPy optimizer on a small problem. Peers that are not
importable are named and left out.
"""

import argparse
import importlib.util
import itertools
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax
import pytorch_optimizer
import torch

from benchmarks.runners import Gradients, Runner, on_jax, on_numpy, on_torch
from benchmarks.timing import interleave, table
from benchmarks.workloads import NAMES, USUAL, Workload, by_name
from shampoo_ref.adapters import jax as our_jax
from shampoo_ref.adapters import numpy as our_numpy
from shampoo_ref.adapters import torch as our_torch
from shampoo_ref.conformance.oracle.exact import block_indices

LR, BETAS, EVERY = 2.0**-6, (0.875, 0.9375), 10
# optax corrects the bias of Nesterov's two terms apart, so only plain momentum is the same.
OPTIONS = {"SOAP": {"refresh_every": EVERY}, "Muon": {"nesterov": False, "scale": "adamw"}}
# Each of ours, and the peers whose fastest it is measured against.
CONTESTS = {
    "Muon": {"Torch": ["torch.optim (bfloat16)"], "JAX": ["optax"]},
    "SOAP": {"Torch": ["pytorch-optimizer", "Meta"]},
}


class Contender(NamedTuple):
    """`tolerance` is None for a peer that does the same work on another schedule."""

    start: Callable[[Gradients], Runner]
    tolerance: float | None = 1e-3


def ours(algorithm: str, dtype: str) -> dict[str, Contender]:
    options = OPTIONS[algorithm] | {"state_dtype": dtype}
    classes = [getattr(adapter, algorithm) for adapter in (our_numpy, our_torch)]
    for_numpy, for_torch = (partial(of, lr=LR, betas=BETAS, **options) for of in classes)
    for_jax = getattr(our_jax, algorithm.lower())(LR, *BETAS, **options)
    return {
        "NumPy": Contender(partial(on_numpy, for_numpy)),
        "Torch": Contender(partial(on_torch, for_torch)),
        "JAX": Contender(partial(on_jax, for_jax)),
    }


def peers(algorithm: str, dtype: str) -> dict[str, Contender]:
    if algorithm == "SOAP":
        soap = partial(pytorch_optimizer.SOAP, lr=LR, betas=BETAS, weight_decay=0.0)
        found = {"pytorch-optimizer": Contender(partial(on_torch, soap))}
    else:
        muon = optax.contrib.muon(LR, beta=BETAS[0], nesterov=False, consistent_rms=0.2)
        rounded = partial(
            torch.optim.Muon,
            lr=LR,
            momentum=BETAS[0],
            nesterov=False,
            weight_decay=0.0,
            adjust_lr_fn="match_rms_adamw",
        )
        found = {"optax": Contender(partial(on_jax, muon))}
        if dtype == "float32":
            found["torch.optim (bfloat16)"] = Contender(partial(on_torch, rounded), 0.15)
    if importlib.util.find_spec("distributed_shampoo"):
        build = partial(meta, algorithm, getattr(torch, dtype))
        found["Meta"] = Contender(partial(on_torch, build), None if algorithm == "SOAP" else 1e-3)
    return found


def meta(algorithm: str, dtype: torch.dtype, params: list[torch.Tensor]) -> Any:
    import distributed_shampoo as peer

    logging.getLogger(peer.__name__).setLevel(logging.ERROR)  # It lists the options it ignores.
    if algorithm == "SOAP":
        config = peer.EigenvalueCorrectedShampooPreconditionerConfig(
            amortized_computation_config=peer.QREigendecompositionConfig(),
            ignored_basis_change_dims={1: [0]},
            factor_matrix_dtype=dtype,
            factor_matrix_eigenvectors_dtype=dtype,
            corrected_eigenvalues_dtype=dtype,
        )
    else:
        iteration = peer.NewtonSchulzOrthogonalizationConfig(
            scale_by_dims_fn=lambda m, n: 0.2 * math.sqrt(max(m, n))
        )
        config = peer.SpectralDescentPreconditionerConfig(orthogonalization_config=iteration)
    return peer.DistributedShampoo(
        params,
        lr=LR,
        betas=BETAS,
        epsilon=1e-8,
        max_preconditioner_dim=math.inf,
        precondition_frequency=EVERY if algorithm == "SOAP" else 1,
        distributed_config=peer.SingleDeviceDistributedConfig(
            target_parameter_dimensionality=math.inf
        ),
        preconditioner_config=config,
    )


def gradients_for(algorithm: str, workload: Workload, dtype: str) -> Gradients:
    """Not every peer cuts blocks or folds tensors, so all get the shapes ready made."""

    def ready(grad: np.ndarray) -> list[np.ndarray]:
        if algorithm == "Muon":
            return [grad.reshape(len(grad), -1)] * (grad.ndim > 1)
        blocks = block_indices(grad.shape, {"block_size": workload.block_size})
        return [grad.ravel()[block] for block in blocks]

    return [[x.astype(dtype) for grad in of for x in ready(grad)] for of in workload.gradients()]


def verify(algorithm: str, contenders: dict[str, Contender], dtype: str) -> None:
    """SOAP's factors have full rank here, since peers leave a null space's basis to the solver."""
    shapes = [(6, 6), (4, 3, 3), (5,)] if algorithm == "SOAP" else [(6, 6), (12, 4), (4, 12)]
    gradients, moved = gradients_for(algorithm, Workload("small", shapes, 12), dtype), {}
    for name, contender in contenders.items():
        runner = contender.start(gradients)
        for _ in range(EVERY + 3):
            runner.step()
        moved[name] = np.concatenate([np.ravel(param) for param in runner.params()])
        error = np.linalg.norm(moved[name] - moved["NumPy"]) / np.linalg.norm(moved["NumPy"])
        if contender.tolerance is not None and not error <= contender.tolerance:
            raise SystemExit(f"{name}'s {algorithm} differs from ours by {error:.1e} in {dtype}")


def speedups(algorithm: str, dtype: str, workload: str, rounds: int) -> dict[str, float]:
    contenders = ours(algorithm, dtype) | peers(algorithm, dtype)
    contests = {
        mine: present
        for mine, theirs in CONTESTS[algorithm].items()
        if (present := [name for name in theirs if name in contenders])
    }
    timed = {
        name: contenders[name] for mine, theirs in contests.items() for name in (mine, *theirs)
    }
    verify(algorithm, {"NumPy": contenders["NumPy"]} | timed, dtype)
    gradients = gradients_for(algorithm, by_name(workload), dtype)
    steps = {name: contender.start(gradients).step for name, contender in timed.items()}
    for step in [*steps.values()] * 2:  # Past compilation, and SOAP's first step.
        step()
    times = interleave(steps, EVERY if algorithm == "SOAP" else 1, rounds)
    return {
        f"{algorithm} in {mine}, {dtype}": min(times[x].median for x in theirs) / times[mine].median
        for mine, theirs in contests.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=list(CONTESTS), default=list(CONTESTS))
    dtypes = ["float32", "float64"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--workloads", nargs="+", default=USUAL, help=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not importlib.util.find_spec("distributed_shampoo"):
        print("Meta's distributed_shampoo is not importable, so it is left out.\n")
    found = defaultdict(list)
    for cell in itertools.product(args.algorithms, args.dtypes, args.workloads):
        for name, speedup in speedups(*cell, args.rounds).items():
            found[name].append(speedup)
    rows = [
        [name, *(f"{x:.2f}" for x in of), f"**{statistics.geometric_mean(of):.2f}**"]
        for name, of in found.items()
    ]
    print(table(["the peer's time over ours", *args.workloads, "geometric mean"], rows))


if __name__ == "__main__":
    main()

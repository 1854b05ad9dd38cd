"""The memory of grafted Shampoo in blocks: python -m benchmarks.peak_memory

Each eager contender runs in a process of its own, and its peak covers building the optimizer and
two refreshes, with a stale step after each. JAX's temporaries are those that XLA plans.
"""

import argparse
import functools
import logging
import math
import multiprocessing
from typing import Any

import numpy as np

from benchmarks.contenders import is_importable
from benchmarks.memory import peak_megabytes
from benchmarks.timing import table
from benchmarks.workloads import Workload, gpt2_small, transformer

GRAFTED = {"exponents": 0.5, "graft": "adam", "bias_correction": True, "refresh_every": 3}
# About 20M weights each, in small blocks and in large ones.
WORKLOADS = [transformer(256, 25), transformer(512, 6), transformer(1024, 2)]


def eager_peak(contender: str, dtype: str, workload: Workload) -> float:
    """Megabytes above the parameters and their gradients."""
    import torch

    from shampoo_ref.adapters import numpy as our_numpy
    from shampoo_ref.adapters import torch as our_torch

    (grads,) = workload.gradients(1)
    params: list[Any] = [np.ones_like(grad) for grad in grads]
    options = GRAFTED | {"block_size": workload.block_size, "state_dtype": dtype, "start_step": 1}
    build = functools.partial(our_numpy.AdamWShampoo, weight_decay=0.1, **options)
    if contender != "NumPy":
        params = [torch.nn.Parameter(torch.from_numpy(param)) for param in params]
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.from_numpy(grad)
        torch.optim.SGD(params, lr=0).step()  # Torch's first step of any kind imports much.
        build = functools.partial(our_torch.AdamWShampoo, weight_decay=0.1, **options)
    if contender == "Meta":
        build = _meta(workload.block_size)

    def train() -> None:
        optimizer = build(params)
        for _ in range(7 if contender == "Meta" else 4):  # Its first refresh is at step 3.
            optimizer.step(grads) if contender == "NumPy" else optimizer.step()

    return peak_megabytes(train)


def _meta(block_size: int) -> Any:
    import distributed_shampoo as meta

    logging.getLogger(meta.__name__).setLevel(logging.ERROR)
    return functools.partial(
        meta.DistributedShampoo,
        betas=(0.95, 0.95),
        weight_decay=0.1,
        max_preconditioner_dim=block_size,
        precondition_frequency=GRAFTED["refresh_every"],
        grafting_config=meta.AdamPreconditionerConfig(beta2=0.95, epsilon=1e-8),
    )


def eager_rows() -> list[list[str]]:
    contenders = [(name, dtype) for dtype in ("float64", "float32") for name in ("NumPy", "Torch")]
    contenders += [("Meta", "float32")] * is_importable("Meta")
    rows = []
    for workload in WORKLOADS:
        weights = sum(map(math.prod, workload.shapes))
        rows.append([workload.name, f"{weights / 1e6:.0f}M"])
        for contender in contenders:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows[-1].append(
                    f"{pool.apply(eager_peak, (*contender, workload)) * 1e6 / weights:.0f}"
                )
    return [["workload", "weights", *map(", ".join, contenders)], *rows]


def jax_rows() -> list[list[str]]:
    import jax
    import optax

    from shampoo_ref.adapters.jax import adamw_shampoo, mixed

    shapes = gpt2_small().shapes
    names = ["embed_tokens", "embed_places", *map(str, range(2, len(shapes)))]
    params = {n: jax.ShapeDtypeStruct(s, "float32") for n, s in zip(names, shapes, strict=True)}

    def row(dtype: str, everywhere: bool) -> list[str]:
        tx = adamw_shampoo(weight_decay=0.1, block_size=1024, state_dtype=dtype, **GRAFTED)
        if not everywhere:
            tx = mixed(tx, adamw_shampoo(diagonal=True, state_dtype=dtype))

        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
            params, jax.eval_shape(tx.init, params), params
        )
        scratch = lowered.compile().memory_analysis().temp_size_in_bytes
        state = tx.summary(params).state_bytes
        where = "every parameter" if everywhere else "the matrices, with `mixed`"
        return [where, dtype, f"{state / 1e9:.1f}", f"{scratch / state:.2f}"]

    rows = [row(dtype, everywhere) for dtype in ("float64", "float32") for everywhere in (0, 1)]
    return [["Shampoo on", "state", "state, GB", "temporaries / state"], *rows]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("Peak bytes for each weight. The state is 48 in float64, and 24 in float32.\n")
    for header, *rows in (eager_rows(), jax_rows()):
        print(table(header, rows), end="\n\n")


if __name__ == "__main__":
    main()

"""How far NumPy, Torch and JAX part on real gradients at any scale: python -m benchmarks.agreement

Each takes the same float32 gradients at the default options. A figure is the largest relative
distance between two backends' updates on any step. The Shampoos have an exact update too.
"""

import itertools

import numpy as np

from benchmarks.timing import table
from tests.support.interfaces import Jax, NumPy, Torch, relative_error
from tests.support.networks import exact_updates, mlp_gradients, updates_of

SCALES = (1e-4, 1.0, 30.0, 1e3, 1e5)
EXACT_BETAS = {"AdamWShampoo": (0.95, 0.95), "Shampoo": (0.0, 1.0)}
# The algorithm, the layer's width, the batch's size, and the number of steps.
RUNS = [
    *((name, *run) for name in EXACT_BETAS for run in ((128, 32, 12), (512, 32, 4))),
    ("SOAP", 64, 32, 200),
    *((name, 96, 8, 200) for name in ("SOAP", "KLShampoo", "Muon")),
    ("FullMatrixAdaGrad", 12, 4, 200),
]


def worst_distance(algorithm: str, gradients: list[np.ndarray]) -> float:
    runs = [updates_of(interface, algorithm, gradients) for interface in (NumPy, Torch, Jax)]
    if algorithm in EXACT_BETAS:
        runs.append(list(exact_updates(gradients, *EXACT_BETAS[algorithm])))
    return max(max(map(relative_error, *pair)) for pair in itertools.combinations(runs, 2))


def main() -> None:
    rows = []
    for algorithm, width, batch, steps in RUNS:
        gradients = mlp_gradients(width, steps, batch)
        found = [worst_distance(algorithm, [np.float32(s) * g for g in gradients]) for s in SCALES]
        rows.append([algorithm, width, batch, steps, *(f"{each:.0e}" for each in found)])
    print(table(["algorithm", "width", "batch", "steps", *(f"loss × {s:g}" for s in SCALES)], rows))


if __name__ == "__main__":
    main()

import gc

import numpy as np
import psutil
import pytest

from shampoo_ref.theory import step_bound
from tests.support.interfaces import NumPy, Torch


@pytest.mark.parametrize(
    ("interface_class", "state_dtype", "solver", "steps"),
    [
        (NumPy, "float64", "auto", 10_000),
        (NumPy, "float32", "auto", 10_000),
        (Torch, "float32", "auto", 10_000),
        (NumPy, "float32", "newton_schulz", 10_000),
    ],
)
def test_low_rank_gradients_stay_finite_and_bounded_in_flat_memory(
    interface_class, state_dtype, solver, steps
):
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((12, 2)), rng.standard_normal((2, 8))
    options = {"state_dtype": state_dtype, "solver": solver}
    run = interface_class("AdamWShampoo", {"w": np.zeros((12, 8))}, lr=1.0, **options)

    def train(first, last):
        for k in range(first, last):
            before = run.values()["w"]
            run.step({"w": 1e3 * left @ rng.standard_normal((2, 2)) @ right})
            assert (
                np.linalg.norm(run.values()["w"] - before, 2) <= step_bound(0.95, 0.95, k) * 1.001
            )
        gc.collect()
        return psutil.Process().memory_info().rss

    settled, final = train(1, steps // 5), train(steps // 5, steps + 1)
    assert final - settled < 2e6  # Keeping one gradient a step would take three times this.

"""What the composite step refuses, and how its options pass through the adapters."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import shampoo_ref as sr
from shampoo_ref.adapters import jax as sr_jax
from shampoo_ref.adapters import torch as sr_torch
from shampoo_ref.adapters.numpy import FullMatrixAdaGrad
from tests.core.test_composite import primed, problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": -1}, "l1 must be"),
        ({"l2_norm": np.nan}, "l2_norm must be"),
        ({"squared_l2": -0.5}, "squared_l2 must be"),
        ({"radius": -1}, "radius must be"),
        ({"lower": np.inf}, "lower must be"),
        ({"upper": [0, np.nan]}, "upper must be"),
        ({"lower": [[0], [0, 1]]}, "lower must be"),
        ({"lower": "0"}, "lower must be"),
        ({"max_iterations": 0}, "max_iterations must be"),
        ({"lower": 1, "upper": 0}, "box is empty: lower is 1 and upper is 0"),
        ({"lower": [0, 2, 0], "upper": 1}, r"box is empty.*index \(1,\)"),
        ({"lower": [0, 0], "upper": [1, 1, 1]}, "do not broadcast together"),
        ({"lower": [0, 0]}, r"parameter 'w': lower has shape \(2,\)"),
        ({"upper": np.ones((2, 2, 3))}, "parameter 'w': upper has shape"),
        ({"l1": 1, "squared_l2": 1}, "one penalty; got l1 and squared_l2"),
        ({"radius": 1, "upper": 1}, "a ball or a box"),
        ({"radius": 1, "block_size": 2}, "radius concerns.*block_size"),
        ({"l2_norm": 1, "block_size": 2}, "l2_norm concerns.*block_size"),
        ({"lower": [0, 0, 0], "block_size": 3}, "with block_size, lower must be one number"),
        ({"upper": [1, 1, 1], "merge": 6}, "with merge, upper must be one number"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        FullMatrixAdaGrad({"w": np.zeros((2, 3))}, **options)


@pytest.mark.parametrize(
    "cell", [("none", "ball"), ("l2_norm", "free"), ("l1", "free"), ("l1", "ball"), ("none", "box")]
)
def test_a_step_that_the_cap_cuts_short_changes_nothing(cell):
    history, param, options = problem(cell, "ill", 24)
    before = param.copy()
    optimizer = primed(history, param, **options, max_iterations=1)
    with pytest.raises(sr.NonFiniteError, match="failed to converge"):
        optimizer.step([history[-1]])
    np.testing.assert_array_equal(param, before)

    optimizer.max_iterations = 100
    optimizer.step([history[-1]])
    primed(history, before, **options).step([history[-1]])
    np.testing.assert_array_equal(param, before)


def test_under_jit_the_cap_skips_the_step():
    optimizer = sr_jax.full_matrix_adagrad(0.5, delta=0.1, radius=0.1, max_iterations=1)
    param = jnp.arange(4.0)
    update, state = jax.jit(optimizer.update)(jnp.ones(4), optimizer.init(param), param)
    assert (state.count, state.skipped_steps) == (0, 1)
    assert not update.any()


@pytest.mark.parametrize("options", [{"l1": 0.1}, {"l2_norm": 0.1, "lower": 0}, {"radius": 0.1}])
@pytest.mark.parametrize("spoiled", ["gradient", "parameter"])
def test_a_nan_names_its_own_parameter(options, spoiled):
    params, grads = ({"a": np.arange(3.0), "b": np.arange(3.0)} for _ in range(2))
    (grads if spoiled == "gradient" else params)["b"][1] = np.nan
    with pytest.raises(sr.NonFiniteError, match="parameter 'b' contains NaN"):
        FullMatrixAdaGrad(params, delta=0.0, **options).step(grads)


def test_traced_options_follow_a_schedule_and_a_bad_value_skips_the_step():
    inject = optax.inject_hyperparams(sr_jax.full_matrix_adagrad, static_args="max_iterations")
    optimizer = inject(1.0, delta=1.0, l2_norm=1.0, radius=lambda count: 2.0 - 3 * count)
    param = jnp.array([3.0, 4.0])
    state, update = optimizer.init(param), jax.jit(optimizer.update)
    step, state = update(jnp.zeros(2), state, param)
    np.testing.assert_allclose(param + step, [1.2, 1.6], rtol=1e-6)
    step, state = update(jnp.zeros(2), state, param)
    assert state.inner_state.skipped_steps == 1
    assert not step.any()


def test_optax_must_be_given_the_parameters():
    optimizer = sr_jax.full_matrix_adagrad(lower=0.0)
    with pytest.raises(ValueError, match="params"):
        optimizer.update(jnp.ones(2), optimizer.init(jnp.ones(2)))


def test_torch_groups_have_their_own_options_and_survive_a_save():
    sparse, bounded = torch.tensor([0.3, -2.0]), torch.tensor([0.3, -2.0])

    def build():
        boxed = {"params": [bounded], "l1": None, "lower": torch.tensor([0.5, -1.0])}
        return sr_torch.FullMatrixAdaGrad([{"params": [sparse]}, boxed], lr=1, delta=1, l1=0.5)

    torch.save(build().state_dict(), file := io.BytesIO())
    optimizer = build()
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    sparse.grad, bounded.grad = torch.zeros(2), torch.zeros(2)
    optimizer.step()
    assert sparse.tolist() == [0, -1.5]
    assert bounded.tolist() == [0.5, -1]

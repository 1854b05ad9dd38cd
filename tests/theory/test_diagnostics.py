"""Diagnostics, against closed forms and against what the optimizers really did."""

import math
import warnings

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import shampoo_ref as sr
from shampoo_ref.adapters import jax as sr_jax
from shampoo_ref.adapters import torch as sr_torch
from shampoo_ref.adapters.numpy import AdamWShampoo, FullMatrixAdaGrad, Shampoo
from shampoo_ref.theory import diagnose

BETAS = (0.8, 0.9)


def run(grads, optimizer=AdamWShampoo, **options):
    """The diagnostics of the last step, and its direction as read off the parameter."""
    x = np.zeros(np.shape(grads[0]))
    if optimizer is AdamWShampoo:
        options = {"betas": BETAS} | options
    running = optimizer({"w": x}, lr=1.0, **options)
    for grad in grads:
        x[...] = 0
        running.step({"w": np.asarray(grad)})
    pair = {"w": x}, {"w": np.asarray(grads[-1])}
    return diagnose(running.checkpoint(), *pair, betas=options.get("betas"))["w"], -x


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def test_scalars_in_closed_form():
    x, grad = np.eye(3, 2) * [2, -5], np.eye(3, 2) * [3, 4]
    optimizer = Shampoo({"w": x}, lr=0, eps=9)
    optimizer.step({"w": grad})
    scalars = diagnose(optimizer.checkpoint(), {"w": x}, {"w": grad}, weight_decay=0.1).scalars()
    assert scalars == pytest.approx(
        {
            "param_op_norm/w": 5,
            "decay_times_op_norm/w": 0.5,
            "grad_nuclear_norm/w": 7,
            "grad_nuclear_ratio/w": 1.4,
            "eps_hat/w": 9,
            "factor_max_eigenvalue/w": 16,
            "ridge_active/w": 0,
            "direction_op_norm/w": 0.8,
            "muon_angle/w": math.degrees(math.atan2(0.8, math.sqrt(0.5))) - 45,
        }
    )
    assert {type(value) for value in scalars.values()} == {float}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 3), {}),
        ((3, 5), {"p": 1}),
        ((5, 3), {"p": math.inf}),
        ((5, 3), {"q": 3}),
        ((5, 3), {"exponents": (0.5, 0.2)}),
        ((7, 5), {"block_size": 3}),
        ((5, 3), {"max_dim": 4}),
        ((2, 3, 4), {"merge": "last", "block_size": 4}),
        ((2, 3), {"merge": 6}),
        ((4,), {}),
        ((), {}),
        ((5, 3), {"bias_correction": True, "nesterov": True}),
        ((5, 3), {"state_dtype": "float32"}),
        ((5, 3), {"optimizer": Shampoo}),
    ],
)
def test_the_str_matrices_give_the_real_direction(shape, options):
    found, taken = run(normal(4, *shape), eps=1e-2, **options)
    merged = taken.reshape([cut.stop for cut in found.blocks[-1].index])
    tolerance = 1e-4 if "state_dtype" in options else 1e-9
    assert sum(block.direction.size for block in found.blocks) == taken.size
    for block in found.blocks:
        product = block.row_str() @ block.polar @ block.column_str()
        np.testing.assert_allclose(product.ravel(), merged[block.index].ravel(), atol=tolerance)


def test_str_matrices_in_closed_form():
    (block,) = run([np.diag([3.0, 4.0])], betas=(0, 0), eps=9, p=3)[0].blocks
    energy = np.diag([9 / 18, 16 / 25])
    np.testing.assert_allclose(block.row_str(), energy ** (1 / 6))
    np.testing.assert_allclose(block.column_str(), energy ** (1 / 3))


@pytest.mark.parametrize(
    "options",
    [
        {"refresh_every": 3},
        {"refresh_every": 3, "bias_correction": True},
        {"graft": "adam", "nesterov": True},
        {"graft": "rmsprop", "start_step": 2, "refresh_every": 3},
        {"graft": "sgd", "start_step": 9},
        {"diagonal": True},
        {"optimizer": Shampoo, "graft": "adam"},
    ],
)
@pytest.mark.parametrize("shape", [(7, 5), (5, 2, 3)])
def test_the_direction_is_the_one_taken(shape, options):
    found, taken = run(normal(5, *shape), block_size=4, **options)
    for block in found.blocks:
        np.testing.assert_allclose(block.direction, taken[block.index], atol=1e-9)


def test_spectra_follow_bias_correction_sides_and_diagonals():
    grad = normal(5, 3)
    found, _ = run([grad] * 2, bias_correction=True, max_dim=4, eps=0.5)
    rows, columns = np.sort(np.sum(grad**2, axis=1))[::-1], np.linalg.svdvals(grad) ** 2
    np.testing.assert_allclose(found.blocks[0].spectra[0], rows)
    np.testing.assert_allclose(found.blocks[0].spectra[1], columns)
    assert found.scalars["eps_hat"] == pytest.approx(min(rows[-1], columns[-1]) + 0.5)
    (one_sided,) = run([grad], p=math.inf)[0].blocks
    assert list(one_sided.spectra) == [1]
    np.testing.assert_allclose(one_sided.spectra[1], 0.1 * columns)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_ridge_rule_is_seen_block_by_block(dtype):
    grad = np.diag([1e3, 0, 1e-6, 0])[:, :2] + np.eye(4, 2, k=-2) * 1e-6
    found, _ = run([grad], Shampoo, block_size=2, state_dtype=dtype)
    assert [block.ridge_active for block in found.blocks] == [True, False]
    assert found.blocks[0].ridges[0] == pytest.approx(
        1e6 * max(4 * np.finfo(dtype).eps, 2**-42), rel=1e-6
    )
    assert found.scalars["ridge_active"] == 0.5
    assert run([grad], Shampoo, max_dim=1, state_dtype=dtype)[0].scalars["ridge_active"] == 0


def test_without_memory_the_angle_to_muon_is_zero():
    found, _ = run(normal(2, 7, 5), betas=(0, 0), block_size=4, p=math.inf, eps=1e-9)
    assert found.scalars["muon_angle"] < 1e-3


@pytest.mark.parametrize(("merge", "shape"), [(None, (2, 12)), ("last", (6, 4)), (24, (2, 12))])
def test_a_tensor_is_measured_as_a_matrix(merge, shape):
    grad = normal(2, 3, 4)
    wanted = np.linalg.norm(grad.reshape(shape), "nuc")
    assert run([grad], merge=merge)[0].scalars["grad_nuclear_norm"] == pytest.approx(wanted)


def test_every_backend_agrees():
    options = {"lr": 0.0, "eps": 1e-3, "block_size": 4, "p": 3}
    x, grad = np.round(normal(2, 6, 3) * 8) / 8  # Exact in bfloat16.

    def pure(xp):
        opt, params, grads = sr.adamw_shampoo(**options), [xp.asarray(x)], [xp.asarray(grad)]
        _, state = opt.step(params, grads, opt.init(params))
        return diagnose(opt.checkpoint(state, params), params, grads).scalars()

    param = torch.nn.Parameter(torch.tensor(x, dtype=torch.bfloat16))
    param.grad = torch.tensor(grad, dtype=torch.bfloat16)
    optimizer = sr_torch.AdamWShampoo([param], **options)
    optimizer.step()
    tx = sr_jax.adamw_shampoo(0.0, eps=1e-3, block_size=4, p=3)
    params, grads = [jnp.asarray(x, jnp.bfloat16)], [jnp.asarray(grad, jnp.float32)]
    _, state = jax.jit(tx.update)(grads, tx.init(params), params)
    with warnings.catch_warnings(action="error"):
        others = (
            pure(array_api_strict),
            diagnose(optimizer.checkpoint(), [param], [param.grad]).scalars(),
            diagnose(tx.checkpoint(state, params), params, grads).scalars(),
        )
    for found in others:
        assert found == pytest.approx(pure(np), rel=1e-8)


def test_a_saved_file_gives_the_same_diagnostics(tmp_path):
    x, grad = normal(2, 4, 3)
    optimizer = AdamWShampoo(x, p=math.inf)
    optimizer.step(grad)
    optimizer.save(tmp_path / "state")
    loaded = diagnose(sr.Checkpoint.load(tmp_path / "state"), x, grad)
    assert loaded.scalars() == diagnose(optimizer.checkpoint(), x, grad).scalars()


def test_what_cannot_be_measured_is_left_out_or_nan():
    params = {"idle": np.ones(2), "empty": np.ones((0, 3)), "zero": np.ones((2, 2))}
    grads = {"idle": None, "empty": np.ones((0, 3)), "zero": np.zeros((2, 2))}
    optimizer = AdamWShampoo(params)
    optimizer.step(grads)
    found = diagnose(optimizer.checkpoint(), params, grads)
    assert (list(found["idle"].scalars), found["empty"].scalars) == (["param_op_norm"], {})
    assert math.isnan(found["zero"].scalars["muon_angle"])
    assert math.isnan(found["zero"].scalars["grad_nuclear_ratio"])
    overflowed = {"zero": np.full((2, 2), math.inf)}
    scalars = diagnose(optimizer.checkpoint(), {"zero": params["zero"]}, overflowed).scalars()
    assert math.isnan(scalars["grad_nuclear_norm/zero"])
    assert scalars["eps_hat/zero"] == 1e-12
    found, _ = run([np.diag([3.0, 4.0])], FullMatrixAdaGrad)
    assert (found.scalars["grad_nuclear_norm"], found.blocks) == (7, ())


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 2, 2), {}, "merge="),
        ((5000, 2), {"max_dim": 4096}, "would have 5,000 rows"),
        ((2, 2), {"diagonal": True}, "no roots"),
        ((2, 2), {"graft": "sgd", "start_step": 2}, "no roots"),
    ],
)
def test_str_matrices_are_refused_where_there_are_none(shape, options, message):
    with pytest.raises(ValueError, match=message):
        run(normal(1, *shape), **options)[0].blocks[0].row_str()


ONES = np.ones((2, 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"betas": None}, ValueError, "'w' has bias_correction, so pass its optimizer's betas"),
        ({"weight_decay": -1}, ValueError, "weight_decay must be"),
        ({"checkpoint": {}}, TypeError, "checkpoint must be"),
        ({"grads": {"v": ONES}}, ValueError, "one lacks 'v'"),
        ({"params": [ONES], "grads": [ONES]}, ValueError, "no parameter '0'; its first are 'w'"),
        ({"grads": {"w": np.ones(4)}}, ValueError, r"gradient of parameter 'w' has shape \(4,\)"),
        ({"grads": {"w": ONES * 1j}}, TypeError, "real floating"),
        ({"grads": {"w": torch.eye(2).to_sparse()}}, TypeError, "dense array"),
    ],
)
def test_bad_input_is_named(change, error, message):
    params, grads = {"w": ONES.copy()}, {"w": ONES}
    optimizer = AdamWShampoo(params, betas=BETAS, bias_correction=True)
    optimizer.step(grads)
    good = {"checkpoint": optimizer.checkpoint(), "params": params, "grads": grads, "betas": BETAS}
    with pytest.raises(error, match=message):
        diagnose(**good | change)

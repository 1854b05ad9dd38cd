"""16-bit parameters keep the updates that rounding would drop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from shampoo_ref.adapters import jax as for_jax
from shampoo_ref.adapters import torch as for_torch
from tests.support.interfaces import draw, supported

# With no momentum, the sign of each diagonal entry is the direction, so each step moves it by lr.
LR, STEPS = 2.0**-14, 512
SIGNS = np.diag([1.0, -1.0, 1.0])
OPTIONS = {"graft": "adam", "refresh_every": 3, "eps": 1e-6}


@pytest.mark.without("Core")  # array-api-strict has no float16.
@pytest.mark.parametrize("large", [False, True])
def test_float16_follows_the_exact_run(interface, algorithm, large, request):
    if large and interface.__name__ != "Jax":  # JAX has only one kind of step.
        request.getfixturevalue("screened")
    start, *gradients = draw({"w": (4, 3)}, 31, dtype=np.float16)
    options = supported(algorithm, lr=2e-4, weight_decay=0.5, **OPTIONS)
    narrow = interface(algorithm, start, **options).step(*gradients)
    start, *gradients = ({"w": x["w"].astype(np.float32)} for x in (start, *gradients))
    wide = interface(algorithm, start, **options).step(*gradients).values()["w"]
    (region,) = narrow.checkpoint().parameters["w"].regions
    np.testing.assert_allclose(narrow.values()["w"] + region["carry"][0], wide, atol=3e-6)


def in_torch(steps, saved=None, start=1.0):
    param = torch.full((3, 3), start, dtype=torch.bfloat16, requires_grad=True)
    optimizer = for_torch.AdamWShampoo([("w", param)], lr=LR, betas=(0.0, 0.0))
    if saved:
        optimizer.load_state_dict(saved)
    param.grad = torch.tensor(SIGNS, dtype=torch.bfloat16)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


@pytest.mark.parametrize("large", [False, True])
def test_bfloat16_in_torch(large, request):
    if large:
        request.getfixturevalue("screened")
    np.testing.assert_array_equal(in_torch(STEPS)[0].detach().float(), 1 - STEPS * LR * SIGNS)


def test_bfloat16_under_jit():
    tx, params = for_jax.adamw_shampoo(LR, 0.0, 0.0), {"w": jnp.ones((3, 3), jnp.bfloat16)}
    grads = {"w": jnp.asarray(SIGNS, jnp.bfloat16)}

    def step(_, carry):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    moved, state = jax.lax.fori_loop(0, STEPS, step, (params, tx.init(params)))
    np.testing.assert_array_equal(moved["w"].astype(float), 1 - STEPS * LR * SIGNS)
    with pytest.raises(ValueError, match=r"16-bit.*update\(grads, state, params\)"):
        tx.update(grads, state)


def test_the_carry_is_saved_and_starts_at_zero_where_it_was_not():
    param, optimizer = in_torch(20)
    assert (param == 1).all()
    saved = optimizer.state_dict()
    expected = -21 * LR * SIGNS
    resumed, optimizer = in_torch(1, saved)
    np.testing.assert_allclose(optimizer.state[resumed]["carry"][0], expected, atol=1e-9)
    del saved["state"][0]["carry"]
    resumed, optimizer = in_torch(1, saved)
    np.testing.assert_allclose(optimizer.state[resumed]["carry"][0], -LR * SIGNS, atol=1e-9)


def test_a_model_that_is_cast_after_the_optimizer_is_built_gets_a_carry():
    model = torch.nn.Linear(3, 3, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = for_torch.AdamWShampoo(model.parameters(), lr=LR, betas=(0.0, 0.0))
    model.weight.grad = torch.zeros(3, 3)
    optimizer.step()
    model.bfloat16().weight.grad = torch.tensor(SIGNS, dtype=torch.bfloat16)
    for _ in range(STEPS):
        optimizer.step()
    np.testing.assert_array_equal(model.weight.detach().float(), 1 - STEPS * LR * SIGNS)


def test_a_penalty_still_gives_exact_zeros():
    param = torch.full((4,), 0.3, dtype=torch.bfloat16, requires_grad=True)
    optimizer = for_torch.FullMatrixAdaGrad([param], lr=0.01, delta=1.0, l1=1.0)
    for _ in range(50):
        param.grad = torch.full((4,), 0.01, dtype=torch.bfloat16)
        optimizer.step()
    assert not param.any()


def test_a_pruned_weight_does_not_get_its_old_carry():
    param, optimizer = in_torch(20)
    param.data.zero_()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert not param.any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_reloaded_weights_stand_still_at_a_rate_of_zero(library, dtype):
    start, reloaded, grad = (x["w"] for x in draw({"w": (16, 16)}, 3))
    if library == "torch":
        start, reloaded, grad = (
            torch.tensor(x).to(getattr(torch, dtype)) for x in (start, reloaded, grad)
        )
        param = start.requires_grad_()
        optimizer, param.grad = for_torch.Muon([param], lr=0.1), grad
        optimizer.step()
        param.data.copy_(reloaded)
        optimizer.param_groups[0]["lr"] = 0.0
        optimizer.step()
        assert torch.equal(param, reloaded)
    else:
        start, reloaded, grad = (jnp.asarray(x, dtype) for x in (start, reloaded, grad))
        tx = for_jax.muon(lambda count: jnp.where(count == 0, 0.1, 0.0))
        _, state = tx.update(grad, tx.init(start), start)
        assert not tx.update(grad, state, reloaded)[0].any()

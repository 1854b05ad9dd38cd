"""A step's extra inputs: numbers, and arrays that are cut as the gradient is."""

from pathlib import Path

import numpy as np
import optax
import pytest
import torch

import shampoo_ref as sr
from examples.research import polyak, sophia
from shampoo_ref.adapters import jax as for_jax
from shampoo_ref.adapters import torch as for_torch
from shampoo_ref.conformance.variants import check_variant
from tests.support.interfaces import NumPy, draw, relative_error

SHAPES = {"w": (5, 3), "b": (3,), "k": (2, 3, 4)}
ZEROS = {name: np.zeros(shape) for name, shape in SHAPES.items()}
GRADS, HESSIAN = draw(SHAPES, 2)


def sophias_first_step(name):
    return -np.clip(0.04 * GRADS[name] / np.maximum(50 * 0.01 * HESSIAN[name], 1e-12), -1, 1)


def test_an_array_is_cut_as_the_gradient_is(interface):
    run = interface(sophia.Sophia, ZEROS, lr=1.0, gamma=50.0, block_size=2, merge="last")
    run.take(run.convert(GRADS), hessian=run.convert(HESSIAN))
    for name, value in run.values().items():
        assert relative_error(value, sophias_first_step(name)) < 1e-13


@pytest.mark.parametrize(("lr", "rate"), [(1.0, 0.125), (0.1, 0.1)])
def test_a_polyak_step_is_the_gap_over_the_squared_norm(interface, lr, rate):
    run = interface(polyak.Polyak, ZEROS, lr=lr, least_loss=1.0)
    run.take(run.convert(GRADS), loss=run.array(np.array(3.0)), grad_norm=4)
    assert relative_error(run.values()["w"], -rate * GRADS["w"]) < 1e-15


def test_bad_extras_are_refused_by_name_and_nothing_changes(interface):
    run, numbers = interface(sophia.Sophia, ZEROS), interface(polyak.Polyak, ZEROS)
    before, grads = run.snapshot(), run.convert(GRADS)
    with pytest.raises(TypeError, match="needs the extra 'hessian'"):
        run.take(grads)
    with pytest.raises(ValueError, match=r"extra 'hessian' of parameter 'b' has shape \(5, 3\)"):
        run.take(grads, hessian=grads | {"b": grads["w"]})
    with pytest.raises(TypeError, match=r"extra 'loss' must be one number; got shape \(3,\)"):
        numbers.take(grads, loss=grads["b"], grad_norm=1.0)
    with pytest.raises(sr.NonFiniteError, match="extra 'hessian' of parameter 'b' contains NaN"):
        run.take(grads, hessian=run.convert(GRADS | {"b": np.full(3, np.nan)}))
    np.testing.assert_equal(run.snapshot(), before)


class OverLoss(sophia.Sophia):
    def statistics(self, step, state):
        return super().statistics(step, state) | {"curvature": 1 / step.extras["hessian"]}


def test_a_fork_leaves_what_depends_on_an_extra_as_it_starts():
    run = NumPy(OverLoss, ZEROS)
    run.fork(NumPy("AdamWShampoo", ZEROS).step(GRADS).checkpoint())
    np.testing.assert_equal(run.read("w", "curvature"), 0)


def test_torch_takes_a_list_or_a_dict_by_parameter_and_refuses_a_stray_name():
    for form in (lambda pairs: [x for _, x in pairs], dict):
        params = {name: torch.tensor(x, requires_grad=True) for name, x in ZEROS.items()}
        optimizer = for_torch.from_method(sophia.Sophia)(params.values(), lr=1.0, gamma=50.0)
        for name, param in params.items():
            param.grad = torch.tensor(GRADS[name])
        hessian = form([(param, torch.tensor(HESSIAN[name])) for name, param in params.items()])
        with pytest.raises(TypeError, match="takes no extra 'loss'"):
            optimizer.step(extras={"hessian": hessian, "loss": 1.0})
        optimizer.step(extras={"hessian": hessian})
        assert relative_error(params["k"].detach().numpy(), sophias_first_step("k")) < 1e-13


def test_optax_passes_them_through_a_chain_and_mixed_and_ignores_the_others():
    part = for_jax.from_method(sophia.Sophia)(1.0, gamma=50.0)
    tx = optax.chain(optax.identity(), for_jax.mixed(part, part, lambda _, leaf: leaf.ndim == 1))
    zeros, grads, hessian = (optax.tree.cast(x, np.float32) for x in (ZEROS, GRADS, HESSIAN))
    updates, _ = tx.update(grads, tx.init(zeros), zeros, hessian=hessian, value_fn=print)
    for name, update in updates.items():
        assert relative_error(update, sophias_first_step(name)) < 1e-6


@pytest.mark.parametrize(("module", "variant"), [(sophia, sophia.Sophia), (polyak, polyak.Polyak)])
def test_the_examples_are_short_and_pass_the_check(module, variant):
    assert len(Path(module.__file__).read_text(encoding="utf-8").splitlines()) < 30
    assert max(check_variant(variant(lr=2.0), [(3, 2)]).errors.values()) < 1e-12

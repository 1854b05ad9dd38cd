"""Draws, refreshes by the data, other dtypes, schedules, and the examples that use them."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref import variants as v
from shampoo_ref.conformance.variants import check_variant
from shampoo_ref.linalg import draws
from tests.support.interfaces import NumPy, draw, relative_error
from tests.support.research import EXAMPLES, FOLDER, example


class Noise(v.Method):
    def direction(self, step, state):
        def sample():
            return step.normal(*step.shape)

        first = step.cond(step.k == 2, lambda: sample() + 0 * sample(), sample)
        return {"direction": (first + sample()) / 2**0.5}


def noise(interface, shapes, steps=3, **options):
    zeros = {name: np.zeros(shape) for name, shape in shapes.items()}
    return interface(Noise, zeros, lr=1.0, **options).step(*[zeros] * steps).values()


def test_the_bits_are_threefrys():
    from jax.extend.random import threefry_2x32

    key, counter = np.random.default_rng(0).integers(2**32, size=(2, 2, 1), dtype=np.uint32)
    found = draws.threefry(tuple(key.view(np.int32)), tuple(counter.view(np.int32)))
    np.testing.assert_equal(
        np.concatenate(found).view(np.uint32), np.array(threefry_2x32(key[:, 0], counter[:, 0]))
    )


def test_draws_are_normal_and_independent():
    from scipy.stats import kstest

    shapes = {"a": (200, 101), "b": (200, 101)}
    one, other = (noise(NumPy, shapes, block_size=(100, None), seed=seed) for seed in (0, 1))
    blocks = np.array([*one.values(), other["a"]]).reshape(6, -1) / 3**0.5
    assert kstest(blocks.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(blocks) - np.eye(6)).max() < 0.04


def test_draws_are_the_same_on_every_backend_beside_any_other_parameters(interface):
    expected = noise(NumPy, {"w": (5, 3)}, block_size=2)["w"]
    found = noise(interface, {"a": (2, 2), "w": (5, 3)}, block_size=2)["w"]
    assert relative_error(found, expected) < 1e-14


def test_the_check_names_a_generator():
    rng = np.random.default_rng(0)

    class Impure(v.Method):
        def direction(self, step, state):
            return {"direction": step.grad * float(rng.random())}

    with pytest.raises(sr.StageError, match=r"'direction'.*run again.*step\.normal"):
        check_variant(Impure())


@dataclass(frozen=True, kw_only=True)
class Counting(v.Method):
    """It counts the steps on which a block's gradient has a positive sum."""

    def init(self, step):
        return {"count": step.zeros(dtype=step.xp.int16), "seen": step.zeros(dtype=step.xp.bool)}

    def refreshes(self, k):
        return k != 2

    def stale(self, step, state):
        return step.xp.sum(step.grad, axis=1) > 0

    def roots(self, step, state):
        return {"count": state["count"] + 1, "seen": state["count"] >= 0}

    def direction(self, step, state):
        return {"direction": step.grad}


def test_only_stale_blocks_refresh_and_integer_state_is_saved(interface, tmp_path):
    signs = np.array([[1.0, -1, -1], [1, 1, 1], [1, 1, -1], [-1, -1, -1]])
    run = interface(Counting, {"w": np.zeros(3)}, block_size=1, log_metrics=True)
    run.step(*({"w": row} for row in signs))
    assert run.metrics()["root_age/w"] == 1
    run.checkpoint().save(tmp_path / "state")
    run.restore(sr.Checkpoint.load(tmp_path / "state"))
    np.testing.assert_array_equal(run.read("w", "count"), np.int16([2, 1, 0]), strict=True)
    np.testing.assert_array_equal(run.read("w", "seen"), [True, True, False], strict=True)


def test_a_shampoo_that_is_never_stale_has_its_first_roots_and_the_cap(interface):
    class Never(v.AdamWShampoo):
        def stale(self, step, state):
            return step.zeros() > 0

    start, *gradients = draw({"w": (4, 3)}, 6)
    once = NumPy("AdamWShampoo", start, eps=1e-4, refresh_every=((1, 1), (2, 1000))).step(
        *gradients
    )
    found = interface(Never, start, eps=1e-4).step(*gradients).values()["w"]
    assert relative_error(found - start["w"], once.values()["w"] - start["w"]) < 1e-9


def test_the_other_blocks_do_not_pay():
    with mock.patch.object(Counting, "roots", autospec=True, side_effect=Counting.roots) as roots:
        NumPy(Counting, {"w": np.zeros(5)}, block_size=1).step({"w": np.array([1.0, 0, 0, 1, 0])})
    assert [call.args[1].blocks for call in roots.call_args_list] == [2]


@pytest.mark.parametrize(
    ("name", "steps"), [("Shampoo", [1, 2, 4, 6, 9, 12]), ("SOAP", [1, 3, 5, 7, 10])]
)
def test_refresh_every_follows_a_schedule(interface, name, steps):
    start, *gradients = draw({"w": (3, 2)}, 13)
    run = interface(name, start, refresh_every=[(1, 2), (6, 3)], log_metrics=True)
    ages = [run.step(grads).metrics()["root_age/w"] for grads in gradients]
    assert [k for k, age in enumerate(ages, 1) if age == 0] == steps


@pytest.mark.parametrize("shape", [(6, 5), (2, 9)])
def test_muon_takes_coefficients_for_each_iteration(interface, shape):
    sets = [(8.3, -23.6, 17.3), (4.1, -2.9, 0.54), (3.9, -2.9, 0.55), (1.5, -0.5, 0)]
    (grads,) = draw({"w": shape})
    left, values, right = np.linalg.svd(grads["w"] / np.linalg.norm(grads["w"]), False)
    for a, b, c in sets:
        values = a * values + b * values**3 + c * values**5
    run = interface(
        "Muon", {"w": np.zeros(shape)}, lr=1.0, scale=None, iterations=4, coefficients=sets
    )
    assert relative_error(run.step(grads).values()["w"], -left * values @ right) < 1e-12
    with pytest.raises(ValueError, match="4 sets, but iterations is 5"):
        sr.muon(coefficients=sets)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_passes_the_check(name):
    assert len((FOLDER / f"{EXAMPLES[name]}.py").read_text(encoding="utf-8").splitlines()) < 60
    assert check_variant(example(name)()).errors.keys() >= {"strict", "torch", "jax"}


@pytest.mark.without("Core")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_resumes_bitwise(interface, name):
    start, *gradients = draw({"w": (6, 3)}, 9)
    run = interface(example(name), start, block_size=3).step(*gradients[:4])
    resumed = interface(example(name), run.values(), block_size=3)
    resumed.restore(run.checkpoint())
    np.testing.assert_equal(*(each.step(*gradients[4:]).snapshot() for each in (resumed, run)))


def test_psgd_kron_is_the_published_one_given_the_same_draws():
    import torch
    from pytorch_optimizer import Kron

    probes, normal = [], draws.normal

    def keep(*args):
        probes.append(normal(*args))
        return probes[-1]

    start, *gradients = draw({"w": (6, 4)}, 21)
    with mock.patch.object(draws, "normal", keep):
        ours = NumPy(example("PSGDKron"), start, lr=0.1, betas=(0.9, 0.0)).step(*gradients)
    param = torch.tensor(start["w"], requires_grad=True)
    theirs = Kron(
        [param],
        0.1,
        0.9,
        pre_conditioner_update_probability=1.0,
        balance_prob=0.0,
        precondition_dtype=torch.float64,
    )
    for grads, probe in zip(gradients, probes, strict=True):
        param.grad = torch.tensor(grads["w"])
        with mock.patch.object(torch, "randn_like", return_value=torch.tensor(probe[0])):
            theirs.step()
    # It solves in float32.
    assert (
        relative_error(ours.values()["w"] - start["w"], param.detach().numpy() - start["w"]) < 1e-5
    )


def test_spluss_average_comes_back_in_the_parameters_shape(interface):
    start, *gradients = draw({"w": (5, 3)}, 4)
    run = interface(example("SPlus"), start, lr=0.5, block_size=3, average_decay=0.5)
    iterates = [run.step(grads).values()["w"] for grads in gradients]
    assert relative_error(run.read("w", "average"), np.average(iterates, 0, [1, 2, 4])) < 1e-12

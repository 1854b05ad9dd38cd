"""Stacks large enough for what the small vectors never reach: threads, parts, and products."""

import functools

import numpy as np
import pytest

from shampoo_ref import NonFiniteError
from tests.support.interfaces import Core, draw, relative_error, supported

BLOCKS, SIZE = 96, 64
THETA, BETA, EPS = 0.9, 0.95, 1e-6
OPTIONS = {"lr": 1.0, "betas": (THETA, BETA), "eps": EPS, "block_size": SIZE, "refresh_every": 3}
# Steps 4 and 5 have stale roots, and the cap binds on 5 alone.
MULTIPLES = (1.0, 2.0, -1.0, -0.5, 9.0, 1.0)
SPECTRA = {"flat": np.linspace(1, 2, SIZE), "decaying": 1 / np.arange(1, SIZE + 1)}


@functools.cache
def bases():
    return np.linalg.qr(np.random.default_rng(0).standard_normal((2, BLOCKS, SIZE, SIZE)))[0]


def with_singular_values(values):
    left, right = bases()
    return np.hstack(left * values @ right)


def exact_total(s):
    """Gradients that share their singular vectors make the step act on each value alone."""
    momentum = factor = total = 0 * s
    for k, multiple in enumerate(MULTIPLES, 1):
        momentum = THETA * momentum + (1 - THETA) * multiple * s
        factor = BETA * factor + (1 - BETA) * (multiple * s) ** 2
        if k not in (4, 5):
            root = (factor + EPS) ** -0.5
            cap = np.linalg.norm(root * momentum)
        total = total - root * momentum * min(1, cap / np.linalg.norm(root * momentum))
    return with_singular_values(total)


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-3)])
def test_they_follow_the_closed_form(interface, state_dtype, tolerance):
    for s in SPECTRA.values():
        grad = with_singular_values(s)
        run = interface("AdamWShampoo", {"w": 0 * grad}, state_dtype=state_dtype, **OPTIONS)
        run.step(*({"w": multiple * grad} for multiple in MULTIPLES))
        assert relative_error(run.values()["w"], exact_total(s)) < tolerance


@pytest.mark.parametrize(("bad", "entry"), [(np.nan, "gradient"), (1e200, "factor0")])
def test_a_fault_in_the_last_block_changes_nothing_on_any_step(interface, bad, entry):
    grad = with_singular_values(SPECTRA["flat"])
    faulty = grad.copy()
    faulty[-1, -1] = bad
    run = interface("AdamWShampoo", {"w": 0 * grad}, **OPTIONS)
    for multiple in MULTIPLES:
        with pytest.raises(NonFiniteError, match=f"the {entry} of parameter 'w'"):
            run.step({"w": faulty})
        run.step({"w": multiple * grad})
    assert relative_error(run.values()["w"], exact_total(SPECTRA["flat"])) < 1e-12


def test_factors_whose_sum_overflows_are_not_refused(interface):
    grad = with_singular_values(SPECTRA["flat"])
    run = interface("AdamWShampoo", {"w": 0 * grad}, **OPTIONS | {"betas": (0.0, 0.0)})
    run.step(*[{"w": 3e153 * grad}] * 4)
    squares = SPECTRA["flat"] ** 2
    expected = -4 * np.sqrt(squares / (squares + 2**-42 * np.linalg.norm(squares)))
    assert relative_error(run.values()["w"], with_singular_values(expected)) < 1e-12


def test_each_block_of_every_optimizer_steps_as_if_alone(interface, algorithm):
    shape = (8,) if algorithm == "FullMatrixAdaGrad" else (32, 32)
    gradients = draw({str(name): shape for name in range(24)}, 4)
    options = supported(algorithm, lr=1.0, delta=1.0, eps=1e-3, betas=(0.5, 0.5))
    zeros = {name: 0 * grad for name, grad in gradients[0].items()}
    together = interface(algorithm, zeros, **options).step(*gradients).values()
    alone = Core(algorithm, {"23": zeros["23"]}, **options)
    alone.step(*({"23": grads["23"]} for grads in gradients))
    assert relative_error(together["23"], alone.values()["23"]) < 1e-9

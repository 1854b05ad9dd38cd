"""The theorem's settings and bounds, and the counterexamples to the slides' statements."""

import functools
import math

import jax
import numpy as np
import pytest
import torch

import shampoo_ref as sr
from shampoo_ref.adapters import jax as sr_jax
from shampoo_ref.adapters import numpy as sr_numpy
from shampoo_ref.adapters import torch as sr_torch
from shampoo_ref.conformance.claims.problems import directions
from shampoo_ref.theory import Theorem, adagrad_regret_bound, shampoo_regret_bound, step_bound

CONSTANTS = {"smoothness": 2, "gap": 8, "variance": 16, "steps": 10_000, "shape": (12, 4)}
THEOREM = Theorem(**CONSTANTS)


def test_settings_where_noise_dominates():
    theorem = Theorem(**CONSTANTS, tau=0.25)
    assert theorem.effective_variance == 16
    assert (theorem.theta, theorem.eps, theorem.lr) == pytest.approx((0.99, 0.25, 0.00125))
    assert theorem.max_weight_decay == pytest.approx(2 / (math.sqrt(288) * 1000))
    assert theorem.max_initial_norm == pytest.approx(25)
    assert theorem.bound == pytest.approx((8 * 4 + 119 * 8) * 0.4)


def test_settings_without_noise():
    theorem = Theorem(**CONSTANTS | {"variance": 0}, gamma=0.01, eps_hat=4)
    assert theorem.effective_variance == pytest.approx(16)
    assert (theorem.theta, theorem.eps, theorem.lr) == pytest.approx((0.99, 1, 0.005))
    assert theorem.max_weight_decay == pytest.approx(2 / (math.sqrt(1152 * 4) * 1000))
    assert theorem.bound == pytest.approx((8 * 4 + 119 * 2) * 0.4)


@pytest.mark.parametrize("steps", [1, 3, 49, 10**9])
def test_gamma_one_without_noise_gives_no_momentum(steps):
    assert Theorem(**CONSTANTS | {"variance": 0, "steps": steps}).theta == 0


def test_every_adapter_takes_the_settings():
    # For G = E₁₁ and X₁ = E₁₁, the step is a scalar's.
    x, options = np.eye(12, 4) * [1, 0, 0, 0], THEOREM.options()
    wanted = x * (1 - 0.0025 * (options["weight_decay"] + 0.01 / math.sqrt(0.01 + 1)))
    pure = sr.adamw_shampoo(**options)
    in_place, param = x.copy(), torch.tensor(x, requires_grad=True)
    sr_numpy.AdamWShampoo(in_place, **options).step(x)
    param.grad = torch.tensor(x)
    sr_torch.AdamWShampoo([param], **options).step()
    with jax.enable_x64(True):
        tx, array = sr_jax.adamw_shampoo(**THEOREM.optax_options()), jax.numpy.asarray(x)
        from_jax = np.asarray(array + tx.update(array, tx.init(array), array)[0])
    for found in (pure.step(x, x, pure.init(x))[0], in_place, param.detach(), from_jax):
        np.testing.assert_allclose(found, wanted, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("smoothness", 0),
        ("gap", -1),
        ("gap", math.inf),
        ("variance", math.nan),
        ("steps", 0),
        ("steps", 2.5),
        ("shape", (3,)),
        ("shape", (0, 3)),
        ("gamma", 0),
        ("gamma", 1.5),
        ("tau", 2),
        ("tau", "1"),
        ("eps_hat", 0.5),
    ],
)
def test_a_constant_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        Theorem(**CONSTANTS | {name: value})


@pytest.mark.parametrize("constants", [{"variance": 1e300}, {"gamma": 1e-200}])
def test_settings_beyond_float64_are_refused(constants):
    with pytest.raises(ValueError, match="float64 cannot hold"):
        Theorem(**CONSTANTS | constants)


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, []),
        ({"p": 1, "max_dim": 12, "block_size": 12, "merge": "first"}, []),
        ({"p": math.inf, "max_dim": 4}, []),
        ({"betas": (0.99, math.sqrt(0.99)), "exponents": (0.1, 0.4)}, []),
        ({"weight_decay": 0, "initial_norm": 1e6}, []),
        ({"initial_norm": 51}, ["initial_norm"]),
        ({"betas": (0.9, 0.9)}, ["betas[0]"]),
        ({"betas": (0.99, 0.999)}, ["betas[1]"]),
        ({"betas": (0.99, 0.98)}, ["betas[1]"]),
        ({"eps": 1e-12, "lr": 0.1, "weight_decay": 0.1}, ["eps", "lr", "weight_decay"]),
        ({"bias_correction": True, "nesterov": True}, ["bias_correction", "nesterov"]),
        ({"graft": "adam", "refresh_every": 10}, ["graft", "refresh_every"]),
        ({"diagonal": True}, ["diagonal"]),
        ({"merge": 48}, ["merge"]),
        ({"block_size": 8}, ["block_size"]),
        ({"max_dim": 8}, ["max_dim"]),
        ({"exponents": 0.5}, ["exponents"]),
    ],
)
def test_violations(change, broken):
    assert [found.option for found in THEOREM.violations(**THEOREM.options() | change)] == broken


def test_violations_take_optax_spelling_and_say_what_is_needed():
    (found,) = THEOREM.violations(**THEOREM.optax_options() | {"learning_rate": 0.1})
    assert str(found) == "lr is 0.1, but the theorem needs η = √(ε̂Δ/(4KLσ̂²)): 0.0025"
    with pytest.raises(TypeError, match="Did you mean 'weight_decay'"):
        THEOREM.violations(weightdecay=0.1)


# The step bound


@pytest.mark.parametrize(("theta", "beta"), [(0, 0.5), (0.9, 0.9), (0.5, 0.25), (0.9, 0.3)])
@pytest.mark.parametrize("k", [1, 2, 40])
def test_step_bound_is_its_sum(theta, beta, k):
    total = math.fsum((theta**2 / beta) ** j for j in range(k))
    wanted = math.sqrt((1 - theta) ** 2 / (1 - beta) * total)
    assert step_bound(theta, beta, k) == pytest.approx(wanted, rel=1e-12)


def test_step_bound_limits():
    assert (step_bound(0, 0), step_bound(0.5, 0, 1)) == (1, 0.5)
    assert step_bound(0.5, 0, 2) == step_bound(0.9, 0.3) == step_bound(0.9, 0.3, 10**6) == math.inf
    for theta in np.linspace(0.01, 0.9999, 20):
        assert step_bound(theta, theta) == pytest.approx(1)
        assert 1 < step_bound(theta, math.sqrt(theta)) <= 2 / math.sqrt(3)


@pytest.mark.parametrize("p", [1, 1.5, 2, math.inf])
def test_step_bound_is_attained(p):
    theta, beta, first = 0.8, 0.9, np.random.default_rng(0).standard_normal((4, 3))
    grads = [first * (beta / theta) ** k for k in range(10)]
    for k, taken in enumerate(directions(grads, (4, 3), betas=(theta, beta), p=p), 1):
        assert np.linalg.norm(taken, 2) == pytest.approx(step_bound(theta, beta, k), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"), [("theta", (1, 0.5, 1)), ("beta", (0.5, -1, 1)), ("k", (0.5, 0.5, 0))]
)
def test_step_bound_names_a_bad_argument(name, arguments):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        step_bound(*arguments)


# The regret bounds


def test_shampoo_regret_bound():
    # L = diag(81, 16, 0) + εI and R = diag(81, 16) + εI.
    rank_one = [np.eye(3, 2) * [9, 0], np.eye(3, 2) * [0, 4]]
    bound = functools.partial(shampoo_regret_bound, lr=0.5, distance=2)
    assert bound(rank_one, eps=0) == pytest.approx((4 + 0.5) * 5 * 5)
    assert bound([sum(rank_one)], eps=0) == pytest.approx((4 + 0.5 * 2) * 5 * 5)
    side = 82**0.25 + 17**0.25
    assert bound(map(torch.tensor, rank_one), eps=1) == pytest.approx(4.5 * (side + 1) * side)


def test_shampoo_regret_bound_of_other_orders():
    tensor = np.eye(2)[:, :, None] * 8  # Its mode ranks are 2, 2 and 1.
    wanted = (2 + 4 ** (1 / 3)) * 4 * 4 * 128 ** (1 / 6)
    assert shampoo_regret_bound([tensor], lr=1, distance=2, eps=0) == pytest.approx(wanted)
    vector = np.array([3.0, 4, 0])
    assert shampoo_regret_bound([vector], lr=1, distance=2, eps=144) == pytest.approx(3 * 37)


def test_adagrad_regret_bound():
    bound = functools.partial(adagrad_regret_bound, lr=0.5, distance=2)
    grads = np.array([[3.0, -4.0]] * 4)
    assert bound(grads) == pytest.approx(4.5 * 10)
    assert bound(grads, diagonal=True) == pytest.approx(4.5 * 14)
    assert bound(grads[:1], diagonal=True) == pytest.approx(4.5 * 7)
    assert bound(grads, delta=1, optimum_norm=3) == pytest.approx(18 + 45)
    with pytest.raises(ValueError, match=r"^optimum_norm must be"):
        bound(grads, delta=1)


@pytest.mark.parametrize("bound", [shampoo_regret_bound, adagrad_regret_bound])
@pytest.mark.parametrize(
    "bad",
    [
        {"lr": 0},
        {"distance": -1},
        {"grads": []},
        {"grads": [np.ones(2), np.ones(3)]},
        {"grads": [np.array([math.nan])]},
    ],
)
def test_regret_bounds_name_a_bad_argument(bound, bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} "):
        bound(**{"grads": [np.ones(2)], "lr": 1, "distance": 1} | bad)


# Where the slides' statements fail

K = 100_000
SCALAR = {"smoothness": 1, "gap": 0.5, "variance": 0, "steps": K, "shape": (1, 1)}


def descend(start, optimum, options):
    """The mean |f′| and the largest |x| over K steps on f = (x − optimum)²/2."""
    tx = sr_jax.adamw_shampoo(**options)

    def step(carried, _):
        x, state = carried
        update, state = tx.update(x - optimum, state, x)
        return (x + update, state), x

    with jax.enable_x64(True):
        x = jax.numpy.full((1, 1), float(start))
        path = np.asarray(jax.lax.scan(step, (x, tx.init(x)), length=K)[1])
    return np.abs(path - optimum).mean(), np.abs(path).max()


def test_counterexample_to_k_under_the_radical():
    theorem = Theorem(**SCALAR)
    options = theorem.optax_options()
    assert not theorem.violations(initial_norm=150, **options)
    slides_decay = theorem.max_weight_decay * K ** (3 / 8)
    slides, _ = descend(150, 151, options | {"weight_decay": slides_decay})
    ours, reach = descend(150, 151, options)
    assert (round(slides), round(theorem.bound, 2)) == (32, 0.40)
    assert ours < theorem.bound
    assert reach < 1 / theorem.max_weight_decay


def test_counterexample_to_the_rate_without_gamma():
    theorem = Theorem(**SCALAR, gamma=1e-7)
    slides_bound = 127 * math.sqrt(2) * math.sqrt(0.5 / K)
    mean, _ = descend(0, 1, theorem.optax_options())
    assert (round(mean, 1), round(slides_bound, 2)) == (1.0, 0.40)
    assert mean < theorem.bound


def test_counterexample_to_bounding_the_start_by_its_largest_entry():
    theorem = Theorem(**SCALAR | {"shape": (64, 64)})
    norm = np.linalg.norm(np.full((64, 64), theorem.max_initial_norm), 2)
    assert theorem.max_weight_decay * norm == pytest.approx(64 / math.sqrt(1152))  # 1.89
    broken = theorem.violations(initial_norm=norm, **theorem.options())
    assert [violation.option for violation in broken] == ["initial_norm"]


@pytest.mark.parametrize(("power", "holds"), [(1, True), (0.5, False)])
def test_the_str_identity_needs_sigma_to_the_one_over_p(power, holds):
    grad, p, q, eps = np.diag([4.0, 9.0]), 3, 1.5, 1.0
    (taken,) = directions([grad], (2, 2), betas=(0, 0), p=p, eps=eps)
    sigma = np.diag(grad)
    row, column = ((sigma**2 + eps) ** (-1 / (2 * r)) * sigma ** (power / r) for r in (p, q))
    assert np.allclose(taken, np.diag(row * column)) == holds

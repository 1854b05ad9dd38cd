"""The composite step's answers: KKT residuals, CVXPY, and closed forms where minimisers tie."""

import array_api_strict
import cvxpy as cp
import jax
import numpy as np
import optax
import pytest
import torch

import shampoo_ref as sr
from benchmarks.composite_problems import CELLS, CONDITIONINGS, Instance, cell_options, gradients
from shampoo_ref.adapters import jax as sr_jax
from shampoo_ref.adapters import torch as sr_torch
from shampoo_ref.adapters.numpy import FullMatrixAdaGrad

every_cell = pytest.mark.parametrize("cell", CELLS, ids="-".join)
ITERATIVE = [cell for cell in CELLS if cell[0] == "l1" or cell[1] == "box"]


def primed(history, param, **options):
    """A NumPy optimizer that has seen all but the last gradient, and has not moved."""
    optimizer = FullMatrixAdaGrad([param], **{"delta": 0.0} | options)
    saved = optimizer.checkpoint()
    saved.parameters["0"].regions[0]["factor"][0] = history[:-1].T @ history[:-1]
    optimizer.restore(saved)
    return optimizer


def last_step(history, param, **options):
    history, param = np.array(history, float), np.array(param, float)
    primed(history, param, **options).step([history[-1]])
    return param


def problem(cell, conditioning, size, seed=0):
    random = np.random.default_rng([size, seed])
    history = gradients(conditioning, size, random)
    return history, random.standard_normal(size), {"lr": 0.5} | cell_options(*cell, history)


def run_numpy(param, grads, options):
    optimizer = FullMatrixAdaGrad([param := param.copy()], **options)
    for grad in grads:
        optimizer.step([grad])
        yield param.copy()


def run_strict(param, grads, options):
    optimizer, param = sr.full_matrix_adagrad(**options), array_api_strict.asarray(param)
    state = optimizer.init(param)
    for grad in grads:
        param, state = optimizer.step(param, array_api_strict.asarray(grad), state)
        yield np.from_dlpack(param)


def run_torch(param, grads, options):
    optimizer = sr_torch.FullMatrixAdaGrad([param := torch.tensor(param)], **options)
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
        yield param.numpy().copy()


def run_jax(param, grads, options):
    options = dict(options)
    optimizer = sr_jax.full_matrix_adagrad(options.pop("lr"), **options)
    state, update = optimizer.init(param), jax.jit(optimizer.update)
    for grad in grads:
        step, state = update(grad, state, param)
        yield np.asarray(param := optax.apply_updates(param, step))
    assert state.skipped_steps == 0


@every_cell
@pytest.mark.parametrize("run", [run_numpy, run_strict, run_torch, run_jax])
def test_every_step_meets_the_kkt_conditions_as_the_rank_grows(run, cell):
    history, param, options = problem(cell, "well", 6)
    with jax.enable_x64(True):
        points = [param, *run(param, history[:8], options)]
    for k in range(1, 9):
        assert Instance.after(history[:k], points[k - 1], options).residual(points[k]) < 1e-12
    if cell[0] == "l1":  # At rank 1, all entries but one are zero or on a bound.
        assert np.any(points[1] == 0)
        assert not np.any((np.abs(points) < 1e-9) & (np.array(points) != 0))
    if cell[1] == "box":
        assert options["lower"] <= np.min(points[1:])
        assert np.max(points[1:]) <= options["upper"]


@pytest.mark.parametrize("cell", [("l1", "ball"), ("l2_norm", "box"), ("l2_norm", "ball")])
def test_jax_without_x64_solves_in_float64(cell):
    history, param, options = problem(cell, "ill", 6)
    history, param = history.astype(np.float32), param.astype(np.float32)
    for k, point in enumerate(run_jax(param, history, options), 1):
        exact = last_step(history[:k], param, **options)
        np.testing.assert_allclose(point, exact, atol=2e-7 * np.abs(param).max())
        np.testing.assert_array_equal(point == 0, exact == 0)
        param = point


@every_cell
@pytest.mark.parametrize("conditioning", CONDITIONINGS)
def test_residuals_at_larger_sizes(cell, conditioning):
    for size in (24, 140):  # The second is factored by panels, the last of them short.
        history, param, options = problem(cell, conditioning, size)
        answer = last_step(history, param, **options)
        assert Instance.after(history, param, options).residual(answer) < 1e-9


@every_cell
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_agrees_with_cvxpy(cell):
    history, param, options = problem(cell, "singular", 12)
    instance = Instance.after(history, param, options | {"delta": 0.25})
    answer = last_step(history, param, **instance.options)
    np.testing.assert_allclose(answer, instance.solve_with_cvxpy(), atol=2e-5)
    assert instance.residual(answer + 1e-6) > 1e-8  # The residual can fail.


@pytest.mark.parametrize("constraint", [{"radius": 2.0}, {"lower": -0.75, "upper": 1.0}])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
def test_of_many_minimisers_it_takes_the_nearest(constraint, seed):
    history, param, options = problem(("none", "free"), "singular", 12, seed)
    instance = Instance.after(history, param, options | constraint)
    answer, y = last_step(history, param, **instance.options), cp.Variable(12)
    minimisers = [history @ y == history @ answer, *instance.constraints(y)]
    cp.Problem(cp.Minimize(cp.sum_squares(y - param)), minimisers).solve(solver="CLARABEL")
    assert instance.residual(answer) < 1e-12
    np.testing.assert_allclose(answer, y.value, atol=2e-4)


@pytest.mark.parametrize(
    ("constraint", "spread"), [({}, 1), ({"upper": 1.25}, 0.25), ({"radius": 2.5**0.5}, 0.5)]
)
def test_l1_ties_go_to_the_nearest(constraint, spread):
    """With g = (1, 1), all y ≥ 0 that sum to 2 minimise. The nearest to x is (3, −1) at best."""
    param = np.array([4.0, 0.0]) + (2**0.5 + 0.25 * 2**0.5 - 2) / 2
    answer = last_step([[1, 1]], param, lr=1.0, l1=0.25, **constraint)
    np.testing.assert_allclose(answer, [1 + spread, 1 - spread], atol=1e-7)


def test_an_entry_without_gradients_stands_still_in_a_box():
    history, param, options = problem(("none", "box"), "well", 8)
    history[:, 1], param[1] = 0, 0.3
    assert last_step(history, param, **options)[1] == pytest.approx(0.3, abs=1e-15)


@pytest.mark.parametrize(
    "idle", [{"radius": 99.0}, {"lower": -99.0}, {"l1": 0.0}, {"l2_norm": 0.0}]
)
def test_an_idle_option_leaves_the_plain_step_as_it_is(idle):
    history, param, options = problem(("none", "free"), "singular", 8)
    plain = last_step(history, param, **options)
    np.testing.assert_array_equal(last_step(history, param, **options, **idle), plain)


@every_cell
def test_with_no_metric_the_penalty_or_else_the_distance_decides(cell):
    param, options = np.array([3.0, -4.0, 0.0]), cell_options(*cell, np.ones((1, 3)))
    nearest = {"free": param, "ball": param / 5 * 3**0.5 / 4, "box": [0.75, -0.5, 0]}[cell[1]]
    answer = last_step(np.zeros((1, 3)), param, **options)
    np.testing.assert_allclose(answer, nearest if cell[0] == "none" else 0, atol=1e-14)


@pytest.mark.parametrize("penalty", [{}, {"l1": 0.1}, {"l2_norm": 0.1}, {"squared_l2": 0.1}])
def test_a_set_of_one_point(penalty):
    history, param, _ = problem(("none", "free"), "singular", 8)
    assert not last_step(history, param, radius=0, **penalty).any()
    np.testing.assert_allclose(last_step(history, param, lower=1, upper=1, **penalty), 1, 1e-15)


@every_cell
@pytest.mark.parametrize(("force", "length"), [(1e100, 1e-150), (1e-100, 1e150)])
def test_units_do_not_matter(cell, force, length):
    history, param, options = problem(cell, "singular", 8)
    units = {"l1": force, "l2_norm": force, "squared_l2": force / length}
    scaled = {name: value * units.get(name, length) for name, value in options.items()}
    answer = last_step(history * force, param * length, **scaled) / length
    np.testing.assert_allclose(answer, last_step(history, param, **options), atol=1e-10)


@pytest.mark.parametrize("cell", ITERATIVE, ids="-".join)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_degenerate_integer_problems(cell, dtype):
    random = np.random.default_rng(1)
    for _ in range(12):
        history = random.integers(-1, 2, (random.integers(1, 4), 7)).astype(float)
        param = random.integers(-2, 3, 7) / 4
        options = {"lr": 0.5} | cell_options(*cell, np.ones((1, 7)))
        answer = last_step(history, param, **options, state_dtype=dtype)
        residual = Instance.after(history, param, options).residual(answer)
        assert residual < (1e-11 if dtype == "float64" else 1e-4)


@every_cell
def test_each_array_in_a_stack_moves_as_if_alone(cell):
    histories = [problem(cell, kind, 12)[0][:3] for kind in CONDITIONINGS] + [np.zeros((3, 12))]
    histories[0] *= 1e7
    _, param, options = problem(cell, "well", 12)
    params = [param.reshape(3, 4).copy() for _ in histories]
    optimizer = FullMatrixAdaGrad(params, **options)
    for grads in zip(*histories, strict=True):
        optimizer.step([grad.reshape(3, 4) for grad in grads])
    for together, history in zip(params, histories, strict=True):
        *_, alone = run_numpy(param, history, options)
        np.testing.assert_allclose(together.ravel(), alone, atol=1e-9)


def test_blocks_take_l1_and_a_box_separately():
    history, param, options = problem(("l1", "box"), "well", 6)
    *_, blocked = run_numpy(param, history, options | {"block_size": 4})
    parts = [[*run_numpy(param[at], history[:, at], options)][-1] for at in np.s_[:4, 4:]]
    np.testing.assert_allclose(blocked, np.concatenate(parts), atol=1e-12)


def test_bounds_broadcast_and_hold_to_the_last_bit():
    random = np.random.default_rng(0)
    lower, upper = np.array([[-0.1], [0.0], [-np.inf]]), np.array([0.1, 0.3, 0.7, np.inf])
    for _ in range(20):
        param = 10 * random.standard_normal((3, 4))
        optimizer = FullMatrixAdaGrad([param], delta=1, lower=lower, upper=upper)
        expected = np.clip(param, lower, upper)
        optimizer.step([np.zeros((3, 4))])
        assert np.all((lower <= param) & (param <= upper))
        np.testing.assert_allclose(param, expected, atol=2e-14)


def test_weight_decay_comes_first():
    history, param, options = problem(("l1", "box"), "well", 6)
    answer = last_step(history, param, **options, weight_decay=0.5)
    assert Instance.after(history, 0.75 * param, options).residual(answer) < 1e-12


@pytest.mark.parametrize(
    "options",
    [
        {"l1": 1e-12},
        {"l1": 1e-11, "lower": -1e30, "upper": 1e-6},
        {"l1": 0.1, "upper": 1e-18},
        {"l1": 50.0, "lower": -1e-3, "upper": 1e-3},
        {"l1": 1e-5, "radius": 1e-9},
        {"l2_norm": 1e-12, "lower": 0.0},
    ],
    ids=str,
)
def test_extreme_weights_and_sets(options):
    for size, seed in [(140, 0), *((16, seed) for seed in range(10))]:
        history, param, _ = problem(("none", "free"), "singular", size, seed)
        history[:, 1] = 0
        instance = Instance.after(history, param, options | {"lr": 0.5})
        assert instance.residual(last_step(history, param, **instance.options)) < 1e-11


@pytest.mark.parametrize("cell", [cell for cell in CELLS if cell[0] != "none"], ids="-".join)
def test_a_weight_of_zero_is_no_penalty(cell):
    history, param, options = problem(("none", cell[1]), "singular", 12)
    answer = last_step(history, param, **options, **{cell[0]: 0.0})
    np.testing.assert_allclose(answer, last_step(history, param, **options), atol=1e-6)


def test_jax_factors_a_large_block_its_own_way():
    history, param, options = problem(("l1", "free"), "singular", 140)
    with jax.enable_x64(True):
        *_, before, answer = run_jax(param, history[:6], options)
    assert Instance.after(history[:6], before, options).residual(answer) < 1e-11

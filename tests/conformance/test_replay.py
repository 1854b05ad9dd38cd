"""`shampoo-ref replay` and the recorder. Runs come from the paper's formulas, written out here."""

import jax.numpy as jnp
import numpy as np
import pytest
import pytorch_optimizer
import torch

from shampoo_ref.adapters.torch import AdamWShampoo
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.recorder import record

OPTIONS = {"algorithm": "shampoo", "lr": 0.25, "eps": 1e-3}


def inverse_root(factor, exponent):
    values, vectors = np.linalg.eigh(factor)
    return vectors * values**-exponent @ vectors.T


def shampoo_run(dtype=np.float64, rates=(0.25,) * 6, wrong_from=None):
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(len(rates), 4, 3)).astype(dtype)
    params = [(0.1 * rng.normal(size=(4, 3))).astype(dtype)]
    left, right = 1e-3 * np.eye(4), 1e-3 * np.eye(3)
    for k, (g, lr) in enumerate(zip(grads.astype(float), rates, strict=True), 1):
        left, right = left + g @ g.T, right + g.T @ g
        e = 0.5 if wrong_from and k >= wrong_from else 0.25
        update = -lr * inverse_root(left, e) @ g @ inverse_root(right, e)
        params.append((params[-1].astype(float) + update).astype(dtype))
    return {"params": np.stack(params).astype(dtype), "grads": grads}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.fixture
def replay(path, capsys):
    def run(*flags):
        status = main(["replay", str(path), *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", ">f8", np.longdouble, jnp.bfloat16])
def test_any_float_dtype_and_order_is_judged(path, replay, save, order, dtype):
    for wrong_from, status, verdict in [(None, 0, "agree on 6 of 6"), (4, 1, "part at step 4")]:
        run = shampoo_run(dtype, wrong_from=wrong_from)
        save(path, **{key: np.asarray(a, order=order) for key, a in run.items()}, **OPTIONS)
        found, text = replay()
        assert (found, verdict in text) == (status, True), text


def test_a_schedule_is_followed_and_flags_replace_the_file(path, replay):
    rates = np.linspace(0.5, 0.1, 6)
    np.savez(path, **shampoo_run(rates=rates), **OPTIONS | {"lr": rates}, loss=rates)
    status, text = replay()
    assert status == 0
    assert "Ignored keys: 'loss'" in text
    status, text = replay("--set", "lr=0.25")
    assert status == 1
    assert "step 1: the recorded update is 2 times as long" in text


def test_a_small_error_is_found_unless_allowed(path, replay):
    np.savez(path, **shampoo_run(), **OPTIONS | {"lr": 0.25 * (1 + 1e-6)})
    assert replay()[0] == 1
    assert replay("--rtol", "1e-5")[0] == 0


def test_steps_lost_in_rounding_are_not_a_pass(path, replay):
    np.savez(path, **shampoo_run("f2", rates=[1e-6] * 3), **OPTIONS | {"lr": 1e-6})
    status, text = replay()
    assert status == 1
    assert "No update could be judged" in text


def test_a_nan_parameter_is_where_they_part(path, replay):
    run = shampoo_run()
    run["params"][3:] = np.nan
    np.savez(path, **run, **OPTIONS)
    status, text = replay()
    assert status == 1
    assert "step 3: the recorded parameter has NaN" in text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grads": None}, "no key 'grads'"),
        ({"params": None}, "no key 'params'"),
        ({"grads": np.array([np.ones(2), np.ones(3)], dtype=object)}, "object array"),
        ({"graft": np.array(None)}, "'graft' is an object array"),
        ({"grads": np.ones((6, 4, 3), dtype=int)}, "must hold floats"),
        ({"grads": np.float64(1)}, "first axis"),
        ({"grads": np.ones((7, 4, 3))}, "the gradients need (8, 4, 3)"),
        ({"grads": np.full((6, 4, 3), np.nan)}, "refuses step 1"),
        ({"lr": [0.1, 0.2]}, "lr has 2 values for 6 steps"),
        ({"eps": -1.0}, "eps must be"),
        ({"algorithm": "sgd"}, "algorithm must be one of"),
        ({"version": 2}, "format version 2"),
    ],
)
def test_a_bad_file_gets_its_cause(path, replay, change, cause):
    arrays = shampoo_run() | OPTIONS | change
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    status, text = replay()
    assert status == 2
    assert cause in text


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_gets_its_cause(path, replay, save):
    assert "No such file" in replay()[1]
    save(path, **shampoo_run(), **OPTIONS)
    whole = path.read_bytes()
    for damaged in (b"", whole[:300], whole[:-10], whole[:200] + bytes(50) + whole[250:]):
        path.write_bytes(damaged)
        status, text = replay()
        assert status == 2
        assert "truncated" in text


def train(model, optimizer, steps, closure=False):
    def backward():
        optimizer.zero_grad()
        model(torch.randn(16, 5, dtype=model.weight.dtype)).square().mean().backward()

    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    for _ in range(steps):
        optimizer.step(backward if closure else backward())
        schedule.step()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Linear(5, 3)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_recorded_run_replays_with_its_groups_and_schedule(path, replay, model, closure, dtype):
    model.to(dtype)
    groups = [
        {"params": [("w", model.weight)], "q": float("inf"), "block_size": 3},
        {"params": [("b", model.bias)], "diagonal": True},
    ]
    optimizer = AdamWShampoo(groups, lr=0.2, weight_decay=0.1)
    with record(optimizer, path, steps=4):
        train(model, optimizer, 6, closure)
    status, text = replay()
    assert status == 0, text
    assert "agree on 8 of 8 updates" in text
    assert "Ignored" not in text
    assert replay("--set", "nesterov=True")[0] == 1


def test_steps_that_change_nothing_are_left_out(path, replay, model):
    optimizer = AdamWShampoo(model.named_parameters(), lr=0.1, on_nonfinite="skip")
    with record(optimizer, path):
        train(model, optimizer, 1)
        model.weight.grad.fill_(torch.nan)
        optimizer.step()
        model.weight.grad = None
        optimizer.step()
        model.weight.data.mul_(0.5)  # As a projection between steps would.
        train(model, optimizer, 1)
    assert "agree on 5 of 5 updates" in replay()[1]


def test_another_librarys_optimizer_is_recorded_even_if_the_run_fails(path, replay, model):
    optimizer = pytorch_optimizer.Shampoo(model.double().parameters(), lr=0.1, matrix_eps=1e-3)

    def failing_run():
        with record(optimizer, path, only=lambda name: name == "0"):
            train(model, optimizer, 3)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        failing_run()
    assert "agree on 3 of 3 updates" in replay("--set", "algorithm=shampoo", "--set", "eps=1e-3")[1]


def test_a_used_optimizer_is_refused(path, model):
    optimizer = AdamWShampoo(model.parameters())
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match="already stepped"), record(optimizer, path):
        pass

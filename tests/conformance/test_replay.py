"""`shampoo-ref replay` and the recorder. Runs come from the paper's formulas, written out here."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pytorch_optimizer
import torch

from shampoo_ref.adapters import jax as ours_in_jax
from shampoo_ref.adapters import numpy as ours_in_numpy
from shampoo_ref.adapters import torch as ours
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
    def run(*flags, search=False):
        status = main(["replay", str(path), *flags, *["--no-search"] * (not search)])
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


def test_a_convention_is_a_key_or_a_flag_and_a_cause_is_named(path, replay):
    run = shampoo_run()
    run["grads"] = -run["grads"]
    np.savez(path, **run, **OPTIONS, maximize=True)
    assert replay()[0] == 0
    assert replay("--set", "maximize=false")[0] == 1
    np.savez(path, **shampoo_run(), **OPTIONS | {"eps": 1e-30})
    assert replay("--set", "initial_factor=1e-3")[0] == 0
    status, text = replay(search=True)
    assert status == 1
    assert "agrees with a reference that differs in these ways" in text
    assert "eps is 0.001, and not 1e-30" in text


def test_a_description_replaces_the_files_settings(path, replay, tmp_path):
    like = tmp_path / "like.json"
    np.savez(path, **shampoo_run(), algorithm="soap", lr=0.5)
    for lr, status in [(0.25, 0), (0.26, 1)]:
        options = {"lr": lr, "eps": 1e-3}
        like.write_text(json.dumps({"version": 1, "algorithm": "shampoo", "options": options}))
        found, text = replay("--like", str(like), search=True)
        assert found == status, text
    assert "lr is 0.25, and not 0.26" in text


def test_a_cause_that_is_not_known_is_not_claimed(path, replay):
    np.savez(path, **shampoo_run(wrong_from=4), **OPTIONS)
    status, text = replay(search=True)
    assert status == 1
    assert "No known option" in text or "a difference that is not known" in text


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
        ({"eps": [1e-3, 1e-3]}, "eps has 2 values for 6 steps"),
        ({"decay": "never"}, "decay must be"),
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
    assert "agree on 3 of 3 updates" in replay()[1]


def test_a_used_optimizer_is_refused(path, model):
    optimizer = AdamWShampoo(model.parameters())
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match="already stepped"), record(optimizer, path):
        pass


@pytest.mark.parametrize("counts_steps", [False, True])
def test_a_state_that_the_constructor_filled_is_no_sign_of_a_step(path, model, counts_steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for param in model.parameters():
        optimizer.state[param] |= {"use_muon": True, "average": param.detach().clone()}
        optimizer.state[param] |= {"squares": torch.full_like(param, 0.1)}
        optimizer.state[param] |= {"step": torch.tensor(0.0)} if counts_steps else {}
    with pytest.warns(UserWarning, match="settings of SGD"), record(optimizer, path):
        train(model, optimizer, 2)
    with np.load(path) as file:
        assert file["grads/0"].shape == (2, 3, 5)


def test_a_used_optimizer_that_counts_no_steps_is_refused(path, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match="already stepped"), record(optimizer, path):
        pass


def test_the_pages_example_replays(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/replay.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {})
    assert main(["replay", "run.npz"]) == 0


def record_network(
    path, build, seed=0, sizes=(16, 24, 5), *, batch=32, steps=13, between=None, **layer
):
    """Train a classifier. Its softmax and its small batches give nearly singular factors."""
    torch.manual_seed(seed)
    first, second = torch.nn.Linear(*sizes[:2], **layer), torch.nn.Linear(*sizes[1:], **layer)
    network, dtype = torch.nn.Sequential(first, torch.nn.Tanh(), second), first.weight.dtype
    optimizer, teacher = build(network.named_parameters()), torch.randn(sizes[0], sizes[2])
    after_each_step = between(optimizer) if between else lambda: None

    def backward():
        optimizer.zero_grad()
        inputs = torch.randn(batch, sizes[0])
        labels = (inputs @ teacher).argmax(1)
        torch.nn.functional.cross_entropy(network(inputs.to(dtype)), labels).backward()

    with record(optimizer, path, steps=steps):
        for _ in range(steps):
            optimizer.step(backward)
            after_each_step()


def assert_agrees(replay, *flags):
    status, text = replay(*flags)
    assert status == 0, text
    return text


def assert_unjudged_after_the_refresh(replay):
    status, text = replay()
    assert status == 1, text
    assert "no step of SOAP after its first refresh could be judged" in text
    assert "that were judged do not differ" in text
    return text


def assert_parts(replay, *settings):
    for setting in settings:
        status, text = replay("--set", setting)
        assert (status, "They part" in text) == (1, True), setting


# Rounding

WRONG = {
    "AdamWShampoo": ["exponents=0.3", "eps=1e-4", "betas=0.95,0.9"],
    "Shampoo": ["exponents=0.3", "eps=1e-4"],
    "KLShampoo": ["exponents=0.4", "eps=1e-2", "betas=0.9,0.95"],
    "SOAP": ["eps=1e-4", "betas=0.95,0.9", "refresh_every=20"],
    "Muon": ["betas=0.9,0.95"],
    "FullMatrixAdaGrad": ["delta=1e-2"],
}


@pytest.mark.parametrize(
    ("name", "sizes", "batch"),
    [("AdamWShampoo", (16, 32, 4), 32), ("Shampoo", (16, 32, 4), 32), ("SOAP", (32, 64, 10), 16)],
)
def test_a_float32_run_on_a_real_network_is_not_rejected(path, replay, name, sizes, batch):
    """On some of these seeds, the solver's error far exceeds that of rounding the gradients."""

    def build(params):
        return getattr(ours, name)(params, lr=0.02, state_dtype="float32")

    for seed in range(20):
        record_network(path, build, seed, sizes, batch=batch, steps=3)
        assert_agrees(replay)


@pytest.mark.parametrize("name", WRONG)
def test_float32_state_still_tells_right_from_wrong(path, replay, name):
    def build(params):
        return getattr(ours, name)(params, lr=0.02, state_dtype="float32")

    record_network(path, build, sizes=(6, 8, 4), bias=False)
    assert_agrees(replay)
    assert_parts(replay, "lr=0.021", *WRONG[name])


@pytest.mark.parametrize("state_dtype", ["float32", "float64"])
def test_numpy_and_jax_runs_on_low_rank_gradients_agree(path, replay, state_dtype):
    rng = np.random.default_rng(0)
    grads = (rng.normal(size=(8, 12, 2)) @ rng.normal(size=(8, 2, 20))).astype(np.float32)
    param = np.zeros((12, 20), np.float32)
    in_numpy = ours_in_numpy.AdamWShampoo([param], lr=0.02, state_dtype=state_dtype)
    in_jax = ours_in_jax.adamw_shampoo(learning_rate=0.02, state_dtype=state_dtype)
    runs, state, update = (
        [[param.copy()], [param.copy()]],
        in_jax.init(param),
        jax.jit(in_jax.update),
    )
    for grad in grads:
        in_numpy.step([grad])
        runs[0].append(param.copy())
        change, state = update(grad, state, runs[1][-1])
        runs[1].append(runs[1][-1] + np.asarray(change))
    for params in runs:
        np.savez(path, params=params, grads=grads, lr=0.02, state_dtype=state_dtype)
        assert "agree on 8 of 8" in assert_agrees(replay)
        assert_parts(replay, "lr=0.021")


# Settings


def one_cycle(optimizer):
    """It changes the momentum, or the first of betas, along with lr."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20).step


def changing(**schedules):
    def between(optimizer):
        values = {name: iter(of) for name, of in schedules.items()}
        return lambda: optimizer.param_groups[0].update(
            {name: next(of, optimizer.param_groups[0][name]) for name, of in values.items()}
        )

    return between


@pytest.mark.parametrize(
    ("options", "between", "wrong"),
    [
        ({}, None, ["betas=0.9,0.95", "nesterov=False", "lr=0.023"]),
        ({"momentum": 0.8, "nesterov": False}, None, ["betas=0.95,0.95", "nesterov=True"]),
        ({"ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}, None, ["iterations=5", "scale=rows"]),
        ({}, one_cycle, ["betas=0.95,0.95"]),
        ({}, changing(ns_steps=[5, 2, 3]), ["iterations=3"]),
    ],
)
def test_torchs_muon_is_translated(path, replay, options, between, wrong):
    def build(params):
        return torch.optim.Muon(params, lr=0.02, **options)

    record_network(path, build, sizes=(32, 24, 16), between=between, bias=False)
    text = assert_agrees(replay)
    assert "agree on 26 of 26" in text
    assert "cannot use" not in text
    assert "Ignored" not in text
    assert_parts(replay, *wrong)


@pytest.mark.parametrize(
    ("optimizer", "options", "between", "wrong"),
    [
        (torch.optim.AdamW, {"eps": 1e-3}, one_cycle, "graft_eps=1e-8"),
        (torch.optim.AdamW, {"maximize": True}, None, "maximize=False"),
        (torch.optim.Adam, {}, None, "decay=before"),
        (pytorch_optimizer.Shampoo, {"matrix_eps": 1e-3}, None, "decay=before"),
        (pytorch_optimizer.Shampoo, {"weight_decouple": True}, None, "eps=1e-3"),
        (pytorch_optimizer.SOAP, {"precondition_frequency": 3}, one_cycle, "decay=before"),
        (pytorch_optimizer.SOAP, {"shampoo_beta": 0.5}, None, "factor_beta=0.95"),
        (pytorch_optimizer.SOAP, {"max_precondition_dim": 4}, None, "max_dim=8"),
    ],
)
def test_other_known_optimizers_are_translated(path, replay, optimizer, options, between, wrong):
    def build(params):
        return optimizer(params, lr=0.02, weight_decay=0.5, **options)

    record_network(path, build, sizes=(6, 6, 6), between=between, bias=False)
    text = assert_agrees(replay)
    assert "agree on 26 of 26" in text
    assert "cannot use" not in text
    assert_parts(replay, wrong)


@pytest.mark.parametrize(
    ("optimizer", "name", "value"),
    [
        (torch.optim.SGD, "momentum", 0.9),
        (torch.optim.AdamW, "amsgrad", True),
        (torch.optim.Muon, "eps", 0.001),
        (pytorch_optimizer.SOAP, "correct_bias", False),
        (pytorch_optimizer.Shampoo, "preconditioning_compute_steps", 2),
    ],
)
def test_a_setting_that_cannot_be_used_is_kept_and_named(path, replay, optimizer, name, value):
    with pytest.warns(UserWarning, match=re.escape(f"{name}={value}")):
        record_network(path, lambda p: optimizer(p, lr=0.1, **{name: value}), steps=2, bias=False)
    assert re.search(f"cannot use: .*{re.escape(f'{name}={value}')}", replay()[1])
    with np.load(path) as file:
        kept = [json.loads(step)[name] for step in file["settings/0.weight"]]
    assert np.array_equal(kept, [value, value])


@pytest.mark.parametrize(
    ("name", "schedules", "wrong"),
    [
        ("AdamWShampoo", {"eps": [1e-4, 1e-2], "solver": ["eigh"]}, "eps=1e-2"),
        ("SOAP", {"eps": [1e-3], "factor_beta": [None, 0.5]}, "factor_beta=None"),
        ("FullMatrixAdaGrad", {"delta": [0.1, 1.0], "l1": [None, 0.01, 0.1, None]}, "l1=None"),
        ("FullMatrixAdaGrad", {"delta": [1.0], "lower": [None, -0.3, (0.0, -1, 0.1)]}, "lower=-1"),
    ],
)
def test_any_option_of_ours_is_recorded_by_step(path, replay, name, schedules, wrong):
    def build(params):
        return getattr(ours, name)(params, lr=0.05)

    steps = 13 if name == "SOAP" else 5
    record_network(path, build, sizes=(3, 3, 3), steps=steps, between=changing(**schedules))
    assert f"agree on {4 * steps} of {4 * steps}" in assert_agrees(replay)
    assert_parts(replay, wrong)


def test_the_previous_releases_keys_still_open(path, replay):
    run = shampoo_run()
    keys = {"params": run["params"][:-1], "after": run["params"][1:], "grads": run["grads"]}
    keys |= OPTIONS | {"lr": [0.25] * 6, "weight_decay": [0.0] * 6, "on_nonfinite": "raise"}
    np.savez(path, version=1, **{f"{key}/w": value for key, value in keys.items()})
    assert "agree on 6 of 6" in assert_agrees(replay)


# SOAP's bases


def authors_soap(params):
    return pytorch_optimizer.SOAP(params, lr=0.02)


@pytest.mark.parametrize("seed", range(2))
def test_soap_may_choose_any_basis_of_a_null_space(path, replay, seed):
    record_network(path, authors_soap, seed, sizes=(96, 48, 10), bias=False)
    text = assert_unjudged_after_the_refresh(replay)
    assert "only the settled part was judged" in text
    assert "choice of basis hides 4, from step 12" in text  # The first refresh ends step 11.
    assert_parts(replay, "lr=0.021", "basis=pinned")


@pytest.mark.parametrize("batch", [4, 64])  # The smaller leaves a null space on both sides.
def test_wrong_soap_on_square_layers_is_rejected(path, replay, batch):
    record_network(path, authors_soap, sizes=(12, 12, 12), batch=batch, bias=False)
    assert_parts(replay, "lr=0.021", "betas=0.9,0.95", "betas=0.95,0.9", "refresh_every=20")
    if batch > 12:  # Only then can the steps after the reference's own refresh be judged.
        assert_agrees(replay)
        status, text = replay("--set", "refresh_every=5", search=True)
        assert status == 1
        assert text.endswith("in these ways:\n- refresh_every is 10, and not 5.\n"), text
    else:
        assert_unjudged_after_the_refresh(replay)


@pytest.mark.parametrize(("sizes", "batch"), [((12, 12, 12), 64), ((16, 24, 5), 32)])
def test_soap_with_another_factor_beta_does_not_pass(path, replay, sizes, batch):
    """It shows only after a refresh, where a layer with a null space cannot be judged."""

    def build(params):
        return pytorch_optimizer.SOAP(params, lr=0.02, shampoo_beta=0.5)

    record_network(path, build, sizes=sizes, batch=batch, bias=False)
    status, text = replay("--set", "factor_beta=0.95", search=True)
    assert status == 1, text
    assert ("factor_beta is 0.5" if batch == 64 else "It does not pass") in text


def test_soaps_first_step_alone_is_not_a_pass(path, replay):
    record_network(path, authors_soap, steps=1)
    status, text = replay()
    assert (status, "No update could be judged" in text) == (1, True)

"""Torch's own conventions, with the real library. The guide is NumPy's run."""

import collections
import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import shampoo_ref as sr
from shampoo_ref.adapters import numpy as for_numpy
from shampoo_ref.adapters import torch as adapter
from shampoo_ref.adapters.torch import AdamWShampoo, mixed_groups, recommended
from shampoo_ref.adapters.torch import backend as kernels
from shampoo_ref.adapters.torch.backend import full_precision
from tests.support.expected import exact_total
from tests.support.interfaces import NumPy, Torch, draw, relative_error, supported

SHAPES = {"w": (5, 4), "b": (4,)}
START, *GRADIENTS = draw(SHAPES, 8)


def network(dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(device, dtype)


def loss_of(model, seed, rows=slice(None)):
    data = torch.randn(32, 9, generator=torch.Generator().manual_seed(seed))[rows]
    data = data.to(model[0].weight)
    return (model(data[:, :6]) - data[:, 6:]).square().mean()


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()
    return model


def assert_same(model, other, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=8),
        lambda opt: torch.optim.lr_scheduler.CosineAnnealingLR(opt, 7),
        lambda opt: torch.optim.lr_scheduler.LambdaLR(opt, lambda k: k / 7),
    ],
    ids=["OneCycleLR", "cosine", "warm-up from zero"],
)
@pytest.mark.parametrize("lr", [float, torch.tensor], ids=["float", "tensor"])
def test_schedulers_are_followed(schedule, lr):
    run, guide = Torch("AdamWShampoo", START), NumPy("AdamWShampoo", START)
    group = run.optimizer.param_groups[0]
    group["lr"] = lr(0.1)
    scheduler, seen = schedule(run.optimizer), set()
    for grads in GRADIENTS:
        guide.optimizer.lr, guide.optimizer.betas = float(group["lr"]), group["betas"]
        seen.add(float(group["lr"]))
        run.step(grads), guide.step(grads), scheduler.step()
    assert len(seen) == len(GRADIENTS)
    assert relative_error(run.values()["w"], guide.values()["w"]) < 1e-9


@pytest.mark.parametrize(
    "build",
    [
        lambda model, lr: AdamWShampoo(model.parameters(), lr),
        lambda model, lr: AdamWShampoo(model.parameters(), lr=lr),
        recommended,
    ],
)
def test_a_tensor_lr_is_read_on_every_step(build):
    model, lr = network(), torch.tensor(0.1)
    optimizer = build(model, lr)
    loss_of(model, 0).backward()
    optimizer.step()
    before = [param.clone() for param in model.parameters()]
    lr.fill_(0)
    optimizer.step()
    assert all(map(torch.equal, model.parameters(), before))


def test_a_closure_is_called_with_gradients_on():
    model = network()
    optimizer = AdamWShampoo(model.parameters())

    def closure():
        loss = loss_of(model, 0)
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == loss_of(network(), 0)
    plain = network()
    assert_same(model, train(plain, AdamWShampoo(plain.parameters()), [0]))


def test_a_grad_scaler_unscales_and_skips(device):
    model, plain = network(torch.float32, device), network(torch.float32, device)
    optimizer, scaler = AdamWShampoo(model.parameters()), torch.amp.GradScaler(device)
    for seed, blow_up in ((0, 1.0), (9, torch.inf), (1, 1.0)):
        optimizer.zero_grad()
        scaler.scale(blow_up * loss_of(model, seed)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same(model, train(plain, AdamWShampoo(plain.parameters()), [0, 1]))


def test_accumulated_gradients_make_one_step():
    model, plain = network(), network()
    optimizer = AdamWShampoo(model.parameters(), eps=1e-6)
    for half in (slice(16), slice(16, None)):
        (loss_of(model, 0, half) / 2).backward()
    optimizer.step()
    assert_same(model, train(plain, AdamWShampoo(plain.parameters(), eps=1e-6), [0]), 1e-13)


@pytest.mark.parametrize("size", [5, 160])
def test_autocast_and_reduced_precision_products_change_nothing(algorithm, device, size):
    def updates():
        param = nn.Parameter(torch.zeros(size, size, device=device))
        options = supported(algorithm, state_dtype="float32", eps=1e-3)
        if algorithm == "FullMatrixAdaGrad":
            options["block_size"] = 5
        optimizer = getattr(adapter, algorithm)([param], **options)
        for grads in draw({"w": param.shape}, 2, dtype=np.float32):
            param.grad = torch.tensor(grads["w"], device=device)
            optimizer.step()
        return param.detach()

    expected = updates()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(updates(), expected)
            assert torch.is_autocast_enabled(device)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_both_interfaces_to_tf32_agree_in_the_step_and_are_restored(turn_on):
    products = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul

    def settings():
        found = [of.fp32_precision for of in products]
        for read in (lambda: products[0].allow_tf32, torch.get_float32_matmul_precision):
            with contextlib.suppress(RuntimeError):
                found.append(read())
        return found

    try:
        turn_on()
        before = settings()
        with full_precision():
            assert settings() == ["ieee", "ieee", False, "highest"]
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("by_onednn", [False, True])
def test_the_products_are_the_same_with_and_without_the_private_kernel(by_onednn, monkeypatch):
    if by_onednn and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of Torch lacks it")
    monkeypatch.setattr(kernels, "_onednn_beats_mkl", lambda: by_onednn)
    old, rows = (x["w"].astype(np.float32) for x in draw({"w": (2, 150, 150)}, 2))
    found = kernels.blend_gram(torch.tensor(old), 0.75, torch.tensor(rows), 0.25)
    assert relative_error(found.numpy(), 0.75 * old + 0.25 * rows @ rows.mT) < 1e-6


def test_an_inherited_tf32_setting_stays_inherited():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "none"
    with torch.backends.flags(fp32_precision="tf32"):
        Torch("Shampoo", START).step(GRADIENTS[0])
        assert products.fp32_precision == "tf32"
    after, products.fp32_precision = products.fp32_precision, before
    assert after == "none"


def test_bfloat16_is_float64_rounded(device):
    grad = torch.tensor(GRADIENTS[0]["w"]).to(device, torch.bfloat16)
    param = nn.Parameter(torch.zeros_like(grad))
    param.grad = grad
    AdamWShampoo([param], lr=1.0).step()
    expected, _ = exact_total("AdamWShampoo", [grad.double().cpu().numpy()])
    assert torch.equal(param.cpu(), torch.tensor(expected).bfloat16())


@pytest.mark.parametrize("options", [{}, {"merge": "first"}, {"block_size": 2}], ids=str)
def test_channels_last_and_transposed_parameters(options, device):
    (grads,) = draw({"conv": (4, 3, 2, 2), "view": (3, 5)})
    conv = torch.zeros(4, 3, 2, 2).to(device, torch.float64, memory_format=torch.channels_last)
    params = [nn.Parameter(conv), nn.Parameter(torch.zeros(5, 3).to(conv).T)]
    for param, grad in zip(params, grads.values(), strict=True):
        param.grad = torch.empty_like(param).copy_(torch.tensor(grad))
    AdamWShampoo(params, lr=1.0, **options).step()
    for param, grad in zip(params, grads.values(), strict=True):
        expected, tolerance = exact_total("AdamWShampoo", [grad], **options)
        assert not param.is_contiguous()
        assert relative_error(param.detach().cpu().numpy(), expected) <= tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_resumes_bitwise(algorithm, dtype, device):
    options = supported(algorithm, refresh_every=3, block_size=4, weight_decay=np.float64(0.1))
    unbroken, model = network(dtype, device), network(dtype, device)
    train(unbroken, getattr(adapter, algorithm)(unbroken.parameters(), 0.05, **options), range(8))
    saved = getattr(adapter, algorithm)(model.parameters(), 0.05, **options).state_dict()
    for seeds in (range(4), range(4, 8)):
        optimizer = getattr(adapter, algorithm)(model.parameters(), **options)
        optimizer.load_state_dict(through_a_file(saved))  # It brings the lr too.
        train(model, optimizer, seeds)
        saved = optimizer.state_dict()
    assert_same(model, unbroken)


def test_a_loaded_state_dict_is_not_aliased():
    source, target = Torch("Shampoo", START).step(GRADIENTS[0]), Torch("Shampoo", START)
    saved = source.optimizer.state_dict()
    target.optimizer.load_state_dict(saved)
    before = target.snapshot()
    saved["state"][0]["factor0"].zero_()
    np.testing.assert_equal(target.snapshot(), before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: Torch("AdamWShampoo", START, p=3), "p=3.0 in the checkpoint, 2.0 here"),
        (lambda: Torch("Shampoo", START), "saved by Shampoo"),
        (lambda: Torch("AdamWShampoo", START | {"w": START["w"].T}), r"'w'.*\(5, 4\).*\(4, 5\)"),
        (lambda: Torch("AdamWShampoo", {"w": START["w"]}), r"\[1\] parameters"),
        (lambda: Torch("AdamWShampoo", dict(reversed(START.items()))), "another order"),
    ],
)
def test_a_foreign_state_dict_is_refused(other, message):
    run = Torch("AdamWShampoo", START, lr=0.5).step(GRADIENTS[0])
    before = run.snapshot()
    with pytest.raises(sr.CheckpointError, match=message):
        run.optimizer.load_state_dict(other().optimizer.state_dict())
    with pytest.raises(sr.CheckpointError, match="another optimizer"):
        run.optimizer.load_state_dict(torch.optim.AdamW(run.params.values()).state_dict())
    np.testing.assert_equal(run.snapshot(), before)
    assert run.optimizer.param_groups[0]["lr"] == 0.5


def test_the_state_follows_each_parameter_to_its_device():
    saved = Torch("AdamWShampoo", START).step(GRADIENTS[0]).optimizer.state_dict()
    params = [torch.ones(SHAPES["w"], device="meta"), torch.ones(SHAPES["b"])]
    optimizer = AdamWShampoo([param.requires_grad_() for param in params])
    optimizer.load_state_dict(saved)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert [optimizer.state[param]["momentum"].device.type for param in params] == ["meta", "cpu"]


def test_a_deep_copy_goes_on_alone(algorithm):
    model, unbroken = network(), network()
    optimizer = getattr(adapter, algorithm)(model.named_parameters())
    train(model, optimizer, range(2))
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train(twin, twin_optimizer, range(2, 4))
    train(model, optimizer, range(2, 4))
    train(unbroken, getattr(adapter, algorithm)(unbroken.parameters()), range(4))
    assert_same(twin, unbroken)
    assert_same(model, unbroken)


@pytest.mark.without("Shampoo", "FullMatrixAdaGrad")  # They have no AdamW to compare.
def test_tied_frozen_and_added_parameters_behave_as_in_adamw(algorithm):
    def run(optimizer_class, **options):
        torch.manual_seed(0)
        layers = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)
        model = nn.Sequential(*layers).double()
        model[1].weight = model[0].weight
        model[2].weight.data = model[0].weight.data  # The same memory, under another parameter.
        model[0].bias.requires_grad_(False)
        optimizer = optimizer_class(model[:3].parameters(), lr=0.01, **options)
        train(model, optimizer, range(2))
        assert model[0].bias not in optimizer.state
        optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.03})
        model[0].bias.requires_grad_(True)
        return train(model, optimizer, range(2, 5))

    options = {"betas": (0.9, 0.99), "weight_decay": 0.0}
    ours = run(
        getattr(adapter, algorithm),
        diagonal=True,
        **options,
        **supported(algorithm, nesterov=False),
    )
    assert_same(ours, run(torch.optim.AdamW, **options), 1e-12)


def test_mixed_groups_give_embeddings_biases_and_norms_adamw():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(9, 4), "norm": nn.LayerNorm((2, 4)), "body": nn.Linear(4, 4)}
    )
    model["head"] = nn.Linear(4, 9, bias=False)
    model["head"].weight = model["embed"].weight
    optimizer = AdamWShampoo(mixed_groups(model, lr=0.5), lr=0.1)
    weights, others = optimizer.param_groups
    assert (weights["param_names"], weights["lr"]) == (["body.weight"], 0.1)
    assert (others["diagonal"], others["lr"], len(others["params"])) == (True, 0.5, 4)
    assert [row.name for row in optimizer.summary().parameters if row.factors] == ["body.weight"]


def test_options_differ_by_group():
    params = {name: torch.tensor(value, requires_grad=True) for name, value in START.items()}
    chosen = {"w": {"p": 1, "lr": 0.3}, "b": {"graft": "adam", "state_dtype": "float32"}}
    optimizer = AdamWShampoo([{"params": params[name]} | chosen[name] for name in params], eps=0.1)
    for name, param in params.items():
        param.grad = torch.tensor(GRADIENTS[0][name])
    optimizer.step()
    for name, param in params.items():
        alone = NumPy("AdamWShampoo", START, eps=0.1, **chosen[name]).step(GRADIENTS[0])
        np.testing.assert_allclose(param.detach(), alone.values()[name], rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must be"),
        ({"weight_decya": 0}, "'weight_decay'"),
        ({"exponents": (1, 1)}, "'1'"),
    ],
)
def test_a_bad_group_is_refused_and_left_out(options, message):
    optimizer = AdamWShampoo([nn.Parameter(torch.ones(2))])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(3))} | options)
    assert len(optimizer.param_groups) == len(optimizer.summary().parameters) == 1


def test_an_option_that_shapes_the_state_cannot_change():
    run = Torch("AdamWShampoo", START).step(GRADIENTS[0])
    run.optimizer.param_groups[0]["block_size"] = 2
    with pytest.raises(ValueError, match="block_size cannot change"):
        run.step(GRADIENTS[1])


def test_a_sparse_gradient_is_refused_by_name():
    embedding = nn.Embedding(5, 3, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match=r"'weight'.*sparse"):
        AdamWShampoo(embedding.named_parameters()).step()


def test_the_state_can_be_edited_and_keeps_what_wrappers_add():
    run = Torch("Shampoo", START).step(GRADIENTS[0])
    weight = run.params["w"]
    run.optimizer.state[weight]["slow_copy"] = 7
    assert run.step(GRADIENTS[1]).optimizer.state[weight]["slow_copy"] == 7
    fresh = Torch("Shampoo", run.values()).step(GRADIENTS[2])
    run.optimizer.state.clear()
    np.testing.assert_equal(run.step(GRADIENTS[2]).snapshot(), fresh.snapshot())


def test_a_compiled_step_is_the_eager_one(device):
    def run(wrap):
        param = nn.Parameter(torch.tensor(START["w"], device=device))
        options = {"refresh_every": 4, "start_step": 1, "graft": "adam", "bias_correction": True}
        optimizer = AdamWShampoo([param], weight_decay=0.1, **options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        step = wrap(optimizer.step)
        for grads in GRADIENTS:
            param.grad = torch.tensor(grads["w"], device=device)
            step(), scheduler.step()
        param.grad[0, 0] = torch.nan
        with pytest.raises(sr.NonFiniteError):
            step()
        return param.detach()

    assert torch.equal(run(torch.compile), run(lambda step: step))


def foreign_names():
    """Of torch.optim, and of the peers that are Torch optimizers."""
    po = pytest.importorskip("pytorch_optimizer")
    torch_optimizer = pytest.importorskip("torch_optimizer")

    classes = [found for found in vars(torch.optim).values() if isinstance(found, type)]
    classes += [po.Shampoo, po.SOAP, po.Muon, torch_optimizer.Shampoo]
    names = {name for found in classes for name in inspect.signature(found).parameters}
    # The last two only choose among kernels.
    return (names | {"use_muon"}) - {"params", "defaults", "kwargs", "foreach", "fused"}


def test_no_option_of_another_optimizer_is_ignored(algorithm):
    optimizer_class, param = getattr(adapter, algorithm), nn.Parameter(torch.ones(2))
    for name in foreign_names() - optimizer_class.method_class.declarations().keys():
        with pytest.raises(TypeError, match=f"no option '{name}'"):
            optimizer_class([{"params": [param], name: 0.5}])
    for settings in ({"use_muon": False}, {"maximize": True}):
        with pytest.raises(TypeError, match="would be ignored"):
            optimizer_class([{"params": [param]} | settings])
    optimizer = optimizer_class([{"params": [param], "name": "mine", "maximize": False}])
    optimizer.param_groups[0]["maximize"], param.grad = True, torch.ones(2)
    with pytest.raises(TypeError, match="no option 'maximize'"):
        optimizer.step()
    with pytest.raises(TypeError, match="lr is set in each of param_groups"):
        optimizer.lr = 0.5
    optimizer.load_state_dict(optimizer.state_dict())  # As a file of an earlier release may be.
    optimizer.step()


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "adamw"},
        {"use_fallback": True},
        {"cautious_wd": True},
        {"mu": 0.9},
        {"adjust_lr": "rms_norm"},
        {"flatten": False},
        {"caution": True},
    ],
    ids=str,
)
def test_the_group_keys_of_timm_and_dion_are_refused(algorithm, settings):
    optimizer_class, param = getattr(adapter, algorithm), nn.Parameter(torch.ones(2))
    refusal = functools.partial(pytest.raises, TypeError, match=f"no option '{min(settings)}'")
    with refusal():
        optimizer_class([{"params": [param]} | settings])
    free = {"lr_scale": 0.5, "lookahead_k": 6, "use_fallback": False, "step": 0, "tag": "mine"}
    optimizer = optimizer_class([{"params": [param]} | free])
    saved = optimizer.state_dict()
    optimizer.param_groups[0].update(settings)
    with refusal():
        optimizer.step()
    saved["param_groups"][0].update(settings)  # As an earlier release wrote it.
    for state_dict in (optimizer.state_dict(), saved):
        optimizer.load_state_dict(state_dict)
        optimizer.step()
        assert optimizer.param_groups[0]["algorithm"] == algorithm
        assert optimizer.param_groups[0]["lr_scale"] == 0.5


def twins():
    torch.manual_seed(0)
    models = nn.Linear(3, 2), nn.Linear(3, 2)
    for param in (param for model in models for param in model.parameters()):
        param.grad = torch.randn_like(param)
    return models, AdamWShampoo([{"params": model.named_parameters()} for model in models])


def test_equal_names_are_told_apart(tmp_path):
    from shampoo_ref.conformance.cli import main
    from shampoo_ref.conformance.recorder import record

    (models, optimizer), (others, loaded) = twins(), twins()
    with record(optimizer, tmp_path / "run.npz"):
        optimizer.step()
    optimizer.save(tmp_path / "state")
    loaded.load(tmp_path / "state")
    assert list(loaded.checkpoint().parameters) == ["weight", "bias", "weight#2", "bias#2"]
    for model, other in zip(models, others, strict=True):
        momentum = loaded.state[other.weight]["momentum"][0]
        torch.testing.assert_close(momentum, 0.05 * model.weight.grad.double())
    assert np.load(tmp_path / "run.npz")["grads/weight#2"].shape == (1, 2, 3)
    assert main(["replay", str(tmp_path / "run.npz")]) == 0


@pytest.mark.parametrize("naming", ["parameters", "wrapped parameters", "groups"])
def test_groups_in_another_order_are_refused(naming):
    def build(names, prefix=""):
        if naming == "groups":
            return [{"params": [("w", nn.Parameter(torch.ones(2)))], "name": n} for n in names]
        return [{"params": [(prefix + name, nn.Parameter(torch.ones(2)))]} for name in names]

    saved, prefix = AdamWShampoo(build("ab")).state_dict(), "module." * ("wrapped" in naming)
    AdamWShampoo(build("ab", prefix)).load_state_dict(saved)
    with pytest.raises(sr.CheckpointError, match="'b' would get the state of 'a'"):
        AdamWShampoo(build("ba", prefix)).load_state_dict(saved)


@pytest.mark.parametrize(
    "written",
    [{"lr": -3e-5}, {"betas": (np.float64(0.9), 1.0)}, {"eps": 1e-3}, {"block_size": 2}],
    ids=str,
)
def test_whatever_a_group_holds_is_saved_and_loads(written, tmp_path):
    run, resumed = Torch("AdamWShampoo", START).step(GRADIENTS[0]), Torch("AdamWShampoo", START)
    before = run.snapshot()[1]
    run.optimizer.param_groups[0].update(written)
    resumed.optimizer.load_state_dict(through_a_file(copy.deepcopy(run.optimizer).state_dict()))
    run.optimizer.save(tmp_path / "state")
    np.testing.assert_equal([run.snapshot()[1], resumed.snapshot()[1]], [before, before])
    loaded = {name: resumed.optimizer.param_groups[0][name] for name in written}
    assert loaded == ({"block_size": None} if "block_size" in written else written)


def test_a_lazy_module_trains_as_an_eager_one():
    lazy, plain = network(), network()
    lazy[0] = nn.LazyLinear(5, dtype=torch.float64)
    optimizer = AdamWShampoo(mixed_groups(lazy))
    optimizer.step()
    lazy.load_state_dict(plain.state_dict())
    assert_same(
        train(lazy, optimizer, range(3)), train(plain, AdamWShampoo(mixed_groups(plain)), range(3))
    )


class Variant(sr.methods.Shampoo):
    pass


@pytest.mark.parametrize("method", [sr.methods.Shampoo, Variant])
def test_a_pickled_optimizer_goes_on(method):
    """The pickles are this test's own."""
    model, unbroken = network(), network()
    optimizer = adapter.from_method(method)(model.parameters())
    twin, twin_optimizer = pickle.loads(pickle.dumps((train(model, optimizer, [0]), optimizer)))
    assert type(twin_optimizer) is type(optimizer)
    train(unbroken, adapter.Shampoo(unbroken.parameters()), [0, 1])
    assert_same(train(twin, twin_optimizer, [1]), unbroken)
    in_place = for_numpy.from_method(method)(np.ones(2), lr=0.5)
    assert pickle.loads(pickle.dumps(in_place)).lr == 0.5


AFTER_THE_MAIN_THREAD = """
import threading, torch
from shampoo_ref.adapters.torch import Shampoo

params = [torch.zeros(256, 256, requires_grad=True) for _ in range(8)]
optimizer = Shampoo(params, lr=1.0)

def train():
    threading.main_thread().join()
    for param in params:
        param.grad = torch.eye(256)
    optimizer.step()
    print(round(sum(param.trace().item() for param in params)))

threading.Thread(target=train).start()
"""


def test_a_threaded_step_after_the_main_thread_has_ended():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    assert subprocess.check_output(command, env=environment, text=True) == "-2048\n"


@pytest.mark.parametrize("is_new", [True, False], ids=["a copy", "the same memory"])
def test_a_parameter_in_anothers_place_has_its_own_state(algorithm, is_new):
    run = Torch(algorithm, START).step(*GRADIENTS[:2])
    weights = run.params["w"].detach()
    run.optimizer.param_groups[0]["params"][0] = nn.Parameter(
        weights.clone() if is_new else weights
    )
    steps = {name: saved.steps for name, saved in run.checkpoint().parameters.items()}
    assert steps == {"w": 0 if is_new else 2, "b": 2}


def test_a_group_may_be_given_any_sequence_and_an_lr_of_one_entry():
    lr = torch.tensor([0.5])
    run, guide = Torch("SOAP", START, lr=lr), Torch("SOAP", START, lr=0.25, betas=(0.5, 0.75))
    run.optimizer.param_groups[0]["betas"] = collections.UserList([0.5, 0.75])
    lr.fill_(0.25)
    run.step(*GRADIENTS[:2]).optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    np.testing.assert_equal(run.step(GRADIENTS[2]).values(), guide.step(*GRADIENTS[:3]).values())

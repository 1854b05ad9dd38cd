"""A large model's step: screened first, then written in place, in little memory."""

import math
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch

import shampoo_ref as sr
from shampoo_ref import backend as contract
from shampoo_ref import variants as v
from shampoo_ref.adapters import numpy as for_numpy
from shampoo_ref.adapters import torch as for_torch
from shampoo_ref.backend import Backend, host_memory
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.ports.backends import open_backend
from shampoo_ref.conformance.vectors import load_vectors
from shampoo_ref.runtime import screen
from shampoo_ref.runtime.model import InPlaceModel
from tests.support.interfaces import Core, NumPy, draw, relative_error, supported

in_place = pytest.mark.without("Core", "Jax")
RECIPE = {"exponents": 0.5, "graft": "adam", "bias_correction": True, "refresh_every": 2}


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_it_passes_the_vectors(name, screened):
    assert check_port(open_backend(name), load_vectors()).verdict == "passed"


def random_options(rng, algorithm):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    return supported(
        algorithm,
        state_dtype=pick("float32", "float64"),
        lr=10.0 ** rng.uniform(-5, pick(0, 30)),
        weight_decay=pick(0.0, 0.1),
        eps=10.0 ** rng.uniform(-35, 0),
        graft_eps=10.0 ** rng.uniform(-30, 0),
        betas=pick((0.0, 0.0), (0.9, 0.999), (0.999999, 0.5)),
        exponents=pick(0.25, 0.5, 2.0),
        graft=pick(None, None, "adam", "adagrad", "sgd"),
        refresh_every=pick(1, 2),
        max_dim=pick(2, 9),
        bias_correction=pick(False, True),
        nesterov=pick(False, True),
        diagonal=pick(False, False, False, True),
    )


def outcomes(algorithm, options, gradients):
    run, refused = NumPy(algorithm, {n: 1 + 0 * g for n, g in gradients[0].items()}, **options), []
    for grads in gradients:
        try:
            run.step(grads)
        except sr.NonFiniteError:
            refused.append(run.checkpoint().parameters["a"].steps)
    return refused, run.snapshot()


@pytest.mark.without("FullMatrixAdaGrad")  # It is always staged.
def test_the_screen_never_vouches_for_a_step_that_staging_refuses(algorithm, monkeypatch):
    rng, verdicts, refusals, real = np.random.default_rng(0), [], 0, screen.vouches
    monkeypatch.setattr(screen, "vouches", lambda *a: verdicts.append(real(*a)) or verdicts[-1])
    for seed in range(150):
        options, widest = random_options(rng, algorithm), rng.choice([3, 20, 37])
        options |= {"merge": "first"} if algorithm == "Muon" else {}
        gradients = [
            {
                name: grad * np.float32(10 ** rng.uniform(-widest, widest))
                for name, grad in of.items()
            }
            for of in draw({"a": (3, 2), "b": (2, 2, 3)}, 5, seed, np.float32)
        ]
        monkeypatch.setattr(Backend, "small_model", lambda *_: math.inf)
        staged = outcomes(algorithm, options, gradients)
        monkeypatch.setattr(Backend, "small_model", lambda *_: 0)
        np.testing.assert_equal(outcomes(algorithm, options, gradients), staged, str(options))
        refusals += len(staged[0])
    assert refusals > 10
    assert 0.2 < np.mean(verdicts) < 1


@pytest.mark.parametrize("name", ["AdamWShampoo", "Shampoo", "SOAP", "KLShampoo", "Muon"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_ordinary_steps_need_the_state_and_one_stack(name, dtype, monkeypatch):
    monkeypatch.setattr(for_numpy.NumPyBackend, "stack_entries", lambda *_: 2**14)
    (grads,) = draw({str(at): (64, 256) for at in range(32)}, dtype=np.float32)
    params = {key: np.ones_like(grad) for key, grad in grads.items()}
    options = supported(name, block_size=32, weight_decay=0.1, state_dtype=dtype, **RECIPE)
    tracemalloc.start()
    optimizer = getattr(for_numpy, name)(params, **options)
    for given in (grads, grads, grads | {"7": None}, grads):  # None makes the stacks form anew.
        optimizer.step(given)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.1 * optimizer.summary().state_bytes + 2e6


@in_place
def test_arrays_that_share_memory_are_read_before_they_are_written(interface, screened):
    start = {"w": draw({"w": (6, 6)})[0]["w"], "tied": np.zeros((6, 6))}
    options = {"lr": 0.1, "weight_decay": 0.5, "block_size": 4, "eps": 1e-3}
    run = interface("AdamWShampoo", start, **options)
    w = run.params["w"]
    if hasattr(w, "detach"):
        w = run.params["tied"].data = w.detach()
    else:
        run.optimizer.params["tied"] = w
    run.take({"w": w.T, "tied": w})
    pure = Core("AdamWShampoo", dict.fromkeys(start, start["w"]), **options)
    apart = pure.step({"w": start["w"].T, "tied": start["w"]}).values()
    assert relative_error(run.values()["w"], apart["w"] + apart["tied"] - start["w"]) < 1e-12


@pytest.mark.parametrize("merge", ["first", "last", 4])
def test_a_parameter_whose_merged_axes_are_no_view_still_moves(screened, monkeypatch, merge):
    for backend in (for_numpy.NumPyBackend, for_torch.backend.TorchBackend):
        monkeypatch.setattr(backend, "stack_entries", lambda *_: 1)
    (grads,) = draw({"w": (6, 3, 2, 2)})
    options = {"lr": 1.0, "merge": merge, "block_size": 5, "eps": 1e-3}
    expected = Core("Shampoo", {"w": 0 * grads["w"]}, **options).step(grads).values()["w"]
    for order in "CF":
        array = np.zeros((6, 3, 2, 2), order=order)
        for_numpy.Shampoo(array, **options).step(grads["w"])
        param = torch.from_numpy(np.zeros_like(array)).requires_grad_()
        param.grad = torch.tensor(grads["w"])
        for_torch.Shampoo([param], **options).step()
        assert relative_error(np.stack([array, param.detach()]), np.stack([expected] * 2)) < 1e-12


def test_updates_that_overflow_only_together_are_refused():
    shared = np.full((2, 2), 65000, np.float16)
    optimizer = for_numpy.AdamWShampoo([shared, shared.T], lr=400, diagonal=True)
    with pytest.raises(sr.NonFiniteError, match="would overflow"):
        optimizer.step([-np.ones_like(shared)] * 2)
    assert (shared == np.float16(65000)).all()


def test_an_expanded_parameter_is_refused_before_any_write():
    params = [torch.ones(2, 3, requires_grad=True), torch.ones(3).expand(2, 3).requires_grad_()]
    optimizer = for_torch.Shampoo(params)
    for param in params:
        param.grad = torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"'1' repeats the same memory along axis 0.*expand"):
        optimizer.step()
    assert (params[0] == 1).all()
    assert optimizer.state[params[0]]["step"] == 0
    with pytest.raises(ValueError, match="repeats the same memory"):
        for_numpy.Shampoo(np.lib.stride_tricks.as_strided(np.ones(3), (2, 3), (0, 8)))


def test_a_variant_may_keep_the_gradient_as_its_state():
    class Delayed(v.Method):
        def init(self, step):
            return {"last": step.zeros(*step.shape)}

        def direction(self, step, state):
            return {"direction": state["last"], "last": step.grad}

    param, grad = np.zeros(2), np.ones(2)
    optimizer = for_numpy.from_method(Delayed)(param, lr=1.0)
    optimizer.step(grad)
    grad *= 5
    optimizer.step(grad)
    assert param.tolist() == [-1, -1]


@in_place
@pytest.mark.parametrize(
    "failure", [MemoryError(), RuntimeError("can't allocate memory")], ids=repr
)
def test_a_torn_step_says_so_until_the_optimizer_is_restored(interface, screened, failure):
    start, *gradients = draw({"a": (4, 3), "b": (5,)}, 3)
    run = interface("AdamWShampoo", start).step(gradients[0])
    values, saved, real = run.values(), run.checkpoint(), InPlaceModel.receive

    def receive(self, piece, rows):
        if piece.member == 1:
            raise failure
        real(self, piece, rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InPlaceModel, "receive", receive)
        with pytest.raises(MemoryError, match=r"memory ran out.*Restore"):
            run.step(gradients[1])
    ways = [lambda: run.step(gradients[1]), run.checkpoint]
    if hasattr(run.optimizer, "state_dict"):
        ways += [lambda: (len(run.optimizer.state), run.optimizer.state_dict()), *ways]
    for refused in ways:
        with pytest.raises(RuntimeError, match="an earlier step failed part of the way"):
            refused()
    run.restore(saved)
    with torch.no_grad():
        for name, value in run.convert(values).items():
            run.params[name][...] = value
    unbroken = interface("AdamWShampoo", start).step(*gradients)
    np.testing.assert_equal(run.step(gradients[1]).snapshot(), unbroken.snapshot())


@pytest.mark.without("Core", "Jax", "CuPy", "TorchCuda")
def test_a_large_step_computes_and_writes_on_threads(interface, monkeypatch):
    gradients = draw(dict.fromkeys("abcd", (256, 512)), 2)
    options = {"lr": 1.0, "block_size": 256, "eps": 1.0}
    zeros = {name: 0 * grad for name, grad in gradients[0].items()}
    expected = Core("AdamWShampoo", zeros, **options).step(gradients[0]).values()
    both, writers, real = threading.Barrier(2, timeout=60), set(), InPlaceModel.receive

    def receive(self, piece, rows):
        if threading.get_ident() not in writers:
            writers.add(threading.get_ident())
            both.wait()
        if threading.current_thread() is not threading.main_thread() and failing:
            raise OSError("from a worker")
        real(self, piece, rows)

    monkeypatch.setattr(InPlaceModel, "receive", receive)
    run, failing = interface("AdamWShampoo", zeros, **options), False
    with threadpoolctl.threadpool_limits(2):
        for name, value in run.step(gradients[0]).values().items():
            assert relative_error(value, expected[name]) < 1e-12
        assert len(writers) == 2
        failing, _ = True, writers.clear()
        with pytest.raises(RuntimeError, match="part of the way") as caught:
            run.step(gradients[1])
    assert str(caught.value.__cause__) == "from a worker"


@pytest.mark.without("CuPy", "TorchCuda")  # It sets the host's limit.
def test_the_capacity_check_counts_the_scratch(interface, monkeypatch):
    params = {"w": np.zeros((512, 512), np.float32)}  # Its state is 6.3 MB.
    monkeypatch.setattr(contract, "host_memory", lambda: 2e7)
    with pytest.raises(MemoryError, match=r"6.3 MB.*a step needs \d+.\d MB more.*only 20.0 MB"):
        interface("AdamWShampoo", params)
    interface("AdamWShampoo", {"w": params["w"][:128, :128]})


@pytest.mark.parametrize(
    ("listing", "limits"),
    [
        ("0::/", {"memory.max": "1000000\n"}),
        ("0::/pod/job", {"pod/job/memory.max": "max\n", "pod/memory.max": "1000000\n"}),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": "1000000\n"}),
    ],
)
def test_a_containers_limit_is_found(listing, limits, tmp_path):
    files = {Path("sys/fs/cgroup", name): text for name, text in limits.items()}
    assert host_memory(tmp_path) > 1e8
    for path, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert host_memory(tmp_path) == 1e6

"""What only CUDA needs. These run with `--device cuda`, on a GPU or on its test doubles."""

import importlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import shampoo_ref as sr
from shampoo_ref.adapters import torch as torch_adapter
from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.ports.backends import open_backend
from shampoo_ref.conformance.vectors import load_vectors
from tests.support import fake_cupy
from tests.support.interfaces import CuPy, NumPy, TorchCuda, draw, relative_error

START, *GRADIENTS = draw({"w": (5, 5), "b": (3,)}, 5)


@pytest.fixture(autouse=True)
def cupy(device):
    if device != "cuda":
        pytest.skip("it needs --device cuda")
    return importlib.import_module("cupy")


def assert_same_as_on_the_cpu(run, algorithm):
    expected = NumPy(algorithm, START, eps=1e-3).step(*GRADIENTS).params
    for name, param in run.step(*GRADIENTS).params.items():
        assert relative_error(run.numpy(param), expected[name]) < 1e-10


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_the_step_of_a_large_model_passes_the_vectors(name, screened):
    assert check_port(open_backend(name, "cuda"), load_vectors()).verdict == "passed"


def test_the_double_has_only_names_that_cupy_has(cupy):
    if cupy.ndarray is fake_cupy.ndarray:
        pytest.skip("it needs the real CuPy")
    for module, names in fake_cupy.contents().items():
        root, *path = module.split(".")
        real = importlib.import_module(root)
        for part in path:
            real = getattr(real, part)
        assert [name for name in names if not hasattr(real, name)] == []


def test_a_failure_of_cusolver_falls_back_and_then_skips_the_step(cupy, monkeypatch):
    failing = mock.Mock(side_effect=cupy.cuda.cusolver.CUSOLVERError(7))
    monkeypatch.setattr(cupy.linalg, "eigh", failing)
    run = CuPy("Shampoo", START, eps=1e-3)
    assert_same_as_on_the_cpu(run, "Shampoo")
    assert failing.called
    monkeypatch.setattr(cupy.linalg, "svd", failing)
    before = run.snapshot()
    with pytest.raises(sr.NonFiniteError, match="A solver said: CUSOLVER_STATUS_INTERNAL_ERROR"):
        run.step(GRADIENTS[0])
    np.testing.assert_equal(run.snapshot(), before)


def test_cupy_decomposes_large_factors_one_at_a_time(cupy, monkeypatch):
    backend = importlib.import_module("shampoo_ref.adapters.cupy").Shampoo.backend
    monkeypatch.setattr(cupy.linalg, "eigh", solver := mock.Mock(side_effect=cupy.linalg.eigh))
    for size in (32, 33):
        values, _ = backend.eigh(cupy.asarray(np.eye(size) * np.reshape([1.0, 2.0], (2, 1, 1))))
        np.testing.assert_allclose(values.get(), np.repeat([[1], [2]], size, 1))
    assert [call.args[0].ndim for call in solver.call_args_list] == [3, 2, 2]


@pytest.mark.parametrize("form", ["cuda:{}".format, int])
def test_cupy_keeps_its_state_on_the_gpu_that_is_named(cupy, form):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    run = CuPy("AdamWShampoo", START, eps=1e-3, state_device=form(last))
    assert_same_as_on_the_cpu(run, "AdamWShampoo")
    held = [x for stack in run.optimizer.state.stacks for x in stack.entries.values()]
    assert {array.device.id for array in held} == {last}


@pytest.mark.parametrize(("name", "cause"), [("cpu", "only on a GPU"), ("cuda:99", "sees no GPU")])
def test_cupy_refuses_a_device_that_it_lacks(name, cause):
    with pytest.raises(ValueError, match=f"state_device='{name}' cannot be used: .*{cause}"):
        CuPy("Shampoo", START, state_device=name)


def test_torch_reads_numbers_that_lie_on_several_devices():
    """`distribute()` reads the norms of all gradients at once."""
    arrays = [torch.full((4,), 1.0 + at, device=x) for at, x in enumerate(["cpu", "cuda"] * 2)]
    for order in (slice(None), slice(None, None, -1)):
        assert BACKEND.read(list(map(BACKEND.magnitude, arrays[order]))) == [2, 4, 6, 8][order]


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), options=None):
        reads = ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")
        if getattr(function, "__name__", "") in reads and args[0].is_cuda:
            self.count += 1
        return function(*args, **(options or {}))


@pytest.mark.parametrize("is_large", [False, True])
def test_a_step_without_a_refresh_reads_from_the_gpu_once(is_large, request):
    if is_large:
        request.getfixturevalue("screened")
    params = [torch.ones(3, size, device="cuda", requires_grad=True) for size in range(1, 9)]
    optimizer = torch_adapter.AdamWShampoo(params, refresh_every=3)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(3):
        optimizer.step()
    with HostReads() as reads:
        optimizer.step()
    assert reads.count == 1


def test_a_step_that_is_not_measured_forgets_the_norms_that_it_outdates(screened):
    run = CuPy("Shampoo", {"w": START["w"]}, refresh_every=2)
    run.step(*({"w": gradient["w"]} for gradient in GRADIENTS[:3]))
    (held,) = run.optimizer.state.stacks
    assert {"root0", "root1"} == held.norms.keys()


def test_torch_measures_arrays_of_several_dtypes_with_or_without_foreach(monkeypatch):
    dtypes = [torch.float32, torch.float64] * 2
    arrays = [torch.full((4,), 1.0 + at, dtype=x, device="cuda") for at, x in enumerate(dtypes)]
    assert BACKEND.read(BACKEND.magnitudes(arrays, arrays[0].device)) == [2, 4, 6, 8]
    monkeypatch.delattr(torch, "_foreach_norm")
    assert BACKEND.read(BACKEND.magnitudes(arrays, arrays[0].device)) == [2, 4, 6, 8]


def test_lightning_leaves_offloaded_state_where_it_is():
    run = TorchCuda("AdamWShampoo", START, eps=1e-3, state_device="cpu").step(GRADIENTS[0])
    for flat in run.optimizer.state.values():  # As its `_optimizer_to_device` does.
        for key, value in flat.items():
            flat[key] = value.to("cuda")
        assert not any(value.is_cuda for value in flat.values())
    expected = NumPy("AdamWShampoo", START, eps=1e-3).step(*GRADIENTS[:2]).values()
    assert relative_error(run.step(GRADIENTS[1]).values()["w"], expected["w"]) < 1e-10


def test_tf32_and_autocast_change_nothing(algorithm, request):
    start, *gradients = draw({"w": (64, 16)}, 4, dtype=np.float32)
    plain = TorchCuda(algorithm, start, state_dtype="float32").step(*gradients).snapshot()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cuda", torch.float16):
        found = TorchCuda(algorithm, start, state_dtype="float32").step(*gradients).snapshot()
    np.testing.assert_equal(found, plain)

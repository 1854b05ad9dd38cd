"""State on another device than its parameter, and what CUDA's solvers need."""

from unittest import mock

import array_api_strict as xp
import numpy as np
import pytest
import torch

import shampoo_ref as sr
from shampoo_ref.adapters.torch import AdamWShampoo
from tests.support.interfaces import Core, Jax, NumPy, Torch, draw

START, *GRADIENTS = draw({"w": (5, 3), "b": (3,)}, 5, dtype=np.float32)
OPTIONS = {"lr": 0.5, "weight_decay": 0.1, "block_size": 3}


class WithoutFloat64(Core):
    def array(self, values):
        return xp.asarray(values, device=xp.Device("no_float64"), copy=True)


@pytest.mark.parametrize(
    ("way", "options", "where"),
    [
        (WithoutFloat64, {}, "CPU_DEVICE"),
        (WithoutFloat64, {"state_dtype": "float32"}, "no_float64"),
        (Core, {"state_device": xp.Device("device2")}, "device2"),
    ],
)
def test_state_elsewhere_gives_the_same_run(way, options, where):
    run = way("AdamWShampoo", START, **OPTIONS, **options).step(*GRADIENTS[:2])
    run.restore(run.checkpoint())
    run.step(*GRADIENTS[2:])
    assert {x.device for x in run.params.values()} == {run.array(START["b"]).device}
    assert {x.device for held in run.state.stacks for x in held.entries.values()} == {
        xp.Device(where)
    }
    plain = Core(
        "AdamWShampoo", START, **OPTIONS, state_dtype=options.get("state_dtype", "float64")
    )
    np.testing.assert_equal(run.snapshot(), plain.step(*GRADIENTS).snapshot())


@pytest.mark.parametrize("large", [False, True])
def test_offloaded_state_in_torch(large, device, request, monkeypatch):
    if large:
        request.getfixturevalue("screened")
    if device == "cpu":  # With no second device, "cpu:0" stands for one, and the step copies.
        monkeypatch.setattr(
            "shampoo_ref.adapters.torch.backend.TorchBackend.find_device",
            lambda _, x: torch.device(x),
        )
    way = type("Way", (Torch,), {"device": device})
    run = way("AdamWShampoo", START, **OPTIONS, state_device="cpu:0").step(*GRADIENTS[:2])
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert run.optimizer.state[run.params["w"]]["momentum"].is_cpu
    plain = Torch("AdamWShampoo", START, **OPTIONS).step(*GRADIENTS)
    np.testing.assert_equal(run.step(*GRADIENTS[2:]).snapshot(), plain.snapshot())


def test_a_device_that_cannot_hold_the_state_is_refused():
    with pytest.raises(TypeError, match=r"no_float64.* has no float64"):
        Core("Shampoo", START, state_device=xp.Device("no_float64"))
    for name in ("gpu", "meta"):
        with pytest.raises(ValueError, match=f"state_device='{name}' cannot be used"):
            AdamWShampoo([torch.zeros(2, requires_grad=True)], state_device=name)
    with pytest.raises(ValueError, match="state_device must be None"):
        Jax("Shampoo", START, state_device="cpu")


def test_no_solver_gets_more_matrices_than_cuda_takes(monkeypatch):
    real, (grads,) = torch.linalg.eigh, draw({"w": (40_000,)})

    def as_on_cuda(stack):
        assert len(stack) < 32_000
        return real(stack)

    monkeypatch.setattr(
        "array_api_compat.torch.linalg.eigh", solver := mock.Mock(side_effect=as_on_cuda)
    )
    monkeypatch.setattr("shampoo_ref.runtime.state.most_blocks", lambda *_: np.inf)
    run = Torch("Shampoo", {"w": np.zeros(40_000)}, lr=1.0, block_size=1, eps=1e-30, solver="eigh")
    np.testing.assert_allclose(run.step(grads).values()["w"], -np.sign(grads["w"]), rtol=1e-9)
    assert solver.call_count == 3


def test_a_solvers_own_message_is_kept(monkeypatch):
    for name in ("eigh", "svd"):
        failing = mock.Mock(side_effect=np.linalg.LinAlgError("CUSOLVER_STATUS_INVALID_VALUE"))
        monkeypatch.setattr(f"array_api_compat.numpy.linalg.{name}", failing)
    with pytest.raises(sr.NonFiniteError, match="A solver said: CUSOLVER_STATUS_INVALID_VALUE"):
        NumPy("Shampoo", START).step(GRADIENTS[0])

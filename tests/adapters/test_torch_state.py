"""`optimizer.state` is a view of the state: looking at it harms nothing, and edits count."""

import copy
import itertools
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.optimizer import _optimizer_to_device

from shampoo_ref import variants as v
from shampoo_ref.adapters import torch as adapter
from shampoo_ref.runtime import layout, state
from tests.support.interfaces import NumPy, Torch, draw

SHAPES = {"a": (4, 3), "b": (4, 3), "c": (3,)}
START, *GRADIENTS = draw(SHAPES, 41)


def started(steps=2, algorithm="AdamWShampoo", **options):
    return Torch(algorithm, START, **options).step(*GRADIENTS[:steps])


def test_a_look_moves_nothing_and_shows_the_arrays_that_a_step_writes():
    run = started()
    momentum = run.optimizer.state[run.params["a"]]["momentum"]
    dict(run.optimizer.state.items())
    run.step(GRADIENTS[2])
    assert run.optimizer.state[run.params["a"]]["momentum"].data_ptr() == momentum.data_ptr()
    np.testing.assert_equal(momentum[0].numpy(), run.read("a", "momentum"))
    assert run.optimizer.state[run.params["a"]]["step"] == 3


def test_a_dict_that_the_user_holds_follows_the_steps(tmp_path):
    run = started()
    flat = run.optimizer.state[run.params["a"]]
    flat["visits"] = 1
    run.step(GRADIENTS[2] | {"b": None})
    flat["visits"] += 1
    assert (flat["step"], run.optimizer.state_dict()["state"][0]["visits"]) == (3, 2)
    torch.save(flat, tmp_path / "one.pt")
    momentum = torch.load(tmp_path / "one.pt")["momentum"]
    np.testing.assert_equal(momentum[0].numpy(), run.read("a", "momentum"))


def test_a_handler_that_saves_at_any_line_harms_nothing(request):
    def steps_with_a_signal(at):
        run, lines = started(), itertools.count()
        previous = signal.signal(signal.SIGINT, lambda *_: run.optimizer.state_dict())

        def trace(frame, event, _):
            if event == "line" and next(lines) == at:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return trace if frame.f_code.co_filename.endswith(("state.py", "view.py")) else None

        try:
            sys.settrace(trace)
            run.optimizer.state[run.params["a"]]
            run.step(GRADIENTS[2]).optimizer.state_dict()
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, previous)
        return run.step(GRADIENTS[3]).snapshot(), next(lines)

    expected, count = steps_with_a_signal(-1)
    assert count > 100
    for at in range(0, count, 3):
        np.testing.assert_equal(steps_with_a_signal(at)[0], expected)


def test_its_length_and_keys_and_lightning_allocate_nothing(monkeypatch):
    run = started(0)
    monkeypatch.setattr(state, "_new_entries", None)
    assert len(run.optimizer.state) == 3
    assert list(map(id, run.optimizer.state)) == list(map(id, run.params.values()))
    _optimizer_to_device(run.optimizer, torch.device("cpu"))


@pytest.mark.parametrize("edit", ["in place", "assigned", "updated", "data", "replaced"])
def test_an_edit_reaches_the_next_step(edit):
    run = started()
    flat = run.optimizer.state[run.params["a"]]
    run.optimizer.state_dict()
    zeros = torch.zeros_like(flat["momentum"])
    if edit == "in place":
        flat["momentum"].zero_()
    elif edit == "assigned":
        flat["momentum"] = zeros
    elif edit == "data":
        flat["momentum"].data = zeros
    elif edit == "updated":
        flat.update(momentum=zeros)
    else:
        run.optimizer.state[run.params["a"]] = flat | {"momentum": zeros}
    np.testing.assert_allclose(
        run.step(GRADIENTS[2]).read("a", "momentum"), 0.05 * GRADIENTS[2]["a"], rtol=1e-14
    )
    np.testing.assert_equal(run.values()["b"], started(3).values()["b"])


@pytest.mark.parametrize(
    "reset", [lambda of, p: of.clear(), lambda of, p: of[p].clear(), lambda of, p: of.pop(p)]
)
def test_state_that_is_removed_starts_afresh(reset):
    run = started()
    reset(run.optimizer.state, run.params["a"])
    fresh = Torch("AdamWShampoo", START).step(GRADIENTS[2])
    np.testing.assert_equal(run.step(GRADIENTS[2]).snapshot()[1]["a"], fresh.snapshot()[1]["a"])


@pytest.mark.parametrize(
    "take", [lambda x: copy.deepcopy(x.state), lambda x: x.state_dict()["state"]]
)
def test_a_copy_or_a_state_dict_stays_as_it_was(take):
    run = started()
    expected, taken = run.read("a", "momentum"), take(run.optimizer)
    flat = next(iter(taken.values()))
    run.step(*GRADIENTS[2:4])
    assert (type(flat), flat["step"]) == (dict, 2)
    np.testing.assert_equal(flat["momentum"][0].numpy(), expected)


def test_a_state_dict_holds_no_view_of_a_stack():
    for flat in started().optimizer.state_dict()["state"].values():
        assert [x.untyped_storage().nbytes() for x in flat.values()] == [
            x.nbytes for x in flat.values()
        ]


@pytest.mark.parametrize("interface_class", [NumPy, Torch])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_run_saves_what_it_has_stepped(interface_class, duplicate):
    run = interface_class("AdamWShampoo", START).step(GRADIENTS[0])
    twin = duplicate(run)
    np.testing.assert_equal(twin.step(GRADIENTS[1]).snapshot(), run.step(GRADIENTS[1]).snapshot())


@pytest.mark.parametrize("look", ["state", "state_dict", "checkpoint"])
def test_another_thread_sees_whole_steps_and_harms_none(look):
    run, done, counts = started(1), threading.Event(), []

    def keep_looking():
        while not done.wait(1e-4):
            if look == "state":
                counts.append(len(run.optimizer.state) // 3)
            elif look == "state_dict":
                flats = run.optimizer.state_dict()["state"].values()
                counts.append(len({int(flat["step"]) for flat in flats}))
            else:
                counts.append(len({x.steps for x in run.checkpoint().parameters.values()}))

    thread = threading.Thread(target=keep_looking)
    thread.start()
    try:
        run.step(*GRADIENTS[1:])
    finally:
        done.set()
        thread.join()
    assert set(counts) == {1}
    np.testing.assert_equal(run.snapshot(), started(40).snapshot())


class Signalling(v.AdamWShampoo):
    def roots(self, step, state):
        signal.raise_signal(signal.SIGINT)
        return super().roots(step, state)


def test_a_handler_may_save_during_a_step_but_not_load(request):
    run, seen = started(0, Signalling), []

    def handler(*_):
        saved = run.optimizer.state_dict()
        seen.append(int(saved["state"][0]["step"]))
        with pytest.raises(RuntimeError, match="a step is under way"):
            run.optimizer.load_state_dict(saved)

    previous = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    np.testing.assert_equal(run.step(*GRADIENTS[:2]).snapshot(), started(2).snapshot())
    assert set(seen) == {0, 1}


def test_building_groups_and_saving_visit_each_parameter_a_few_times(monkeypatch):
    calls, real = [], layout.Slot._replace
    monkeypatch.setattr(layout.Slot, "_replace", lambda *a, **k: calls.append(1) or real(*a, **k))
    groups = [{"params": [torch.zeros(2, requires_grad=True)]} for _ in range(200)]
    optimizer = adapter.AdamWShampoo(groups[:100])
    for group in groups[100:]:
        optimizer.add_param_group(group)
    follow = adapter.state.Store.follow
    monkeypatch.setattr(adapter.state.Store, "follow", lambda *a: calls.append(1) or follow(*a))
    assert len(optimizer.state_dict()["state"]) == 200
    assert len(calls) < 8 * 200


def test_each_private_name_of_torch_has_a_fallback(monkeypatch):
    gradients = draw({"w": (8, 8)}, 2, dtype=np.float32)
    expected = Torch("Muon", gradients[0], state_dtype="float32").step(gradients[1]).values()
    with torch.autocast("cpu", torch.bfloat16):
        monkeypatch.setattr(adapter.backend, "_PRIVATE", object())
        found = Torch("Muon", gradients[0], state_dtype="float32").step(gradients[1]).values()
        assert torch.is_autocast_enabled("cpu")
    np.testing.assert_equal(found, expected)

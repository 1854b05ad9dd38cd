"""Each framework's own form of the state checks its options, and goes back to its own layers."""

import copy
import io
import itertools
from collections import OrderedDict
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flax import nnx, serialization
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import shampoo_ref as sr
from shampoo_ref.adapters import jax as for_jax
from shampoo_ref.adapters import torch as for_torch
from tests.releases.runs import CASES, JaxRun, TorchRun
from tests.releases.test_releases import load, migrate, with_new_options

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DISTRIBUTED = ["distributed", "flattened"]


def changed(name, **options):
    return CASES[name]._replace(options=CASES[name].options | options)


def saved(run, path):
    run.step(1)
    dcp.save(run.distributed_state(flattened=path.name == "flattened"), checkpoint_id=path)
    return path


@pytest.mark.parametrize("form", DISTRIBUTED)
@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("shampoo", "relative_ridge", 0.01), ("muon", "coefficients", (1.5, -0.5, 0.0))],
)
def test_a_distributed_checkpoint_with_a_later_option(name, option, value, form, tmp_path):
    source, target = (TorchRun(changed(name, **{option: value})) for _ in range(2))
    path = saved(source, tmp_path / form)
    for call in (load, migrate):
        with pytest.raises(sr.CheckpointError, match=f"other options: {option}="):
            call(TorchRun(CASES[name]), path)
    load(target, path)
    np.testing.assert_equal(target.step(2), source.step(2))
    assert target.optimizer.param_groups[0][option] == value

    path = saved(TorchRun(CASES[name]), tmp_path / "default" / form)
    with pytest.raises(dcp.CheckpointException, match=option):
        load(target, path)
    partial = target.distributed_state(flattened=False)
    if form == "distributed":
        dcp.load(partial, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(True, True, True))
        with pytest.raises(sr.CheckpointError, match=f"other options: {option}="):
            target.optimizer.load_state_dict(partial["optimizer"])


@pytest.mark.parametrize("form", DISTRIBUTED)
@pytest.mark.parametrize(("theirs", "ours"), [(0.5, 0.0), (0.0, 0.5)])
def test_a_later_option_that_may_change_is_loaded(form, theirs, ours, tmp_path, monkeypatch):
    later = for_torch.from_method(with_new_options(sr.methods.Muon))
    monkeypatch.setattr(for_torch, "Muon", later)
    source = TorchRun(changed("muon", log_metrics=bool(theirs)))
    target = TorchRun(changed("muon", scheduled=ours, log_metrics=bool(ours)))
    source.optimizer.param_groups[0]["scheduled"] = theirs
    for _ in range(2):  # As accelerate does. Torch then adds "differentiable" to its defaults.
        target.optimizer.load_state_dict(target.optimizer.state_dict())
    load(target, saved(source, tmp_path / form))
    group = target.optimizer.param_groups[0]
    assert (group["scheduled"], group["log_metrics"]) == (theirs, bool(ours))


def test_a_group_is_still_a_dict_of_every_option():
    given = {"params": [torch.ones(2, requires_grad=True)], "log_metrics": True}
    optimizer = for_torch.Shampoo([given], lr=1.0)
    (group,) = optimizer.param_groups
    file = io.BytesIO()
    torch.save(group, file)
    file.seek(0)
    copies = [group.copy(), dict(group.items()), torch.load(file, weights_only=True)]
    others = [copy.deepcopy(optimizer), for_torch.Shampoo(optimizer.param_groups)]
    for each in [group, given, *copies, *(other.param_groups[0] for other in others)]:
        assert isinstance(each, dict)
        assert all(name in each for name in sr.methods.Shampoo.declarations())
        assert (each["relative_ridge"], each.get("log_metrics")) == (0.0, True)
    given["lr"] = 0.25
    given["params"][0].grad = torch.tensor([2.0, 0.0])
    optimizer.step()
    assert given["params"][0].tolist() == [0.75, 1.0]
    group["lr"] = 0.5
    assert given["lr"] == 0.5


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("shampoo", "relative_ridge", 0.01), ("muon", "coefficients", (1.5, -0.5, 0.0))],
)
def test_flax_refuses_other_options_in_both_directions(name, option, value):
    usual, other = JaxRun(CASES[name]).state, JaxRun(changed(name, **{option: value})).state
    for target, source in ((usual, other), (other, usual)):
        with pytest.raises(sr.CheckpointError, match=option):
            serialization.from_bytes(target, serialization.to_bytes(source))


class Attention(NamedTuple):
    query: np.ndarray
    key: np.ndarray


def layer(number):
    return np.full((2, 2), number + 1, np.float32)


TREES = {
    "nnx": lambda: nnx.State({"layers": {n: nnx.Param(layer(n)) for n in range(12)}}),
    "list": lambda: {"layers": [layer(n) for n in range(12)]},
    "digits": lambda: {"layers": {str(n): layer(n) for n in range(12)}},
    "fields": lambda: Attention(layer(0), layer(1)),
}
TX = for_jax.muon(b1=0.5)


def stepped(params):
    """Each parameter is its own gradient, so its momentum is half of it."""
    return TX.update(params, TX.init(params), params)[1]


def assert_own_momentum(state, params):
    for name, value in for_jax.state.named_leaves(params).items():
        (region,) = TX.checkpoint(state, params).parameters[name].regions
        np.testing.assert_array_equal(region["momentum"][0], value / 2)


def read_with_no_target(form, params, state, folder):
    tree = {"params": nnx.to_pure_dict(params) if isinstance(params, nnx.State) else params}
    tree["state"] = state
    if form == "flax":
        return serialization.msgpack_restore(serialization.to_bytes(tree))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


@pytest.mark.parametrize("form", ["flax", "orbax"])
@pytest.mark.parametrize("kind", TREES)
@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old"])
def test_each_layer_gets_its_own_state_back(form, kind, is_old, tmp_path):
    params = TREES[kind]()
    state = stepped(params)
    if is_old:  # As the first two releases made it.
        state = state._replace(made_for=dict.fromkeys(state.made_for))
    read = read_with_no_target(form, params, state, tmp_path)
    if is_old and kind == "digits":
        params = {"layers": OrderedDict(sorted(params["layers"].items()))}
    assert_own_momentum(TX.restore(read["state"], params), params)

    keeps_lists = (form, kind) == ("orbax", "list")
    if keeps_lists or not (is_old or kind == "fields"):
        assert_own_momentum(TX.restore(read["state"], read["params"]), read["params"])
    elif not (is_old and kind == "fields"):  # Nothing tells that file from one of a dict.
        with pytest.raises(sr.CheckpointError, match=r"in which order|another order"):
            TX.restore(read["state"], read["params"])


def test_a_state_for_the_same_names_in_another_order_is_refused_and_converted():
    numbers, text = TREES["list"](), TREES["digits"]()
    state = stepped(numbers)
    with pytest.raises(ValueError, match="in another"):
        jax.jit(TX.update)(text, state, text)
    with pytest.raises(sr.CheckpointError, match="sorted by number"):
        serialization.from_bytes(TX.init(text), serialization.to_bytes(state))
    assert_own_momentum(TX.restore(state, text), text)


def stepped_once(params):
    transformation, rng = for_jax.muon(0.1), np.random.default_rng(0)
    grads = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), params)
    return transformation, transformation.update(grads, transformation.init(params), params)[1]


def test_fields_that_were_reordered_never_swap_their_states():
    orders = list(itertools.permutations("kqv"))[1:]  # The first is sorted by name.
    trees = [OrderedDict.fromkeys(order, np.ones((2, 2), np.float32)) for order in orders]
    for saved in trees:
        transformation, state = stepped_once(saved)
        data = serialization.to_bytes(state)
        for other in (tree for tree in trees if tree is not saved):
            with pytest.raises(sr.CheckpointError, match="another order"):
                transformation.restore(serialization.msgpack_restore(data), other)
            with pytest.raises(sr.CheckpointError, match="fields in one order"):
                serialization.from_bytes(transformation.init(other), data)


def test_a_tree_that_sorts_numbers_both_ways_gets_its_own_state_back():
    ones = np.ones((2, 2), np.float32)
    params = {"layers": [ones] * 11, "heads": {"2": ones, "10": ones}}
    transformation, state = stepped_once(params)
    read = serialization.msgpack_restore(serialization.to_bytes(state))
    np.testing.assert_equal(
        jax.device_get(transformation.restore(read, params).stacks), jax.device_get(state.stacks)
    )


@pytest.mark.parametrize("gain", [1, 3])
def test_a_copy_of_a_group_keeps_every_option(gain):
    first, second = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    given = {"params": [first], "graft_gain": gain, "relative_ridge": 0.01}
    optimizer = for_torch.AdamWShampoo([given], graft="adam", graft_gain=2)
    optimizer.add_param_group({**optimizer.param_groups[0], "params": [second]})
    rebuilt = for_torch.AdamWShampoo(list(map(dict, optimizer.param_groups)))
    options = [(group["graft_gain"], group["relative_ridge"]) for group in rebuilt.param_groups]
    assert options == [(gain, 0.01)] * 2


def test_options_that_an_old_distributed_checkpoint_may_hide_are_named():
    model = torch.nn.Linear(2, 2)
    optimizer = for_torch.AdamWShampoo(model.named_parameters())
    saved = get_optimizer_state_dict(model, optimizer)
    saved["param_groups"][0]["format_version"] = 1  # As `dcp.load` leaves it.
    with pytest.warns(UserWarning, match="relative_ridge.* was not read.* load_by_name"):
        set_optimizer_state_dict(model, optimizer, saved)

"""What the ranks send each other, what they refuse, and the trainers that drive them."""

import importlib.util

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from shampoo_ref.adapters.torch import AdamWShampoo
from shampoo_ref.conformance.ports.sharded import ranks
from tests.support import on_ranks
from tests.support import on_ranks_layouts as each
from tests.support.interfaces import relative_error
from tests.support.research import EXAMPLES


@pytest.fixture(scope="module")
def two():
    with ranks(2) as run:
        yield run


@pytest.fixture(scope="module")
def four():
    with ranks(4) as run:
        yield run


def assert_same(found, expected, tolerance=1e-10):
    for name, value in expected.items():
        assert relative_error(found[name], value) < tolerance, name


@pytest.mark.parametrize("layout", ["divided", "fsdp", "hsdp"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("large", [False, True])
def test_any_layout_on_any_shards_gives_the_single_process_run(four, layout, dtype, large):
    expected, _ = each.run_counting_bytes(each.ODD, None, dtype)
    call = (on_ranks.screened,) * large + (each.run_counting_bytes, each.ODD, layout, dtype, True)
    for found, _ in four(*call):
        assert_same(found, dict(enumerate(expected)))


@pytest.mark.parametrize(
    ("layout", "parameter", "bytes_per_weight"),
    [
        ("fsdp", ((16, 16), 0, {}), 0.75 * (4 + 8)),  # The owner holds a quarter already.
        ("fsdp", ((8, 4, 8), 0, {"batch_axes": (0,), "block_size": 4}), 0),
        ("divided", ((16, 16), 0, {"block_size": 4}), 3 * 4),
    ],
)
def test_each_number_travels_once(four, layout, parameter, bytes_per_weight):
    outcomes = four(each.run_counting_bytes, [parameter], layout, torch.float32)
    assert sum(sent for _, sent in outcomes) == 256 * bytes_per_weight


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("named", "number 0 is 'a', torch.float64 (3, 3) on rank 0 but 'c'"),
        ("unnamed", "parameter '0' differs between ranks 0 and 1"),
        ("fewer", "but missing on rank 1"),
        ("lr", "the lr of parameter number 0 is 0.25 on rank 0 but 0.5 on rank 1"),
        ("steps", "the step count of parameter number 0 is 0 on rank 0 but 3 on rank 1"),
    ],
)
def test_ranks_that_differ_are_told_how(two, fault, message):
    assert all(message in error for error in two(each.disagree, fault))


@pytest.mark.parametrize("other_steps", [False, True])
def test_a_rank_that_calls_alone_gets_an_error_and_the_run_can_go_on(two, other_steps):
    (message, values), _ = two(each.call_alone, other_steps)
    assert (
        "while another called state_dict" if other_steps else "within optimizer.patience"
    ) in message
    assert_same(values, on_ranks.train(None, "AdamWShampoo"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_variant_gives_the_single_process_run(two, name):
    for found in two(on_ranks.train_example, "fsdp", name):
        assert_same(found, on_ranks.train_example(None, name), 1e-7)


def test_join_with_uneven_inputs_is_named(two):
    assert "DDP.join()" in two(each.join_with_uneven_inputs)[0]


def test_flat_shards_are_refused():
    optimizer = AdamWShampoo(torch.nn.Linear(4, 4).named_parameters())
    optimizer.param_groups[0]["params"] = [torch.zeros(10, requires_grad=True)]
    with pytest.raises(TypeError, match=r"from 'weight' on.*flat shards"):
        optimizer.step()


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_is_refused(two, stage):
    for error in two(each.under_deepspeed, stage):
        assert "preconditioning" in error.lower()


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_trainer_saves_and_resumes(two, tmp_path, strategy):
    unbroken = two(each.with_trainer, str(tmp_path), None, strategy)
    np.testing.assert_equal(two(each.with_trainer, str(tmp_path), True, strategy), unbroken)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_accelerates_calls_for_fsdp2(two, steps_before):
    for held, values in two(each.as_accelerate_prepares_fsdp2, steps_before):
        assert held == (6 if steps_before else 0)
        assert_same(values, on_ranks.train(None, "AdamWShampoo"))


@pytest.mark.parametrize("event", ["on_step_end", "on_step_begin"])
def test_a_preempted_trainer_saves_the_whole_state(two, tmp_path, event):
    unbroken = two(each.with_trainer, str(tmp_path / "unbroken"), None, "no")
    two(each.with_trainer, str(tmp_path), None, "no", event)
    np.testing.assert_equal(two(each.with_trainer, str(tmp_path), True, "no"), unbroken)


def test_the_trainers_callback_asks_accelerate_whether_fsdp_is_on(two):
    assert two(each.consolidate_under_fsdp, True) == ["", ""]
    assert all("stays sharded" in error for error in two(each.consolidate_under_fsdp, False))


@pytest.mark.parametrize(("before", "after"), [(None, None), (None, 0), (0, 0), (0, 1), (0, None)])
def test_a_new_layer_in_a_groups_place_starts_afresh(two, before, after):
    assert two(each.replace_a_layer, before, after, False) == [0, 0]


def test_only_resharded_weights_keep_their_state(two):
    assert two(each.replace_a_layer, None, None, True) == [0, 0]
    # M is θ(1−θ)G and the factors are β(1−β) times G's, so the step is √(0.95·0.05) long.
    expected = pytest.approx([(0.95 * 0.05) ** 0.5] * 2)
    assert two(each.replace_a_layer, None, 0, True) == expected


def test_ranks_in_different_numbers_of_groups_meet_even_after_one_was_late():
    with ranks(2) as fresh:
        (errors, values), _ = fresh(each.with_a_late_rank)
    assert ["within optimizer.patience" in error for error in errors] == [True] * 3
    assert_same(values, on_ranks.train(None, "AdamWShampoo"))


def test_a_mesh_on_part_of_the_world_forms_its_own_group(four):
    for values in four(each.on_part_of_the_world):
        np.testing.assert_allclose(values, -np.eye(2)[::-1], atol=1e-6)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_that_was_read_whole_loads_by_name(two, tmp_path):
    two(on_ranks.save, "fsdp", tmp_path / "sharded")
    dcp_to_torch_save(tmp_path / "sharded", tmp_path / "whole.pt")
    expected = on_ranks.Job(None, graft="adam").train(range(6)).values()
    for layout in ("fsdp", "divided"):
        for values in two(on_ranks.resume_by_name, layout, tmp_path / "whole.pt"):
            assert_same(values, expected)

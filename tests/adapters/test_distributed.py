"""Any world size gives the answer of one process, which the vectors tie to the oracle."""

import numpy as np
import pytest

from shampoo_ref.conformance.ports.sharded import ranks
from tests.support import on_ranks
from tests.support.interfaces import relative_error


@pytest.fixture(scope="module", params=[2, 3, 4])
def world(request):
    with ranks(request.param) as run:
        run.size = request.param
        yield run


def layouts(world):
    return ["ddp", "divided", "fsdp", *{2: ["tp"], 3: [], 4: ["hsdp", "fsdp+tp"]}[world.size]]


def assert_same_run(by_rank, expected):
    for values in by_rank:
        np.testing.assert_equal(values, by_rank[0])
    for name, value in expected.items():
        assert relative_error(by_rank[0][name], value) < 1e-10, name


def test_every_layout_gives_the_single_process_run(world, algorithm):
    expected = on_ranks.train(None, algorithm)
    for layout in layouts(world):
        assert_same_run(world(on_ranks.train, layout, algorithm), expected)


@pytest.mark.parametrize("layout", ["divided", "fsdp"])
class TestEachWayOfDividing:
    def test_a_parameter_without_a_gradient_rests(self, world, layout):
        expected = on_ranks.with_a_parameter_that_rests(None)
        assert_same_run(world(on_ranks.with_a_parameter_that_rests, layout), expected)

    def test_a_large_model_is_screened_and_written_in_place(self, world, layout):
        expected = on_ranks.train(None, "AdamWShampoo")
        assert_same_run(world(on_ranks.screened, on_ranks.train, layout, "AdamWShampoo"), expected)
        spoiled = on_ranks.spoil_one_rank, layout, "overflow", "skip"
        assert_same_run([end for *_, end in world(on_ranks.screened, *spoiled)], expected)

    def test_a_portable_checkpoint_holds_every_block(self, world, layout):
        resumed = world(on_ranks.through_a_portable_checkpoint, layout)
        np.testing.assert_equal(resumed, world(on_ranks.train, layout, "AdamWShampoo"))

    @pytest.mark.parametrize("fault", ["nan", "none", "overflow"])
    @pytest.mark.parametrize("on_nonfinite", ["raise", "skip"])
    def test_one_bad_rank_stops_them_all(self, world, layout, fault, on_nonfinite):
        outcomes = world(on_ranks.spoil_one_rank, layout, fault, on_nonfinite)
        for message, before, after, skipped, _ in outcomes:
            np.testing.assert_equal(after, before)
            assert skipped == (on_nonfinite == "skip")
            assert message is None if skipped else "'2.weight'" in message
        assert_same_run([end for *_, end in outcomes], on_ranks.train(None, "AdamWShampoo"))


def test_an_error_on_one_rank_leaves_none_waiting(world):
    outcomes = world(on_ranks.spoil_one_rank, "divided", "sparse", "skip")
    for rank, (message, before, after, *_) in enumerate(outcomes):
        assert ("'2.weight' must be a dense" if rank == 1 else "another rank") in message
        np.testing.assert_equal(after, before)


def test_a_step_that_tears_on_one_rank_is_announced_on_all(world):
    for first, second in world(on_ranks.screened, on_ranks.run_out_of_memory_on_one_rank):
        assert "Restore the parameters" in first
        assert "an earlier step failed" in second


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_moves_between_world_sizes(world, tmp_path):
    expected = on_ranks.Job(None, graft="adam").train(range(6)).values()
    on_ranks.save(None, tmp_path / "single")
    for layout in layouts(world):
        world(on_ranks.save, layout, tmp_path / layout)
        assert_same_run([on_ranks.resume(None, tmp_path / layout)], expected)
        assert_same_run(world(on_ranks.resume, layout, tmp_path / "single"), expected)
    assert_same_run(world(on_ranks.resume, "divided", tmp_path / "fsdp"), expected)
    if world.size == 3:
        with ranks(2) as fewer:
            assert_same_run(fewer(on_ranks.resume, "fsdp", tmp_path / "fsdp"), expected)


def test_each_rank_keeps_its_part_of_the_state(world):
    whole, _ = on_ranks.state_bytes(divided=False)
    held, said = zip(*world(on_ranks.state_bytes, True), strict=True)
    assert held == said
    assert sum(held) == whole
    assert max(held) <= 1.2 * whole / world.size


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused(world, use_orig_params):
    for message in world(on_ranks.refusal_of_fsdp1, use_orig_params):
        assert "FSDP1's flattened shards" in message

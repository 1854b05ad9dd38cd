import contextlib
from pathlib import Path

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref.runtime import checkpoint
from tests.support.expected import exact_total
from tests.support.interfaces import Jax, NumPy, Torch, draw, relative_error, supported

STORED = Path(__file__).parents[1] / "support" / "checkpoints"
SHAPES = {"layer.bias": (3,), "layer.weight": (5, 3)}
ZEROS = {name: np.zeros(shape) for name, shape in SHAPES.items()}
GRADIENTS = draw(SHAPES, 7)
OPTIONS = {"lr": 1.0, "block_size": 3, "refresh_every": 3, "graft": "adam", "eps": 1e-4}


def halfway(interface, algorithm="AdamWShampoo"):
    """A run that stopped between two refreshes."""
    return interface(algorithm, ZEROS, **supported(algorithm, **OPTIONS)).step(*GRADIENTS[:4])


def resume(interface, algorithm, values, saved):
    run = interface(algorithm, values, **supported(algorithm, **OPTIONS))
    run.restore(saved)
    return run.step(*GRADIENTS[4:])


def test_resuming_is_bitwise_equal_to_the_unbroken_run(interface, algorithm, tmp_path):
    run = halfway(interface, algorithm)
    run.checkpoint().save(tmp_path / "state")
    resumed = resume(interface, algorithm, run.values(), sr.Checkpoint.load(tmp_path / "state"))
    unbroken = halfway(interface, algorithm).step(*GRADIENTS[4:])
    np.testing.assert_equal(resumed.snapshot(), unbroken.snapshot())


@pytest.mark.parametrize(("source", "target"), [(Torch, Jax), (Jax, NumPy), (NumPy, Torch)])
def test_a_run_moves_between_backends(source, target, algorithm):
    run = halfway(source, algorithm)
    moved = resume(target, algorithm, run.values(), run.checkpoint()).values()
    for name, value in run.step(*GRADIENTS[4:]).values().items():
        assert relative_error(moved[name], value) < 1e-9


def assert_ends_as_the_oracle(run):
    options = {name: value for name, value in OPTIONS.items() if name != "lr"}
    for name, value in run.values().items():
        expected, tolerance = exact_total("AdamWShampoo", [g[name] for g in GRADIENTS], **options)
        assert relative_error(value, expected) <= tolerance


# The stored files hold `halfway` as each format version wrote it. Never write them again.


def test_a_version_1_file_opens(interface):
    saved = sr.Checkpoint.load(STORED / "v1.safetensors")
    assert_ends_as_the_oracle(resume(interface, "AdamWShampoo", halfway(NumPy).values(), saved))


def test_a_version_1_torch_state_dict_opens():
    import torch

    run = Torch("AdamWShampoo", halfway(NumPy).values(), **OPTIONS)
    run.optimizer.load_state_dict(torch.load(STORED / "v1.pt", weights_only=True))
    assert_ends_as_the_oracle(run.step(*GRADIENTS[4:]))


def test_a_version_1_optax_state_opens():
    from flax import serialization

    run = Jax("AdamWShampoo", halfway(NumPy).values(), **OPTIONS)
    run.state = serialization.from_bytes(run.state, (STORED / "v1.msgpack").read_bytes())
    assert_ends_as_the_oracle(run.step(*GRADIENTS[4:]))


def edited(**changes):
    saved = halfway(NumPy).checkpoint().parameters
    return sr.Checkpoint(saved | {"layer.weight": saved["layer.weight"]._replace(**changes)})


def with_entry(name, change):
    first, *rest = halfway(NumPy).checkpoint().parameters["layer.weight"].regions
    return edited(regions=(first | {name: change(first[name])}, *rest))


FOREIGN = {
    "saved by Shampoo": lambda: halfway(NumPy, "Shampoo").checkpoint(),
    "p='inf' in the checkpoint, 2.0 here": lambda: NumPy(
        "AdamWShampoo", ZEROS, q=1, **OPTIONS
    ).checkpoint(),
    "eps=1e-12 in the checkpoint, 0.0001 here": lambda: NumPy("AdamWShampoo", ZEROS).checkpoint(),
    r"'layer.weight'.*\(5, 3\).*\(3, 5\)": lambda: edited(shape=(3, 5)),
    "none for parameter 'layer.weight'": lambda: edited().renamed({"layer.bias": "layer.bias"}),
    "squares of parameter 'layer.weight' has NaN": lambda: with_entry(
        "squares", lambda x: x * np.nan
    ),
    "root0 of parameter 'layer.weight' is float32": lambda: with_entry("root0", np.float32),
    "of parameter 'layer.weight' is missing": lambda: edited(regions=()),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_foreign_checkpoint_is_refused_and_nothing_changes(interface, message):
    run = halfway(interface)
    before = run.snapshot()
    with pytest.raises(sr.CheckpointError, match=message):
        run.restore(FOREIGN[message]())
    np.testing.assert_equal(run.snapshot(), before)


def test_renaming_matches_unnamed_parameters():
    from shampoo_ref.adapters.numpy import AdamWShampoo

    run = halfway(NumPy)
    params = list(run.values().values())
    optimizer = AdamWShampoo(params, **OPTIONS)
    optimizer.restore(run.checkpoint().renamed({"layer.bias": "0", "layer.weight": "1"}))
    optimizer.step(list(GRADIENTS[4].values()))
    np.testing.assert_equal(params, list(run.step(GRADIENTS[4]).values().values()))


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
@pytest.mark.parametrize("interface_class", [NumPy, Torch])
def test_a_truncated_file_is_refused(tmp_path, kept, interface_class):
    run, path = halfway(interface_class), tmp_path / "state"
    run.optimizer.save(path)
    path.write_bytes(path.read_bytes()[:kept])
    before = run.snapshot()
    with pytest.raises(sr.CheckpointError, match="state is truncated"):
        run.optimizer.load(path)
    np.testing.assert_equal(run.snapshot(), before)


def test_other_files_are_refused(tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    save_file({"w": np.ones(2)}, tmp_path / "weights")
    for path in (tmp_path / "weights", STORED / "v1.pt"):
        with pytest.raises(sr.CheckpointError, match="not a shampoo-ref checkpoint"):
            sr.Checkpoint.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 99)
        halfway(NumPy).optimizer.save(tmp_path / "future")
    with pytest.raises(sr.CheckpointError, match="format version 99"):
        sr.Checkpoint.load(tmp_path / "future")


def test_a_save_that_fails_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    run, path = halfway(NumPy), tmp_path / "state"
    run.optimizer.save(path)
    old = path.read_bytes()
    monkeypatch.setattr("safetensors.numpy.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        run.step(GRADIENTS[4]).optimizer.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_the_summary_is_what_the_state_takes(interface, algorithm):
    run = halfway(interface, algorithm)
    takes_params = isinstance(run.optimizer, sr.Optimizer) or isinstance(run, Jax)
    summary = run.optimizer.summary(*[run.params] * takes_params)
    for row in summary.parameters:
        regions = run.checkpoint().parameters[row.name].regions
        assert row.state_bytes == sum(x.nbytes for region in regions for x in region.values())
    assert summary.parameters[1].blocks == {(3, 3): 1, (2, 3): 1}
    assert "1 of 3x3, 1 of 2x3" in str(summary)


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    path, run = tmp_path / "state", NumPy("Shampoo", {"w": np.ones(2)}).step({"w": np.ones(2)})
    run.optimizer.save(path)
    whole, loaded = path.read_bytes(), 0
    for bit in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with contextlib.suppress(sr.CheckpointError):
            np.testing.assert_equal(vars(sr.Checkpoint.load(path)), vars(run.checkpoint()))
            loaded += 1
    assert loaded < 8


def test_a_full_disk_is_an_oserror_and_leaves_nothing_behind(tmp_path):
    resource = pytest.importorskip("resource")
    saved, limits = halfway(NumPy).checkpoint(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            saved.save(tmp_path / "state")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []

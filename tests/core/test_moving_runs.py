"""A run goes on in a model that stores the same weights in another way."""

from pathlib import Path

import numpy as np
import pytest

import shampoo_ref as sr
from tests.support.interfaces import Jax, NumPy, Torch, draw, relative_error, supported

STORED = Path(__file__).parents[1] / "support" / "checkpoints"
OPTIONS = {"lr": 0.5, "refresh_every": 3, "graft": "adam", "eps": 1e-3, "delta": 0.1}
# The shape, the new order of its axes, and the options before and after.
MOVES = {
    "square": ((4, 4), (1, 0), {"merge": "first"}, {"merge": "last"}),
    "blocks": ((7, 5), (1, 0), {"block_size": 3, "p": 3}, {"block_size": 3, "q": 3}),
    "fused": (
        (8, 3),
        (1, 0),
        {"block_size": ((3, 2, 3), None), "exponents": (0.5, 0.25)},
        {"block_size": (None, (3, 2, 3)), "exponents": (0.25, 0.5)},
    ),
    "experts": ((2, 6, 3), (0, 2, 1), *[{"batch_axes": (0,), "block_size": 3}] * 2),
    "convolution": ((12, 2, 3, 2), (2, 3, 1, 0), {"merge": "first"}, {"merge": "last"}),
    "long axis": (
        (3, 2, 3),
        (2, 1, 0),
        {"merge": "first", "max_dim": 4},
        {"merge": "last", "max_dim": 4},
    ),
    "AdamW": ((5, 2, 3), (2, 0, 1), {"diagonal": True, "block_size": 2}, {"diagonal": True}),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_transposed_run_takes_the_unbroken_runs_steps(algorithm, move):
    shape, axes, before, after = MOVES[move]
    if algorithm == "FullMatrixAdaGrad" and move in ("long axis", "AdamW"):
        before, after = ({"merge": side} for side in ("first", "last"))
        axes = (2, 1, 0)
    start, *gradients = draw({"w": shape}, 9)
    run = NumPy(algorithm, start, **supported(algorithm, **OPTIONS | before)).step(*gradients[:4])

    def turned(arrays):
        return {"w": arrays["w"].transpose(axes)}

    options = supported(algorithm, **OPTIONS | after | {"scale": "columns"})
    moved = NumPy(algorithm, turned(run.values()), **options)
    moved.restore(run.checkpoint().transposed({"w": axes}))
    moved.step(*map(turned, gradients[4:]))
    assert (
        relative_error(moved.values()["w"], turned(run.step(*gradients[4:]).values())["w"]) < 1e-9
    )


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        ((2, 3, 1, 0), {"merge": "first", "block_size": 4}, "blocks cut through merged axes"),
        ((1, 0, 2, 3), {"merge": "first"}, "would join other axes"),
        ((1, 0, 2, 3), {"batch_axes": (0, 1)}, "batch axes would change places"),
        ((0, 1), {}, "not an order of the axes"),
    ],
)
def test_what_cannot_be_transposed_is_refused(axes, options, message):
    saved = NumPy("Shampoo", {"w": np.zeros((4, 2, 3, 3))}, **options).checkpoint()
    with pytest.raises(sr.CheckpointError, match=f"'w'.*{message}"):
        saved.transposed({"w": axes})


def test_a_square_weight_does_not_become_a_kernel_unasked(tmp_path):
    saved = Torch("Shampoo", {"a.weight": np.zeros((3, 3))}).checkpoint()
    renamed, run = saved.renamed({"a.weight": "a.kernel"}), Jax("Shampoo", {"a.kernel": np.eye(3)})
    for use in (run.restore, lambda saved: saved.save(tmp_path / "state")):
        with pytest.raises(sr.CheckpointError, match=r"transposed\('a.kernel'\)"):
            use(renamed)
        use(renamed.transposed({"a.kernel": (0, 1)}))
        use(saved.transposed("a.weight").renamed({"a.weight": "a.kernel"}))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"merge": "first"}, {"merge": "last", "block_size": 9, "graft_eps": 1.0, "max_dim": 6}),
        (
            {"block_size": 4, "exponents": 0.5},
            {"block_size": ((4, 2), None), "exponents": (0.5,) * 2},
        ),
        ({"diagonal": True}, {"diagonal": True, "block_size": 4, "refresh_every": 5, "p": 1}),
    ],
)
def test_options_with_the_same_effect_load(interface, before, after):
    start, *gradients = draw({"w": (6, 4)}, 4)
    run = NumPy("AdamWShampoo", start, lr=0.5, **before).step(*gradients[:2])
    moved = interface("AdamWShampoo", run.values(), lr=0.5, **after)
    moved.restore(run.checkpoint())
    found, expected = (each.step(gradients[2]).values()["w"] for each in (moved, run))
    assert relative_error(found, expected) < 1e-9


def test_another_layout_is_refused(interface):
    saved = NumPy("Shampoo", {"w": np.zeros((4, 4))}, block_size=(2, None)).checkpoint()
    with pytest.raises(sr.CheckpointError, match=r"block_size=\[2, None\] in the checkpoint"):
        interface("Shampoo", {"w": np.zeros((4, 4))}, block_size=(None, 2)).restore(saved)


# The first release wrote these after two steps of Muon(block_size=2) on TENSOR's gradients.
TENSOR = draw({"w": (3, 2, 2)}, 2)


def load_first_release(run, form):
    import torch
    from flax import serialization

    path = STORED / f"v1-muon.{form}"
    if form == "pt":
        run.optimizer.load_state_dict(torch.load(path, weights_only=True))
    elif form == "msgpack":
        run.restore(serialization.msgpack_restore(path.read_bytes()))
    else:
        run.restore(sr.Checkpoint.load(path))


@pytest.mark.parametrize(("way", "form"), [(NumPy, "safetensors"), (Torch, "pt"), (Jax, "msgpack")])
def test_the_first_releases_muon_loads_under_merge_first(way, form):
    run = way("Muon", {"w": np.zeros((3, 2, 2))}, block_size=2, merge="first")
    load_first_release(run, form)
    momentum = (0.95 * 0.05 * TENSOR[0]["w"] + 0.05 * TENSOR[1]["w"]).reshape(3, 4)
    saved = run.checkpoint().parameters["w"]
    assert saved.steps == 2
    for region, rows in zip(saved.regions, np.split(momentum, [2]), strict=True):
        np.testing.assert_allclose(region["momentum"], np.hsplit(rows, 2), rtol=1e-13)
    run.step(TENSOR[0])

"""Stacked, fused and per-head weights step as the same matrices do alone."""

import numpy as np
import pytest

import shampoo_ref as sr
from tests.support.interfaces import NumPy, draw, relative_error, supported

# Each layout, and the separate arrays that it stands for.
LAYOUTS = {
    "experts": ((3, 4, 4), {"batch_axes": (0,)}, list),
    "heads": ((4, 3, 4), {"batch_axes": (-2,)}, lambda x: list(x.transpose(1, 0, 2))),
    "scanned convolutions in blocks": (
        (2, 2, 2, 8),
        {"batch_axes": (0,), "merge": "last", "block_size": 4},
        lambda x: [half for layer in x for half in np.hsplit(layer.reshape(4, 8), 2)],
    ),
    "fused": ((11, 4), {"block_size": ((4, 3, 4), None)}, lambda x: np.split(x, [4, 7])),
}
OPTIONS = {"lr": 0.5, "weight_decay": 0.1, "refresh_every": 2, "eps": 1e-2, "delta": 0.1}


def apart(split, arrays):
    return {str(at): part for at, part in enumerate(split(arrays["w"]))}


def assert_steps_as_its_parts(interface, algorithm, layout):
    shape, layout_options, split = LAYOUTS[layout]
    start, *gradients = draw({"w": shape}, 6)
    options = supported(algorithm, **OPTIONS)
    whole = interface(algorithm, start, **options, **layout_options).step(*gradients)
    parts = NumPy(algorithm, apart(split, start), **options)
    parts.step(*(apart(split, grads) for grads in gradients))
    for name, value in apart(split, whole.values()).items():
        assert relative_error(value, parts.values()[name]) < 1e-12


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_steps_as_its_parts(interface, algorithm, layout):
    assert_steps_as_its_parts(interface, algorithm, layout)


@pytest.mark.without("Core", "Jax")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_so_it_does_when_written_in_place_block_by_block(interface, layout, screened, monkeypatch):
    monkeypatch.setattr("shampoo_ref.runtime.state.most_blocks", lambda *_: 1)
    assert_steps_as_its_parts(interface, "AdamWShampoo", layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_axes": (2,)}, r"'w'.*batch_axes=\(2,\).*\(6, 4\)"),
        ({"batch_axes": (0, -2)}, "'w'.*not distinct"),
        ({"block_size": (2,)}, "'w'.*block_size has 1 entries"),
        ({"block_size": ((4, 1), None)}, "'w'.*sum to 5, but the axis has 6"),
        ({"block_size": ((6, 0), None)}, "block_size must be"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(interface, options, message):
    with pytest.raises(ValueError, match=message):
        interface("Shampoo", {"w": np.zeros((6, 4))}, **options)


def test_adamw_ignores_a_layout_that_does_not_fit(interface):
    run = interface("Muon", {"b": np.zeros(3)}, lr=1.0, diagonal=True, block_size=((4, 2), None))
    np.testing.assert_allclose(run.step({"b": np.array([2.0, -3, 4])}).values()["b"], [-1, 1, -1])


@pytest.mark.parametrize("options", [{}, {"merge": 4}, {"batch_axes": (0,)}])
def test_muon_refuses_a_tensor_until_it_is_told_what_that_is(interface, options):
    with pytest.raises(ValueError, match=r"'w'.*Muon takes matrices.*merge.*batch_axes"):
        interface("Muon", {"w": np.zeros((3, 3, 3, 3))}, **options)


def test_a_costly_step_at_the_defaults_points_to_recommended(recwarn):
    layer = {"w": np.broadcast_to(0.0, (3072, 768))}
    sr.adamw_shampoo(block_size=768).init(layer)
    assert not recwarn
    with pytest.warns(UserWarning, match="use recommended"):
        sr.adamw_shampoo().init(layer)
    # Two Gram matrices and two mode products, and about 10n³ for each decomposition.
    expected = 4 * 3072 * 768 * (3072 + 768) + 10 * (3072**3 + 768**3)
    assert sr.adamw_shampoo().summary(layer).flops == pytest.approx(expected, rel=1e-3)

"""At the defaults the step is the right one at any scale, or else the user is asked to choose."""

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref.adapters.jax import adamw_shampoo
from tests.support.expected import exact_total
from tests.support.interfaces import Core, NumPy, draw, relative_error
from tests.support.networks import exact_updates, mlp_gradients, updates_of


@pytest.mark.parametrize(("name", "betas"), [("AdamWShampoo", (0.95, 0.95)), ("Shampoo", (0, 1))])
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e3, 1e5])
def test_real_gradients_give_the_exact_step_at_any_scale(interface, name, betas, scale):
    gradients = [np.float32(scale) * grad for grad in mlp_gradients(160, 3)]
    found = updates_of(interface, name, gradients)
    # Half of what two backends may differ by.
    assert max(map(relative_error, found, exact_updates(gradients, *betas))) < 1e-5


@pytest.mark.parametrize("scale", [1e-3, 1e5])
def test_the_exact_steps_at_any_size_are_the_oracles(scale):
    gradients = [scale * grads["w"] for grads in draw({"w": (7, 2)}, 2)]
    for name, betas in (("AdamWShampoo", (0.95, 0.95)), ("Shampoo", (0, 1))):
        expected, _ = exact_total(name, gradients)
        assert relative_error(sum(exact_updates(gradients, *betas)), expected) < 1e-12


LONG = {"short": np.zeros(3), "long": np.zeros((4097, 2))}


@pytest.mark.without("Muon", "FullMatrixAdaGrad")  # Neither has a factor for each axis.
def test_a_long_axis_is_refused_until_the_user_chooses(interface, algorithm):
    with pytest.raises(ValueError, match=r"'long'.*4,097.*block_size.*max_dim=4096.*diagonal=True"):
        interface(algorithm, LONG)
    for remedy in ({"block_size": 64}, {"max_dim": 4096}, {"diagonal": True}):
        interface(algorithm, LONG, **remedy)


def test_a_long_axis_without_a_factor_needs_no_choice():
    (grads,) = draw({"w": (4097, 2)})
    run = NumPy("AdamWShampoo", {"w": 0 * grads["w"]}, lr=1.0, betas=(0, 0), q=1).step(grads)
    left, _, right = np.linalg.svd(grads["w"], full_matrices=False)
    assert relative_error(run.values()["w"], -left @ right) < 1e-12


@pytest.mark.parametrize("make", [sr.adamw_shampoo, sr.soap, adamw_shampoo])
def test_the_summary_reports_a_long_axis(make):
    summary = make().summary(LONG)
    assert [row.has_long_axis for row in summary.parameters if row.name == "long"] == [True]
    assert "4097x4097" in repr(summary)
    assert repr(summary).count("longer than 4096") == 1
    assert "longer" not in repr(make(max_dim=5000).summary(LONG))


def distance_left(interface, algorithm, weight, **options):
    """On ½‖X − T‖², where step k's gradient is multiplied by `weight(k)`."""
    (target,) = draw({"w": (6, 4)})
    run = interface(algorithm, {"w": 0 * target["w"]}, **options)
    for k in range(1, 201):
        run.step({"w": weight(k) * (run.values()["w"] - target["w"])})
    return relative_error(run.values()["w"], target["w"])


QUIET = {
    "zero on even steps": lambda k: k % 2,
    "tiny on even steps": lambda k: k % 2 or 1e-9,
    "faint on even steps": lambda k: k % 2 or 0.03,
    "and at the start": lambda k: k % 2 * (k > 10),
    "tiny at the start too": lambda k: k % 2 * (k > 10) or 1e-12,
}


@pytest.mark.parametrize("pattern", QUIET)
def test_a_quiet_refresh_does_not_freeze_the_parameter(interface, pattern):
    assert distance_left(interface, "Shampoo", QUIET[pattern], lr=0.5, refresh_every=10) < 1e-3


@pytest.mark.parametrize("name", ["AdamWShampoo", "KLShampoo"])
def test_nor_does_it_without_momentum_to_bridge_it(name):
    options = {"lr": 0.05, "betas": (0.0, 0.99), "refresh_every": 10}
    assert distance_left(NumPy, name, QUIET["zero on even steps"], **options) < 0.2


def test_after_a_quiet_spell_a_stale_step_moves_but_no_further_than_a_fresh_one():
    first, later = draw({"w": (6, 4)}, 2)
    lengths = []
    for every in (1, 50):
        run = NumPy("AdamWShampoo", {"w": np.zeros((6, 4))}, lr=1.0, refresh_every=every)
        before = run.step(first, *[{"w": np.zeros((6, 4))}] * 604).values()["w"]
        lengths.append(np.linalg.norm(run.step(later).values()["w"] - before))
    assert lengths[0] / 2 <= lengths[1] <= lengths[0]  # The bound is within √rank.


@pytest.mark.parametrize("iterations", [5, "exact"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_muon_comes_to_rest_on_zero_gradients(iterations, dtype):
    gradients, zero = draw({"w": (16, 8)}, 20), {"w": np.zeros((16, 8))}
    run = NumPy("Muon", zero, lr=1.0, iterations=iterations, state_dtype=dtype)
    before = run.step(*gradients, *[zero] * 999).values()["w"]
    assert np.linalg.norm(run.step(zero).values()["w"] - before, 2) < 1e-3


@pytest.mark.parametrize("penalty", ["l1", "l2_norm", "squared_l2"])
def test_a_penalty_needs_a_delta(interface, penalty):
    params = {"w": np.ones(3)}
    with pytest.raises(ValueError, match=f"{penalty} needs delta"):
        interface("FullMatrixAdaGrad", params, **{penalty: 0.1})
    interface("FullMatrixAdaGrad", params, delta=0.0, **{penalty: 0.1})


def test_a_penalty_that_is_added_later_needs_a_delta_too():
    with pytest.raises(ValueError, match="l1 needs delta"):
        Core("FullMatrixAdaGrad", {"w": np.ones(3)}).optimizer.replace(l1=0.1)


@pytest.mark.parametrize(
    ("name", "hint"),
    [("learning_rate", "'lr'"), ("momentum", "'betas'"), ("weight_decya", "'weight_decay'")],
)
def test_an_attribute_that_would_be_ignored_is_refused(name, hint):
    optimizer = NumPy("AdamWShampoo", {"w": np.ones(3)}).optimizer
    with pytest.raises(TypeError, match=f"no option '{name}'.*{hint}"):
        setattr(optimizer, name, 0.5)
    optimizer.name = "mine"

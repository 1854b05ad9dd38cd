"""Reading the state, metrics, and forks."""

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref import variants as v
from tests.support.interfaces import NumPy, draw, relative_error, supported

START, *GRADIENTS = draw({"w": (6, 3)}, 8)
G = [grads["w"] for grads in GRADIENTS]


def root(factor, exponent, eps):
    values, vectors = np.linalg.eigh(factor)
    return vectors * (values + eps) ** -exponent @ vectors.T


def test_an_entry_is_read_in_its_parameters_shape_or_else_by_block(interface):
    run = interface("AdamWShampoo", START, betas=(0.5, 0.5), block_size=3)
    np.testing.assert_equal(run.read("w", "momentum"), np.zeros((6, 3)))
    run.step(GRADIENTS[0])
    np.testing.assert_equal(run.read("w", "momentum"), G[0] / 2)
    # Each factor has its square block's shape, but is no part of a 6×3 array.
    np.testing.assert_allclose(run.read("w", "factor1"), [g.T @ g / 2 for g in np.split(G[0], 2)])
    with pytest.raises(KeyError, match=r"no entry 'root0'.*momentum"):
        run.read("w", "root0")
    with pytest.raises(KeyError, match="no parameter 'x'"):
        run.read("x", "momentum")


def test_the_metrics_are_their_definitions(interface):
    options = {"lr": 0.5, "eps": 0.01, "graft": "sgd", "refresh_every": 2, "log_metrics": True}
    found = interface("Shampoo", START, **options).step(*GRADIENTS[:3]).metrics()
    left, right = sum(g @ g.T for g in G[:2]), sum(g.T @ g for g in G[:2])
    u = root(left, 0.25, 0.01) @ G[2] @ root(right, 0.25, 0.01)
    norms = np.linalg.norm(u), np.linalg.norm(G[2])
    expected = {
        "update_rms/w": 0.5 * norms[1] / 18**0.5,
        "graft_ratio/w": norms[0] / norms[1],
        "graft_angle/w": np.degrees(np.arccos(np.sum(u * G[2]) / np.prod(norms))),
        "condition0/w": np.linalg.cond(left + 0.01 * np.eye(6)),
        "condition1/w": np.linalg.cond(right + 0.01 * np.eye(3)),
        "root_age/w": 1,
    }
    assert found == pytest.approx(expected, rel=1e-9)


def test_every_algorithm_has_metrics_which_change_nothing(interface, algorithm):
    options = supported(algorithm, lr=0.5, block_size=4, eps=0.01, delta=0.1)
    run = interface(algorithm, START, **options, log_metrics=True).step(*GRADIENTS[:2])
    plain = NumPy(algorithm, START, **options).step(GRADIENTS[0])
    before = plain.values()["w"]
    update = plain.step(GRADIENTS[1]).values()["w"] - before
    assert run.metrics()["update_rms/w"] == pytest.approx(np.mean(update**2) ** 0.5, rel=1e-9)
    assert any(key.startswith("condition") for key in run.metrics()) == (algorithm != "Muon")
    plain.restore(run.checkpoint())
    with pytest.raises(RuntimeError, match="log_metrics=True"):
        plain.metrics()


@pytest.mark.without("Core")
def test_a_stage_logs_a_number_of_its_own(interface):
    class Logging(v.AdamWShampoo):
        def statistics(self, step, state):
            mean = step.log("mean", lambda: step.xp.mean(step.grad, axis=(1, 2)))
            return super().statistics(step, state) | mean

    run = interface(Logging, START, block_size=4, log_metrics=True).step(GRADIENTS[0])
    assert run.metrics()["mean/w"] == pytest.approx(G[0].mean())
    assert "condition0/w" in run.metrics()


def test_a_fork_with_other_options_goes_on_as_if_it_had_always_had_them(interface):
    class Subclass(v.AdamWShampoo):
        pass

    # With no decay, the statistics do not depend on the path that the parameter took.
    options = {"lr": 1.0, "eps": 0.01, "exponents": 0.5, "refresh_every": 4, "graft": "adam"}
    old = NumPy("AdamWShampoo", START, graft="adam", state_dtype="float32").step(*GRADIENTS[:4])
    always = NumPy("AdamWShampoo", START, **options).step(*GRADIENTS[:4])
    run = interface(Subclass, always.values(), **options)
    report = run.fork(old.checkpoint())
    assert set(report.kept["w"]) == {"momentum", "squares", "factor0", "factor1"}
    assert (report.recomputed, report.fresh) == ({"w": ["root0", "root1"]}, {})
    assert relative_error(*(x.step(*GRADIENTS[4:]).values()["w"] for x in (run, always))) < 1e-5


@pytest.mark.parametrize(
    ("source", "options", "kept"),
    [
        ("AdamWShampoo", {"block_size": 2}, {"momentum"}),
        ("Muon", {}, {"momentum"}),
        ("SOAP", {}, {"factor0", "factor1"}),
        ("Shampoo", {}, set()),
        ("KLShampoo", {"graft": "adagrad"}, {"momentum"}),
    ],
)
@pytest.mark.parametrize("graft", [None, "adam"])
def test_a_fork_keeps_only_what_means_the_same_and_takes_a_sane_step(source, options, kept, graft):
    old = NumPy(source, START, **options).step(*GRADIENTS[:4])
    run = NumPy("AdamWShampoo", {"w": 0 * G[0]}, lr=1.0, refresh_every=3, graft=graft)
    report = run.fork(old.checkpoint())
    assert set(report.kept.get("w", ())) == kept
    assert "recomputed root0, root1" in str(report)
    assert 0 < np.abs(run.step({"w": G[4] / 1000}).values()["w"]).max() < 30


def test_a_fork_that_changes_nothing_is_a_resume(interface):
    run = interface("AdamWShampoo", START, refresh_every=3).step(*GRADIENTS[:4])
    saved = run.checkpoint()
    assert not run.fork(saved).recomputed
    np.testing.assert_equal(run.checkpoint().parameters, saved.parameters)
    with pytest.raises(sr.CheckpointError, match="none for parameter 'w'"):
        run.fork(saved.renamed({"w": "other"}))


@pytest.mark.parametrize("new", [{"block_size": 8}, {"graft": "adam"}, {"diagonal": True}])
@pytest.mark.parametrize("source", ["AdamWShampoo", "Muon"])
def test_after_a_late_fork_steps_are_as_long_as_if_the_run_had_always_been_so(source, new):
    start, *gradients = draw({"w": (16, 16)}, 110)
    options = {"betas": (0.9, 0.999), "refresh_every": 10}
    old = NumPy(source, start, **supported(source, **options)).step(*gradients[:101])
    always = NumPy("AdamWShampoo", start, **options, **new).step(*gradients[:101])
    run = NumPy("AdamWShampoo", start, **options, **new, log_metrics=True)
    run.fork(old.checkpoint())
    always.optimizer.log_metrics = True
    for grads in gradients[101:]:
        ours, theirs = (each.step(grads).metrics()["update_rms/w"] for each in (run, always))
        assert 0.5 < ours / theirs < 2


def test_metrics_forget_a_refresh_from_before_they_were_off():
    run = NumPy("Shampoo", START, refresh_every=2, log_metrics=True)
    assert run.metrics() == {}
    for grads, is_on in zip(GRADIENTS, [True, True, True, False, True], strict=False):
        run.optimizer.log_metrics = is_on
        run.step(grads)
    assert list(run.metrics()) == ["update_rms/w"]


def test_blocks_are_read_in_row_major_order():
    factors = NumPy("Shampoo", {"w": np.zeros((7, 5))}, block_size=3).read("w", "factor1")
    assert list(map(len, factors)) == [3, 2] * 3

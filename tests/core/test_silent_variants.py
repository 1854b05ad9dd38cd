"""A variant cannot be wrong in silence, and one that is right gets no alarm."""

import signal
import warnings

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref import variants as v
from shampoo_ref.conformance.variants import check_variant
from tests.support.interfaces import NumPy, draw, relative_error

ZEROS = {"w": np.zeros((4, 3)), "b": np.zeros(3)}
GRADIENTS = draw({"w": (4, 3), "b": (3,)}, 4)


def check(variant, **options):
    return check_variant(variant(**options), backends=["strict"])


class Misspelt(v.Method):
    def init(self, step):
        return {"momentum": step.zeros(*step.shape)}

    def statistics(self, step, state):
        return {"momentun": 0.9 * state["momentum"] + step.grad}

    def direction(self, step, state):
        return {"direction": state["momentum"] + step.grad}


class MisspeltTwice(Misspelt):
    def direction(self, step, state):
        return {"direction": state["momentun"]}


def test_an_entry_that_is_never_read_or_never_set_is_named():
    with pytest.raises(sr.StageError, match=r"'statistics'.*sets 'momentun'.*declares 'momentum'"):
        check(Misspelt)
    with pytest.raises(sr.StageError, match="declares 'momentum', which no stage sets"):
        check(MisspeltTwice)


@pytest.mark.parametrize(
    ("declared", "problem"),
    [
        ({"momentun": v.Entry("sum", "gradient")}, "'momentun', which 'init' does not make"),
        ({"momentum": v.Entry("sum", "gradient", axis=5)}, "the axis 5"),
        ({"momentum": v.Entry("average", "gradient")}, "its decay"),
    ],
)
def test_a_wrong_declaration_is_named(declared, problem):
    with pytest.raises(sr.StageError, match=problem):
        check(type("Declaring", (v.AdamWShampoo,), {"entries": lambda *_: declared}))


class SignOfMomentum(v.AdamWShampoo):
    def direction(self, step, state):
        return super().direction(step, state | {"momentum": step.xp.sign(state["momentum"])})


class SignOfSignal(v.AdamWShampoo):
    def direction(self, step, state):
        return super().direction(step, state | {"signal": step.xp.sign(state["signal"])})


class PlainMomentum(v.AdamWShampoo):
    """It uses none of its base's roots, and keeps a constant."""

    def init(self, step):
        return super().init(step) | {"half": step.zeros(*step.shape) + 0.5}

    def direction(self, step, state):
        return {"direction": state["half"] * state["momentum"]}


class LateReader(v.Method):
    def statistics(self, step, state):
        return {"halved": step.grad / 2}

    def direction(self, step, state):
        return {"direction": step.cond(step.k > 50, lambda: state["halved"], lambda: step.grad)}


class NoiseAtFirst(v.Method):
    """Its first updates are zero but for rounding."""

    def direction(self, step, state):
        noise = step.grad * 0.3 / 0.3 - step.grad
        return {"direction": step.select(step.k > 2, step.grad, noise)}


def test_an_override_that_changes_nothing_gets_a_warning():
    with pytest.warns(UserWarning, match="SignOfMomentum.direction changes no result"):
        check(SignOfMomentum)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        (SignOfSignal, {}),
        (PlainMomentum, {}),
        (PlainMomentum, {"graft": "adam", "start_step": 100}),
        (NoiseAtFirst, {}),
        (LateReader, {}),
    ],
)
def test_a_right_variant_gets_no_alarm(variant, options):
    with warnings.catch_warnings(action="error"):
        assert check(variant, **options).errors["strict"] < 1e-8


class Delayed(v.Method):
    """It hands on an old entry, and the gradient itself. Its entries start as one array."""

    def init(self, step):
        return dict.fromkeys(["cur", "prev"], step.zeros(*step.shape))

    def statistics(self, step, state):
        return {"cur": step.grad, "prev": state["cur"], "oldest": state["prev"]}

    def direction(self, step, state):
        return {"direction": state["oldest"]}

    def update(self, step, state):
        return {"update": state["direction"]}


def test_a_stage_may_hand_on_an_old_entry(interface):
    run = interface(Delayed, ZEROS).step(*GRADIENTS)
    np.testing.assert_equal(run.values()["w"], GRADIENTS[0]["w"] + GRADIENTS[1]["w"])
    np.testing.assert_equal(run.read("w", "prev"), GRADIENTS[2]["w"])


class SummingSoap(sr.methods.SOAP):
    """Its update is the sum of the directions so far."""

    def init(self, step):
        return super().init(step) | {"total": step.zeros(*step.shape), "idle": step.zeros(9)}

    def update(self, step, state):
        total = state["total"] + state["direction"]
        return {"total": total, "update": -self.lr * total}


def test_with_diagonal_the_variants_own_update_runs_on_adamws_direction(interface):
    zeros, options = {"w": np.zeros((5000, 2))}, {"lr": 1.0, "diagonal": True}
    gradients, adamw, expected = draw({"w": (5000, 2)}, 3), NumPy("SOAP", zeros, **options), 0
    for grads in gradients:
        expected = expected + adamw.step(grads).values()["w"]
    run = interface(SummingSoap, zeros, **options).step(*gradients)
    assert relative_error(run.values()["w"], expected) < 1e-13
    assert set(run.checkpoint().parameters["w"].regions[0]) == {"momentum", "squares", "total"}


class WeightedByBlock(v.Method):
    def direction(self, step, state):
        weight = v.block_norms(step.backend, step.grad)[:, None, None]
        blended = step.backend.blend(step.grad, weight, step.grad, 1 + weight)
        gram = step.backend.blend_gram(step.eye(step.shape[0]), weight, step.grad, 0 * weight)
        return {"direction": step.backend.matmul(gram, blended)}


def test_blend_takes_a_weight_for_each_block(interface):
    grad = np.kron([[1.0], [2.0]], np.eye(2)) / 2**0.5  # Its blocks have the norms 1 and 2.
    run = interface(WeightedByBlock, {"w": np.zeros((4, 2))}, lr=1.0, block_size=2)
    expected = -grad * np.array([[3], [3], [10], [10]])
    assert relative_error(run.step({"w": grad}).values()["w"], expected) < 1e-14


class Endless(v.AdamWShampoo):
    def direction(self, step, state):
        if step.k == 2:
            signal.raise_signal(signal.SIGINT)
            raise AssertionError("the handler was kept waiting")
        return super().direction(step, state)


@pytest.mark.without("Jax")
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_signal_stops_a_stage_and_nothing_changes(interface, error, request):
    run, saved = interface(Endless, ZEROS).step(GRADIENTS[0]), []
    before = run.snapshot()

    def handler(*_):
        saved.append(run.snapshot())
        raise error

    previous = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(error):
        run.step(GRADIENTS[1])
    np.testing.assert_equal([*saved, run.snapshot()], [before, before])

"""The stage interface: one variant on every backend, and errors that name the stage."""

import dataclasses
import re
import runpy
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import shampoo_ref as sr
from shampoo_ref import variants as v
from shampoo_ref.adapters import jax as for_jax
from shampoo_ref.adapters import numpy as for_numpy
from shampoo_ref.adapters import torch as for_torch
from shampoo_ref.conformance.variants import check_variant

ROOT = Path(__file__).parents[2]
GRAD = np.array([[3.0, -1.0], [0.5, 2.0], [-2.0, 1.0]], dtype=np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summed(v.Method):
    """U is the sum of the gradients so far, times a gain."""

    gain: float = v.option(1.0, v.POSITIVE, "The gain.", traceable=True)

    def init(self, step):
        return {"total": step.zeros(*step.shape)}

    def statistics(self, step, state):
        return {"total": state["total"] + step.grad}

    def direction(self, step, state):
        return {"direction": self.gain * state["total"]}


def broken(**stages):
    return type("Broken", (Summed,), stages)


def in_core(method, **options):
    optimizer, x = sr.from_method(method)(0.5, **options), 0 * GRAD
    state = optimizer.init(x)
    for _ in range(2):
        x, state = optimizer.step(x, GRAD, state)
    return x


def in_numpy(method, **options):
    optimizer = for_numpy.from_method(method)(x := 0 * GRAD, 0.5, **options)
    for _ in range(2):
        optimizer.step(GRAD)
    return x


def in_torch(method, **options):
    x = torch.zeros(GRAD.shape, requires_grad=True)
    optimizer, x.grad = for_torch.from_method(method)([x], 0.5, **options), torch.tensor(GRAD)
    for _ in range(2):
        optimizer.step()
    return x.detach().numpy()


def in_jax(method, **options):
    transformation, x = for_jax.from_method(method)(0.5, **options), 0 * GRAD
    state = transformation.init(x)
    for _ in range(2):
        update, state = jax.jit(transformation.update)(GRAD, state)
        x = x + update
    return x


everywhere = pytest.mark.parametrize("train", [in_core, in_numpy, in_torch, in_jax])


@everywhere
def test_one_call_gives_a_variant_its_options_and_blocks(train):
    np.testing.assert_array_equal(train(Summed, gain=4.0, block_size=2), -0.5 * 4 * 3 * GRAD)
    with pytest.raises(ValueError, match="gain must be a finite number > 0"):
        train(Summed, gain=-1.0)


@everywhere
def test_a_method_can_leave_some_shapes_to_adamw(train):
    class Picky(v.MixedMethod):
        def delegate(self, shape):
            return self.adamw if shape == GRAD.shape else self

    np.testing.assert_allclose(train(Picky), -np.sign(GRAD), rtol=1e-6)


def narrowed(step, array):
    return step.xp.astype(array, step.xp.float32)


BREACHES = {
    "shape": ("statistics", lambda _, step, state: {"total": step.grad.mT}, "'total' with shape"),
    "dtype": (
        "direction",
        lambda _, step, state: {"direction": narrowed(step, step.grad)},
        "float32; expected .*float64",
    ),
    "scratch": ("roots", lambda _, step, state: {"root": narrowed(step, step.grad)}, "'root'"),
    "number": ("scaling", lambda _, step, state: {"direction": 1.0}, "type float"),
    "no dict": ("scaling", lambda _, step, state: step.grad, "must return a dict"),
    "no entry": ("direction", lambda _, step, state: {}, "must set the entry 'direction'"),
    "typo": ("direction", lambda _, step, state: state["memory"], "KeyError: 'memory'"),
    "raises": ("update", lambda _, step, state: 1 / 0, "ZeroDivisionError"),
    "init raises": ("init", lambda _, step: step.ones(3), "AttributeError"),
    "init no dict": ("init", lambda _, step: None, "must return a dict"),
    "init no stack": ("init", lambda _, step: {"total": step.xp.eye(3)}, "block axis first"),
}


@everywhere
@pytest.mark.parametrize("breach", BREACHES)
def test_a_breach_names_its_stage(train, breach):
    stage, function, cause = BREACHES[breach]
    with pytest.raises(sr.StageError, match=f"the '{stage}' stage of Broken .*{cause}"):
        train(broken(**{stage: function}))


def test_a_failure_lists_what_earlier_stages_set():
    method = broken(
        roots=lambda _, step, state: {"root": step.eye(5)},
        direction=lambda _, step, state: {"direction": state["root"] @ step.grad},
    )
    with pytest.raises(sr.StageError, match=r"'roots' stage had set 'root' with shape \(1, 5, 5\)"):
        in_numpy(method)


def test_running_out_of_memory_keeps_its_own_error():
    def direction(self, step, state):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        in_torch(broken(direction=direction))


@pytest.mark.parametrize("attribute", [{"gain": 2.0}, {"extra": v.option(1, v.COUNT, "")}])
def test_an_option_that_python_would_ignore_is_refused(attribute):
    with pytest.raises(TypeError, match=f"Broken.{min(attribute)} is not declared as an option"):
        broken(**attribute)()


def in_place(self, step, state):
    state["total"] += step.grad
    return {"total": state["total"]}


def null_vector(self, step, state):
    _, vectors = step.backend.eigh(step.backend.gram(step.grad))
    return {"direction": vectors[:, :, :1] ** 2 + 0 * step.grad}


def sets(function, name="direction"):
    return lambda self, step, state: {name: function(self, step)}


# All of these run on NumPy without complaint.
FLAWS = {
    "einsum": (
        {"direction": sets(lambda _, step: step.xp.einsum("...->...", step.grad))},
        "on array-api-strict.* 'direction' stage .*einsum",
    ),
    "array method": (
        {"scaling": sets(lambda _, step: step.grad.clip(-1, 1))},
        "on array-api-strict.* 'scaling' stage .*clip",
    ),
    "numpy function": (
        {"direction": sets(lambda _, step: np.tanh(step.grad))},
        "on array-api-strict.* 'direction' stage",
    ),
    "no device": (
        {"direction": sets(lambda _, step: step.grad + step.xp.ones(1, dtype=step.dtype))},
        "'direction' stage .*devices",
    ),
    "fixed dtype": (
        {"direction": sets(lambda _, step: step.xp.astype(step.grad, step.xp.float64))},
        "'direction' stage .*expected .*float32",
    ),
    "writes": ({"statistics": in_place}, "'statistics' stage .*read-only"),
    "mixes blocks": (
        {"statistics": sets(lambda _, step: step.grad / step.xp.sum(step.grad**2), "total")},
        "'statistics' stage of Broken mixes the blocks: 'total' differs",
    ),
    "nan": (
        {"statistics": sets(lambda _, step: step.xp.sqrt(step.grad), "total")},
        "'statistics' stage of Broken made 'total' NaN",
    ),
    "null space": ({"direction": null_vector}, "'direction' stage .*follows rounding noise"),
    "branches on k": (
        {"direction": sets(lambda _, step: step.grad if step.k > 1 else -step.grad)},
        "on jax, under jit, the 'direction' stage",
    ),
    "branches on an option": (
        {"direction": sets(lambda self, step: step.grad * max(self.gain, 1))},
        "on jax, under jit, the 'direction' stage",
    ),
    "branches in refreshes": (
        {"refreshes": lambda _, k: k == 1 or k % 2 == 0},
        "on jax, under jit, the 'refreshes' stage",
    ),
    "undeclared root": (
        {"refreshes": lambda _, k: k > 0, "roots": sets(lambda _, step: step.grad, "root")},
        "'roots' stage .*'init' must declare 'root'",
    ),
    "disagrees": (
        {
            "statistics": sets(
                lambda _, step: step.grad * (1 + 1e-8 * torch.is_tensor(step.grad)), "total"
            )
        },
        "'statistics' stage of Broken disagrees between numpy and torch: 'total' .* on step 1",
    ),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_the_check_finds_what_numpy_lets_pass(flaw):
    stages, message = FLAWS[flaw]
    with pytest.raises(sr.StageError, match=message):
        check_variant(broken(**stages)(), shapes=[(5, 2)], steps=3)


@pytest.mark.parametrize("name", sorted(set(sr.methods.__all__) - {"Method"}))
def test_our_own_methods_pass_the_check(name):
    method = getattr(sr.methods, name)(weight_decay=0.125)
    agreement = check_variant(method, shapes=[(5, 3)], backends=["strict", "torch", "jax"])
    assert list(agreement.errors) == ["strict", "torch", "jax"]
    assert max(agreement.errors.values()) < 1e-9


def test_the_check_allows_for_signs_of_eigenvectors():
    def roots(self, step, state):
        sign = -1 if torch.is_tensor(step.grad) else 1
        return {"basis": sign * step.backend.eigh(step.backend.gram(step.grad))[1]}

    def direction(self, step, state):
        return {"direction": state["total"] + 0 * state["basis"]}

    variant = broken(roots=roots, direction=direction)()
    assert check_variant(variant, [(3, 3)], backends=["torch"]).errors == {"torch": 0}


def test_the_check_reports_refused_shapes_and_needs_one_that_runs():
    method = sr.methods.FullMatrixAdaGrad(max_dim=4)
    assert list(check_variant(method, [(4,), (5,)], backends=["strict"]).skipped) == ["shape (5,)"]
    with pytest.raises(ValueError, match=r"every shape was refused: .*max_dim"):
        check_variant(method, [(5,)])


def test_the_check_refuses_bad_arguments():
    with pytest.raises(TypeError, match="expected a method with its options"):
        check_variant(Summed)
    with pytest.raises(ValueError, match="backends must be"):
        check_variant(Summed(), backends=["tensorflow"])
    with pytest.raises(ValueError, match="at least one step"):
        check_variant(Summed(), steps=0)


def code_blocks():
    page = (ROOT / "docs/variants.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def test_the_tutorial_is_short_and_plots_three_falling_losses(tmp_path, monkeypatch):
    script = ROOT / "examples/variant.py"
    assert code_blocks()[0] == script.read_text(encoding="utf-8")
    assert len(code_blocks()[0].splitlines()) <= 30
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    plt.close("all")
    runpy.run_path(str(script))
    curves = {line.get_label(): line.get_ydata() for line in plt.gca().lines}
    plt.close("all")
    assert list(curves) == ["Centered", "Shampoo", "AdamW"]
    assert all(losses[-1] < losses[0] / 100 for losses in curves.values())
    assert len({losses[-1] for losses in curves.values()}) == 3
    assert (tmp_path / "variant.png").read_bytes().startswith(b"\x89PNG")


def test_the_method_written_from_scratch_whitens_the_rows():
    names = {"__name__": __name__}
    exec(code_blocks()[1], names)
    check_variant(names["RowWhitened"](), [(3, 5)])
    # With L = GGᵀ on both steps, the direction is G's polar factor.
    left, _, right = np.linalg.svd(GRAD, full_matrices=False)
    np.testing.assert_allclose(in_numpy(names["RowWhitened"], decay=0.0), -left @ right, atol=1e-6)


def test_a_variant_shares_stages_through_a_plain_class():
    class Doubled:
        def estimate(self, step, factor):
            return 2 * super().estimate(step, factor)

    # With both corrections, a constant gradient's direction is its polar factor.
    left, _, right = np.linalg.svd(GRAD, full_matrices=False)
    found = in_numpy(type("Both", (Doubled, v.AdamWShampoo), {}), bias_correction=True)
    np.testing.assert_allclose(found, -left @ right / 2**0.5, atol=1e-6)
    classic = type("Classic", (Doubled, v.Shampoo), {})
    found = in_numpy(type("Both", (classic, v.AdamWShampoo), {}), bias_correction=True)
    np.testing.assert_allclose(found, -left @ right / 2**0.5, atol=1e-6)

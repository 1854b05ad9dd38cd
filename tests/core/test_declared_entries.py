"""Forks, transposition and the summary go by what an algorithm declares, and not by names."""

import dataclasses

import numpy as np
import pytest

import shampoo_ref as sr
from shampoo_ref import variants as v
from tests.support.interfaces import Core, Jax, NumPy, draw, relative_error

SHAPES = {"w": (8, 6)}
ZEROS = {"w": np.zeros((8, 6))}


def last_step(run, gradients):
    before = run.step(*gradients[:-1]).values()
    return {name: x - before[name] for name, x in run.step(gradients[-1]).values().items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"graft": "adagrad"}),
        ({}, {"graft": "adam", "graft_beta": 0.999}),
        ({"graft": "adam"}, {"graft": "adagrad"}),
        ({"graft": "adam", "graft_beta": 0.9999}, {"graft": "adam", "graft_beta": 0.9}),
        ({"graft": "rmsprop", "graft_beta": 0.9}, {"graft": "rmsprop", "graft_beta": 0.9999}),
    ],
)
def test_a_fork_takes_the_steps_of_a_run_that_always_had_its_options(old, new):
    gradients = draw(SHAPES, 401)
    saved = NumPy("AdamWShampoo", ZEROS, **old).step(*gradients[:-1]).checkpoint()
    forked = NumPy("AdamWShampoo", ZEROS, **new)
    forked.fork(saved)
    found = np.linalg.norm(last_step(forked, gradients[-1:])["w"])
    expected = np.linalg.norm(last_step(NumPy("AdamWShampoo", ZEROS, **new), gradients)["w"])
    assert 0.8 < found / expected < 1.25


@pytest.mark.parametrize("interface_class", [NumPy, Jax])
def test_a_parameter_that_is_new_in_a_fork_takes_no_long_steps(interface_class):
    """Adam's step is at most about lr. With its corrections spent, it would reach 6 lr."""
    options = {"lr": 1.0, "diagonal": True, "betas": (0.9, 0.999)}
    saved = NumPy("AdamWShampoo", ZEROS, **options).step(*draw(SHAPES, 3000)).checkpoint()
    run = interface_class("AdamWShampoo", ZEROS | {"new": np.zeros(5)}, **options)
    assert run.fork(saved).fresh == {"new": ["momentum", "squares"]}
    steady = {"w": np.ones((8, 6)), "new": np.ones(5)}
    assert max(abs(last_step(run, [steady])["new"]).max() for _ in range(20)) < 1.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Misleading(v.Method):
    """Its names mean other things than they do in Shampoo."""

    betas: tuple = v.option((0.9, 0.8, 0.5), v.sequence_of(v.DECAY, 3), "Three.", traceable=True)
    refresh_every: int | None = v.option(None, v.COUNT | v.NONE, "Not used.")
    diagonal: bool = v.option(False, v.FLAG, "Not used.")

    def init(self, step):
        return {"root": step.zeros(*step.shape)}

    def statistics(self, step, state):
        return {"root": state["root"] + self.betas[2] * step.grad}

    def direction(self, step, state):
        return {"direction": state["root"]}


def test_an_entry_that_is_not_declared_is_kept_as_it_is(interface):
    gradients = draw(SHAPES, 3)
    saved = interface(Misleading, ZEROS, betas=(0.9, 0.8, 0.25)).step(*gradients).checkpoint()
    run = interface(Misleading, ZEROS, refresh_every=2, block_size=4)
    assert run.fork(saved).kept == {"w": ["root"]}
    total = sum(each["w"] for each in gradients)
    assert relative_error(run.read("w", "root"), 0.25 * total) < 1e-14


class RowsAndColumns(v.Method):
    """A whole new algorithm: Adafactor's two averages, under names of its own."""

    def init(self, step):
        return {"rows": step.zeros(step.shape[0]), "columns": step.zeros(step.shape[1])}

    def entries(self, shape):
        return {
            "rows": v.Entry("average", "gram", 0.99, axis=0),
            "columns": v.Entry("average", "gram", 0.99, axis=1),
        }

    def statistics(self, step, state):
        return {
            name: v.accumulate_gram(step.backend, state[name], 0.99, step.grad, 0.01, axis)
            for axis, name in enumerate(["rows", "columns"])
        }

    def direction(self, step, state):
        product = state["rows"][:, :, None] * state["columns"][:, None, :]
        return {"direction": step.grad * step.debias(step.debias(product, 0.99), 0.99) ** -0.25}


def test_a_variant_that_declares_its_entries_is_summarized_transposed_and_forked_into():
    gradients = draw(SHAPES, 200)
    run = NumPy(RowsAndColumns, ZEROS).step(*gradients[:-1])
    assert run.optimizer.summary().parameters[0].factors == {(8,): 1, (6,): 1}
    turned = Core(RowsAndColumns, {"w": np.zeros((6, 8))})
    turned.restore(run.checkpoint().transposed("w"))
    forked = NumPy(RowsAndColumns, ZEROS)
    report = forked.fork(NumPy("Muon", ZEROS).step(*gradients[:-1]).checkpoint())
    assert report.fresh == {"w": ["rows", "columns"]}

    expected = last_step(run, gradients[-1:])["w"]
    assert relative_error(last_step(turned, [{"w": gradients[-1]["w"].T}])["w"], expected.T) < 1e-12
    assert relative_error(last_step(forked, gradients[-1:])["w"], expected) < 0.2


class Whitened(v.Method):
    """Nothing is declared. Its root is stale until step 51, and its blocks are square."""

    def init(self, step):
        return {"factor": step.zeros(step.shape[0], step.shape[0]), "root": step.eye(step.shape[0])}

    def statistics(self, step, state):
        return {"factor": v.accumulate_gram(step.backend, state["factor"], 0.8, step.grad, 0.2, 0)}

    def refreshes(self, k):
        return k % 10 == 1

    def roots(self, step, state):
        return {"root": v.inverse_root(step.backend, state["factor"], 0.5, 1e-8)}

    def direction(self, step, state):
        return {"direction": v.mode_product(step.backend, step.grad, state["root"], 0)}


class DeclaredWhitened(Whitened):
    def entries(self, shape):
        return {
            "factor": v.Entry("average", "gram", 0.8, 0),
            "root": v.Entry("derived", "root", axis=0),
        }


class LateSquares(v.Method):
    def init(self, step):
        return {"late": step.zeros(*step.shape)}

    def entries(self, shape):
        return {"late": v.Entry("average", "squares", 0.99)}

    def direction(self, step, state):
        late = 0.99 * state["late"] + 0.01 * step.grad**2
        return {"late": late, "direction": step.grad / late**0.5}


@pytest.mark.parametrize(
    ("old", "new"),
    [(Whitened, DeclaredWhitened), ("Shampoo", Whitened), ("Shampoo", LateSquares)],
)
def test_a_fork_into_a_variant_takes_steps_of_the_usual_length(old, new):
    zeros = {"w": np.zeros((8, 8))}
    gradients = [{"w": 100 * each["w"]} for each in draw({"w": (8, 8)}, 45)]
    forked = NumPy(new, zeros)
    forked.fork(NumPy(old, zeros).step(*gradients[:-1]).checkpoint())
    found = np.linalg.norm(last_step(forked, gradients[-1:])["w"])
    assert 0.6 < found / np.linalg.norm(last_step(NumPy(new, zeros), gradients)["w"]) < 1.6


def test_a_fork_with_nothing_to_go_by_starts_from_the_first_step():
    gradients = draw(SHAPES, 30)
    forked = NumPy("AdamWShampoo", ZEROS, graft="adam")
    forked.fork(NumPy(Misleading, ZEROS).step(*gradients).checkpoint())
    expected = NumPy("AdamWShampoo", ZEROS, graft="adam").step(gradients[0]).snapshot()
    np.testing.assert_equal(forked.step(gradients[0]).snapshot(), expected)


def test_an_undeclared_factor_that_is_cut_anew_is_seeded():
    gradients = [{"w": 100 * each["w"]} for each in draw({"w": (8, 8)}, 45)]
    forked, always = (NumPy(Whitened, {"w": np.zeros((8, 8))}, block_size=4) for _ in range(2))
    forked.fork(NumPy(Whitened, forked.values()).step(*gradients[:-1]).checkpoint())
    found = np.linalg.norm(last_step(forked, gradients[-1:])["w"])
    assert 0.6 < found / np.linalg.norm(last_step(always, gradients)["w"]) < 1.6


def test_transposing_names_the_entry_that_is_not_declared():
    saved = NumPy(Misleading, ZEROS).step(*draw(SHAPES)).checkpoint()
    with pytest.raises(sr.CheckpointError, match="declare 'root'"):
        saved.transposed("w")

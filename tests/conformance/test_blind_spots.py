"""Mistakes of the kinds that kernel writers make, and what the report says of how far it looked."""

import json
import math
from fnmatch import fnmatch

import numpy as np
import pytest
from msgspec.structs import replace

from shampoo_ref.conformance.checking.results import Extent
from shampoo_ref.conformance.checking.runner import attempt, check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.generation.suite import EVERYTHING, KINDS, entries, recipes
from shampoo_ref.conformance.model import RULES, Array, Case, Vector
from shampoo_ref.conformance.oracle.float64 import Unshifted
from shampoo_ref.conformance.ports.backends import compiles_as_users_do
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.vectors import load_vectors


def port_of(algorithm, *mixins, profile="float32", **claims):
    plain = PlainRelatives if algorithm in PlainRelatives.algorithms else PlainShampoo
    port = type("Mine", (*mixins, plain), {})()
    modest = {"algorithms": {algorithm: None}, "tiers": ["trajectory"], "profiles": [profile]}
    found = replace(port.capabilities(), **modest | {"rules": []} | claims)
    port.capabilities = lambda: found
    return port


def with_parameters(change):
    """A mistake in which gradients each parameter gets."""

    class Mistake:
        def answer(self, case, profile):
            sources = change(case.parameters)
            parameters = [
                replace(each, gradients=source.gradients)
                for each, source in zip(case.parameters, sources, strict=True)
            ]
            return super().answer(replace(case, parameters=parameters), profile)

    return Mistake


SortedNames = with_parameters(
    lambda every: sorted(every, key=lambda each: each.name) if len(every) > 20 else every
)
LaunchOf64 = with_parameters(lambda every: [every[at % 64] for at in range(len(every))])
LaunchOf256 = with_parameters(lambda every: [every[at % 256] for at in range(len(every))])


class BucketsByCount:
    def answer(self, case, profile):
        self.first_shapes = {}
        return super().answer(case, profile)

    def places(self, shape):
        return super().places(self.first_shapes.setdefault(math.prod(shape), shape))


class SkipsZeroRows:
    def step(self, param, grad):
        is_live = grad.reshape(len(grad), -1).any(axis=1) | (not grad.any())
        return (super().step(param, grad).T * is_live).T


class SkipsIdleBlocks:
    def step(self, param, grad):
        return super().step(param, grad) if grad.any() or self.k == 1 else 0 * param


class StaysDiagonal:
    def eigh(self, matrix):
        is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()) > 1
        if self.state.setdefault("was_diagonal", is_diagonal):
            return matrix.diagonal().copy(), np.eye(len(matrix), dtype=self.dtype)
        return super().eigh(matrix)


class ClipsJumps:
    def step(self, param, grad):
        limit = 50 * self.state.get("last", 0) or math.inf
        self.state["last"] = self.norm(grad)
        return super().step(param, self.limit(grad, limit))


class CutsTwoAxes:
    def block_sizes(self, order):
        sizes = super().block_sizes(order)
        return sizes[:2] + [None] * (order - 2) if order == 3 and sizes[0] == 2 else sizes


class PowersOnThreeAxes:
    def exponents(self, order):
        given = super().exponents(order)
        return [*self.sides(), *given[2:]] if order > 2 and "p" in self.options else given


class ThirtyTwoExperts:
    def unstack(self, array):
        return super().unstack(array)[:32]


class ByteOfBlocks:
    def blocks(self, shape):
        return super().blocks(shape)[:256]


class NormOfFirstEntries:
    def norm(self, array):
        return super().norm(array.ravel()[: 2**16])


class SkipsLongAxes:
    def short_axes(self, grad):
        return [axis for axis in super().short_axes(grad) if grad.shape[axis] <= 1024]


class TableOfCorrections:
    def correction(self, decay, steps):
        return super().correction(decay, min(steps, 2048))


@pytest.mark.parametrize(
    ("mistake", "of", "pattern"),
    [
        *((SortedNames, name, "*/model/*") for name in ("shampoo", "muon")),
        (LaunchOf64, "full_matrix_adagrad", "*/model/*"),
        *((BucketsByCount, name, "*/model/5x4*") for name in ("muon", "soap")),
        *((SkipsZeroRows, name, "*/structure/dead*") for name in METHODS),
        *((SkipsIdleBlocks, name, "*/structure/paused_part*") for name in METHODS),
        *((StaysDiagonal, name, "*/structure/diagonal*") for name in ("shampoo", "kl_shampoo")),
        *((ClipsJumps, name, "*/structure/jump*") for name in METHODS),
        *((CutsTwoAxes, name, "*/tensors/3x5x3*") for name in ("shampoo", "soap")),
        (PowersOnThreeAxes, "adamw_shampoo", "*/tensors/3x4x5*"),
        *((ThirtyTwoExperts, name, "*/tensors/35x*") for name in ("muon", "soap")),
        (ByteOfBlocks, "muon", "*/tensors/40x30*"),
        (NormOfFirstEntries, "muon", "*/real/1031x131*"),
        (SkipsLongAxes, "soap", "*/real/subspace-3x1031x5*"),
        (LaunchOf256, "muon", "*/crowd/*"),
        (TableOfCorrections, "soap", "*/longest/*"),
    ],
)
def test_a_wrong_port_fails(mistake, of, pattern):
    port = port_of(of, mistake)
    chosen = [e for e in entries(port.capabilities(), thorough=True) if fnmatch(e.id, pattern)]
    assert any(trial and trial.is_wrong for trial in (attempt(port, entry) for entry in chosen))


def test_every_algorithm_meets_every_kind():
    made = recipes(EVERYTHING, thorough=True)
    assert {recipe.kind for recipe in made} == set(KINDS)
    for name in METHODS:
        its = [recipe for recipe in made if recipe.algorithm == name]
        assert {"structure", "tensors", "model", "resume", "narrow"} <= {r.kind for r in its}
        assert max(max(recipe.shape) for recipe in its if recipe.kind == "real") > 1024
        assert max(recipe.steps for recipe in its) > 2048


def test_jax_compiles_a_sample_of_every_algorithm_as_users_do():
    sample = [recipe for recipe in recipes(EVERYTHING) if compiles_as_users_do(recipe.case())]
    assert {recipe.algorithm for recipe in sample} == set(METHODS)


def test_the_verdict_states_its_reach(capsys):
    cases = ["--case=muon/large/293x37*", "--case=muon/long/*", "--case=muon/model/7x4*"]
    assert main(["check", "--backend=numpy", *cases]) == 0
    reach = "longest side 293, most entries 10,841, longest run 640, most parameters 70"
    assert f"Reach: {reach}\n" in capsys.readouterr().out


def test_the_reach_is_that_of_a_block():
    report = check_port(port_of("muon"), patterns=["muon/tensors/40x30*"])
    assert report.reach == Extent(side=2, entries=4, steps=2, parameters=1)


@pytest.mark.parametrize("profile", ["float64", "float32"])
@pytest.mark.parametrize("mixins", [(), (Unshifted,)])
def test_an_unclaimed_shift_decides_no_case(mixins, profile):
    claims = {"algorithms": {"soap": ["lr", "betas", "eps", "refresh_every"]}, "protocol": 1}
    port = port_of("soap", *mixins, profile=profile, features=[], **claims)
    report = check_port(port)
    assert (report.verdict, report.reach.side) == ("passed", 293)


def test_a_claimed_shift_does():
    port = port_of("soap", Unshifted, profile="float64", rules=["rank_rule"])
    assert check_port(port, patterns=["soap/pairwise/*"]).verdict == "failed"


@pytest.mark.parametrize("rule", RULES)
def test_a_port_with_every_rule_passes_when_it_claims_one(rule):
    for algorithm in ("kl_shampoo", "muon", "soap"):
        port = port_of(algorithm, rules=[rule])
        assert check_port(port, patterns=["*/trajectory/*"]).verdict == "passed"


def muon_vector(gradient, update):
    case = Case(
        id="muon/trajectory/old",
        tier="trajectory",
        algorithm="muon",
        options={"lr": 1.0, "iterations": "exact"},
        param=Array.of(np.zeros((2, 2))),
        gradients=[Array.of(gradient)],
    )
    expected = [{"update": Array.of(update)}]
    return Vector(case=case, about="", rules=[], tolerances={"float64": 1e-12}, expected=expected)


def test_a_vector_that_is_older_than_a_rule_says_so():
    """Without the floor, a multiple of I has the polar factor I, however small it is."""
    port = port_of("muon", profile="float64", rules=list(RULES))
    (result,) = check_port(port, [muon_vector(1e-20 * np.eye(2), -np.eye(2))]).results
    assert result.verdict == "not covered"
    assert result.message == "a vector that is older than norm_floor_rule"


def test_no_cause_is_named_that_changes_nothing():
    port = port_of("muon", profile="float64")
    (found,) = check_port(port, [muon_vector(np.eye(2), -2 * np.eye(2))]).diagnoses
    assert found.mistake is None
    assert "the vector itself may be wrong" in found.explanation


def test_iterations_alone_does_not_claim_exact():
    def sent(*claims):
        options = {"muon": ["lr", "betas", *claims]}
        port = port_of("muon", algorithms=options, profile="float64", rules=list(RULES))
        report = check_port(port, load_vectors("relatives"))
        return {result.id for result in report.results if result.verdict == "passed"}

    exact = {v.case.id for v in load_vectors() if v.case.options.get("iterations") == "exact"}
    assert not sent("iterations") & exact
    assert sent("iterations=exact") & exact


class WrongWhenFaint:
    def update(self, param, direction):
        return super().update(param, direction) * (1 if self.peak > 0.02 else 1.03)

    def step(self, param, grad):
        self.peak = np.abs(grad).max() * 4 or 1
        return super().step(param, grad)


class WrongWhenTall:
    def gain(self, m, n):
        return super().gain(m, n) * (1.37 if m > n else 1)


class WrongInFloat32:
    def gain(self, m, n):
        return super().gain(m, n) * (1.03 if self.dtype == np.float32 else 1)


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (WrongWhenFaint, "only with gradients whose entries are below"),
        (WrongWhenTall, "only on tall matrices"),
        (WrongInFloat32, "only in float32"),
    ],
)
def test_a_hint_names_what_the_failures_share_and_nothing_else(mistake, hint):
    options = {"muon": ["lr", "betas", "weight_decay"]}
    port = port_of("muon", mistake, algorithms=options, profiles=["float64", "float32"])
    text = json.dumps([found.explanation for found in check_port(port).diagnoses])
    assert hint in text
    assert "size" not in text
    assert "bfloat16" not in text

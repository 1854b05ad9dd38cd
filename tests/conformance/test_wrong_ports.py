"""The suite fails every wrong port, for the right reason, and passes every right one."""

import functools
import math

import numpy as np
import pytest

from shampoo_ref.conformance.checking.diagnosis import NO_MATCH, explain
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.families.shampoo import mistakes
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.family import family_names, load_family
from shampoo_ref.conformance.generation.generate import make_vector
from shampoo_ref.conformance.vectors import load_vectors
from tests.support.right_ports import RIGHT_PORTS, Svd

WRONG = [
    pytest.param(name, mistake, profile, id=f"{name}-{mistake.__name__}-{profile}")
    for name in family_names()
    for mistake in load_family(name).mistakes
    for profile in mistake.wrong_in
]


@functools.cache
def fresh_vectors(seed):
    """Every other small case, so two seeds cover them all."""
    family = load_family("shampoo")
    drafts = [
        d for d in family.cases(seed) if "digits" not in d.case.id and "long" not in d.case.id
    ]
    return [make_vector(family, draft) for draft in drafts[seed % 2 :: 2]]


def diagnoses(port, profiles=("float64",)):
    return check_port(port, load_vectors("shampoo"), profiles).diagnoses


@pytest.mark.parametrize(("family", "mistake", "profile"), WRONG)
def test_a_wrong_port_fails_with_its_own_diagnosis(family, mistake, profile):
    report = check_port(mistake(), load_vectors(family), [profile])
    assert report.verdict == "failed"
    assert [found.mistake for found in report.diagnoses if found.explanation] == [mistake.__name__]


@pytest.mark.parametrize("family", family_names())
def test_each_familys_plain_port_passes(family):
    report = check_port(load_family(family).plain(), load_vectors(family))
    assert {result.verdict for result in report.results} == {"passed"}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("port", RIGHT_PORTS)
def test_a_right_port_passes(port, seed):
    report = check_port(port(), fresh_vectors(seed) if seed else load_vectors("shampoo"))
    assert (report.verdict, report.diagnoses) == ("passed", [])


def test_a_diagnosis_names_the_first_case_step_and_quantity():
    (found,) = diagnoses(mistakes.SumForAverage())
    first = found.first
    assert (first.id, first.step, first.quantity) == ("adamw_shampoo/step/tall", 4, "factor0")
    assert found.explanation.startswith("It matches factors that are sums")


def test_a_mistake_is_recognised_through_other_rounding():
    class Theirs(mistakes.DoubledExponent, Svd):
        pass

    assert [found.mistake for found in diagnoses(Theirs(), ["float32"])] == ["DoubledExponent"]
    (vector,) = [v for v in load_vectors() if v.case.id == "shampoo/trajectory/tall"]
    assert "−1/2 per side" in explain(Theirs(), vector, "float32")


def test_low_precision_is_recognised_by_its_size():
    class Truncating(PlainShampoo):
        def matmul(self, left, right):
            mantissas, exponents = np.frexp(left @ right)
            return np.ldexp(np.trunc(mantissas * 2048) / 2048, exponents)

    assert [found.mistake for found in diagnoses(Truncating()) if found.mistake] == ["TF32Products"]


def test_two_separate_mistakes_get_two_diagnoses():
    class Both(mistakes.DeltaInsideRoot, mistakes.SwappedPQ):
        pass

    assert {found.mistake for found in diagnoses(Both())} == {"DeltaInsideRoot", "SwappedPQ"}


@pytest.mark.parametrize("factor", [1 + 1e-13, 1 + 1e-10, 1.05, math.pi])
def test_an_unknown_mistake_is_not_given_a_name(factor):
    class Scaled(PlainShampoo):
        def update(self, param, direction):
            return factor * super().update(param, direction)

    assert {(found.mistake, found.explanation) for found in diagnoses(Scaled())} == {
        (None, NO_MATCH)
    }

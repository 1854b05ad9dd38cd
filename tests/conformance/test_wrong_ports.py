"""The suite fails every wrong port, for the right reason, and passes every right one."""

import functools
import math

import numpy as np
import pytest
from msgspec.structs import replace

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.checking.symptoms import NO_MATCH
from shampoo_ref.conformance.conventions.shared import NoCap, SummedFactors
from shampoo_ref.conformance.families.shampoo import mistakes
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.family import family_names, load_family
from shampoo_ref.conformance.generation.tolerances import make_vector
from shampoo_ref.conformance.vectors import load_vectors
from tests.support import unlisted_mistakes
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
    kind = getattr(mistake, "shows_in", "")
    vectors, patterns = (None, [f"*/{kind}/*"]) if kind else (load_vectors(family), ["*"])
    port = mistake()
    claims = replace(port.capabilities(), profiles=[profile])
    port.capabilities = lambda: claims
    report = check_port(port, vectors, patterns=patterns)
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
    class Summing(SummedFactors, PlainShampoo):
        pass

    (found,) = diagnoses(Summing())
    first = found.first
    assert (first.id, first.step, first.quantity) == ("adamw_shampoo/step/tall", 4, "factor0")
    assert found.explanation.startswith("It matches factors that are sums")


def test_a_mistake_is_recognised_through_other_rounding():
    class Theirs(mistakes.DoubledExponent, Svd):
        pass

    assert [found.mistake for found in diagnoses(Theirs(), ["float32"])] == ["DoubledExponent"]


def test_low_precision_is_recognised_by_its_size():
    class Rounding(Svd):
        def matmul(self, left, right):
            mantissas, exponents = np.frexp(left @ right)
            return np.ldexp(np.round(mantissas * 2048) / 2048, exponents)

    named = [found for found in diagnoses(Rounding()) if found.mistake]
    assert {found.mistake for found in named} == {"LessAccurate"}
    assert all("TF32" in found.explanation for found in named)


def test_two_separate_mistakes_get_two_diagnoses():
    class Both(mistakes.DeltaInsideRoot, mistakes.SwappedPQ):
        pass

    assert {found.mistake for found in diagnoses(Both())} == {"DeltaInsideRoot", "SwappedPQ"}


def test_a_mistake_and_a_convention_in_the_same_cases_are_both_named():
    class Both(mistakes.DoubledExponent, NoCap, PlainShampoo):
        pass

    assert {found.mistake for found in diagnoses(Both())} == {"DoubledExponent", "no_cap"}


@pytest.mark.parametrize("factor", [1 + 1e-10, 1.05, math.pi])
def test_an_unknown_mistake_gets_its_length_and_no_name(factor):
    class Scaled(PlainShampoo):
        def update(self, param, direction):
            return factor * super().update(param, direction)

    found = diagnoses(Scaled())
    assert {each.mistake for each in found} == {None}
    assert all(each.explanation.startswith(NO_MATCH) for each in found)
    assert all(f"{factor:.4g} times as long" in each.explanation for each in found)


def test_a_known_difference_is_named_beside_an_unknown_one():
    class Both(mistakes.DoubledExponent):
        def update(self, param, direction):
            return (1 + 0.02 * math.cos(self.k)) * super().update(param, direction)

    found = check_port(Both(), load_vectors("shampoo"), ["float64"], patterns=["shampoo/*"])
    named, unknown = sorted(found.diagnoses, key=lambda each: each.mistake is None)
    assert named.mistake == "DoubledExponent"
    assert named.explanation.startswith("In part, it matches exponent")
    assert unknown.explanation.startswith(NO_MATCH)


@functools.cache
def report_of(port):
    return check_port(port())


@pytest.mark.parametrize("port", unlisted_mistakes.UNLISTED)
def test_an_unlisted_wrong_port_fails_and_gets_no_name(port):
    report = report_of(port)
    assert report.verdict == "failed"
    assert {found.mistake for found in report.diagnoses} == {None}


@pytest.mark.parametrize(
    ("port", "shared"),
    [
        ("TileRemainderDropped", "only above size"),
        ("EightBitCounter", "only from step 257"),
        ("BlocksIgnoreP", "only with block_size"),
        ("StateSharedByShape", "only with several_parameters"),
        ("DecayReadOnce", "only with schedules"),
    ],
)
def test_the_diagnosis_says_what_the_failures_share(port, shared):
    assert shared in report_of(getattr(unlisted_mistakes, port)).diagnoses[0].explanation


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda x: x.T.reshape(x.shape), "TransposedOutput"),
        (np.vectorize(lambda x: float(f"{x:.6g}")), "TooFewDigits"),
    ],
)
def test_a_fault_in_the_output_is_named(change, name):
    class Printing(PlainShampoo):
        def answer(self, case, profile):
            steps = super().answer(case, profile)
            return [{key: change(np.asarray(x)) for key, x in step.items()} for step in steps]

    assert {found.mistake for found in diagnoses(Printing())} == {name}

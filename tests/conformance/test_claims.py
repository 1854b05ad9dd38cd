"""No claim passes untested."""

import pytest
from msgspec.structs import replace

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.port import Capabilities

BASIC = ["lr", "eps"]


def claiming(algorithms, plain=PlainShampoo, ignored=(), **claims):
    class Claiming(plain):
        def capabilities(self):
            return Capabilities(name="mine", algorithms=algorithms, **claims)

        def answer(self, case, profile):
            options = {name: x for name, x in case.options.items() if name not in ignored}
            return super().answer(replace(case, options=options), profile)

    return check_port(Claiming())


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ({"algorithms": {"shampu": None}}, "algorithm 'shampu'. Did you mean 'shampoo'?"),
        ({"algorithms": {"shampoo": ["blocksize"]}}, "Did you mean 'block_size'?"),
        ({"algorithms": {"shampoo": ["graft=adamm"]}}, "Did you mean 'graft=adam'?"),
        ({"algorithms": {"shampoo": None}, "conventions": {"relative": True}}, "'relative_eps'?"),
    ],
)
def test_an_unknown_claim_is_refused(claims, message):
    report = claiming(**claims)
    assert (report.verdict, report.results) == ("failed", [])
    assert message in report.message


@pytest.mark.parametrize("option", ["merge", "max_dim", "refresh_every", "exponents"])
def test_an_option_that_is_claimed_and_ignored_fails(option):
    report = claiming({"shampoo": [*BASIC, option]}, ignored=[option], profiles=["float32"])
    assert report.verdict == "failed"
    assert [found.mistake for found in report.diagnoses if "gnored" not in found.mistake] == []


def test_a_claim_that_decides_no_case_is_listed_without_failing():
    """`start_step` needs a graft, and `merge` of a vector does nothing."""
    report = claiming({"shampoo": [*BASIC, "start_step", "merge", "weight_decay"]}, orders=[1])
    assert report.verdict == "passed"
    assert {"shampoo: start_step", "shampoo: merge"} <= set(report.untested)
    (covered,) = report.coverage
    assert covered.options == [*BASIC, "weight_decay"]


def test_a_soap_whose_refresh_raises_fails():
    class Broken(PlainRelatives):
        def refresh_bases(self):
            raise NotImplementedError

    assert claiming({"soap": ["lr", "betas"]}, Broken).verdict == "failed"


def test_a_declared_convention_is_required():
    report = claiming({"shampoo": [*BASIC, "weight_decay"]}, conventions={"decay_after_step": True})
    assert report.verdict == "failed"
    assert report.conventions == {"decay_after_step": True}


@pytest.mark.parametrize("declared", [{}, {"norm_eps_added": 1e-8, "summed_momentum": True}])
def test_a_summed_momentum_beside_an_eps_is_named(declared):
    class Jordan(PlainRelatives):
        def unit(self, matrix):
            return matrix / (self.norm(matrix) + 1e-7 * (1 - self.betas()[0]))

    report = claiming({"muon": ["lr", "betas", "nesterov"]}, Jordan, conventions=declared)
    assert all('"norm_eps_added": 1e-7' in found.explanation for found in report.diagnoses)
    assert declared or '"summed_momentum": true' in report.diagnoses[0].explanation
    assert report.verdict == "failed"

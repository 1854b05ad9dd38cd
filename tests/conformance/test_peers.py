"""The verdicts that docs/peers.md gives."""

import sys

import pytest
from msgspec.structs import replace

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.ports import peers


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("pytorch-optimizer", set()),
        ("torch-muon", set()),
        ("optax-muon", set()),
        ("pytorch-optimizer-soap", set()),
        ("meta", {"trajectory/graft-default-eps", "pairwise/7x4-be2a0c48"}),
        *((f"{name}-muon", set()) for name in ("timm", "jordan", "keras", "nvidia")),
        ("google", set()),
    ],
)
def test_a_peer_passes_on_what_it_implements(name, failures):
    report = check_port(peers.open_peer(name))
    if report.verdict == "not run" and not name.startswith(("pytorch", "torch", "optax")):
        pytest.skip(report.message)
    assert {r.id.partition("/")[2] for r in report.results if r.verdict == "failed"} == failures
    assert sum(result.verdict == "passed" for result in report.results) >= 8


def misread(name, change):
    """A peer whose caller passes some options wrongly."""
    port = peers.open_peer(name)
    answer = port.answer
    port.answer = lambda case, profile: answer(
        replace(case, options=case.options | change(case.options)), profile
    )
    return port


def other_momentum(options):
    return {"betas": [0.625, options.get("betas", [0.95])[-1]]}


@pytest.mark.parametrize(
    ("name", "change", "mistake"),
    [
        *(
            (name, change, mistake)
            for name in ("torch-muon", "optax-muon")
            for change, mistake in [
                (lambda _: {"nesterov": False}, "Fixed:nesterov"),
                (lambda _: {"scale": "adamw"}, "Fixed:scale"),
                (other_momentum, "WrongMomentum"),
            ]
        ),
        ("pytorch-optimizer-soap", other_momentum, "WrongMomentum"),
    ],
)
def test_a_peer_with_a_wrong_setting_is_rightly_named(name, change, mistake):
    report = check_port(misread(name, change), patterns=["*/trajectory/*", "*/pairwise/*"])
    assert [found.mistake for found in report.diagnoses] == [mistake]


@pytest.mark.parametrize(
    ("name", "convention", "declaration"),
    [
        ("torch-muon", "norm_eps_clamped", '"norm_eps_clamped": 1e-7'),
        ("optax-muon", "split_bias_correction", '"split_bias_correction": true'),
        ("pytorch-optimizer-soap", "decay_after_step", '"decay_after_step": true'),
    ],
)
def test_an_undeclared_convention_fails_with_the_line_to_add(name, convention, declaration):
    port = peers.open_peer(name)
    claims = port.capabilities()
    rest = {other: value for other, value in claims.conventions.items() if other != convention}
    port.capabilities = lambda: replace(claims, conventions=rest)
    (found,) = check_port(port, patterns=["*/trajectory/*", "*/pairwise/*", "*/faint/*"]).diagnoses
    assert declaration in found.explanation


def test_a_bfloat16_muon_that_claims_float32_is_told_of_its_profile():
    port = peers.open_peer("torch-muon")
    claims = replace(port.capabilities(), profiles=["float32"])
    port.capabilities = lambda: claims
    (found,) = check_port(port, patterns=["*/pairwise/*"]).diagnoses
    assert 'the profile "bfloat16"' in found.explanation


def test_torch_optimizer_fails_on_its_exponent(capsys):
    assert main(["check", "--peer", "torch-optimizer"]) == 1
    assert "exponent" in capsys.readouterr().out


def test_a_missing_peer_is_no_pass(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed_shampoo", None)
    monkeypatch.delitem(sys.modules, "shampoo_ref.conformance.ports.peers.meta", raising=False)
    assert main(["check", "--peer", "meta"]) != 0
    assert "importable" in "".join(capsys.readouterr())

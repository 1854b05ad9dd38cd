"""The verdicts that docs/peers.md gives."""

import sys

import pytest

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.ports import peers


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("pytorch-optimizer", set()),
        ("meta", {("adamw_shampoo/trajectory/graft-default-eps", "float64")}),
        ("google", set()),
    ],
)
def test_a_peer_passes_on_what_it_implements(name, failures):
    report = check_port(peers.open_peer(name))
    if report.verdict == "not run" and name in ("meta", "google"):
        pytest.skip(report.message)
    assert {(r.id, r.profile) for r in report.results if r.verdict == "failed"} == failures
    assert sum(result.verdict == "passed" for result in report.results) >= 10


def test_torch_optimizer_fails_on_its_exponent(capsys):
    assert main(["check", "--peer", "torch-optimizer"]) == 1
    assert "exponent" in capsys.readouterr().out


def test_a_missing_peer_is_no_pass(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "distributed_shampoo", None)
    monkeypatch.delitem(sys.modules, "shampoo_ref.conformance.ports.peers.meta", raising=False)
    assert main(["check", "--peer", "meta"]) != 0
    assert "importable" in "".join(capsys.readouterr())

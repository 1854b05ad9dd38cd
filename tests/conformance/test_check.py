"""The runner's verdicts, and the check command as users run it."""

import io
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from rich.console import Console

from shampoo_ref.conformance.checking.results import Report
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.families.shampoo.mistakes import LowRidgeFloor
from shampoo_ref.conformance.families.shampoo.option_mistakes import NoQuietRule
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.port import Capabilities, NotCovered, PortStopped
from shampoo_ref.conformance.reports import terminal
from shampoo_ref.conformance.vectors import load_vectors
from shampoo_ref.linalg import roots

ONE_CASE = ["--case", "shampoo/trajectory/tall", "--profile", "float64"]
TALL = [vector for vector in load_vectors() if vector.case.id == "shampoo/trajectory/tall"]


def claiming(**claims):
    port = PlainShampoo()
    port.capabilities = lambda: Capabilities(name="partial", **claims)
    return port


def answering(change):
    port = PlainShampoo()
    port.answer = lambda case, profile: change(PlainShampoo().answer(case, profile))
    return port


def raising(error):
    def change(outputs):
        raise error

    return answering(change)


def each_update(change):
    return answering(lambda outputs: [{"update": change(step["update"])} for step in outputs])


def test_what_a_port_does_not_claim_is_not_covered():
    options = ["lr", "betas", "eps", "graft=adam"]
    report = check_port(claiming(algorithms={"adamw_shampoo": options}, orders=[2]))
    assert report.verdict == "passed"
    found = {(r.id, r.profile): r.message or r.verdict for r in report.results}
    for name, outcome in {
        "adamw_shampoo/trajectory/graft-adam": "passed",
        "adamw_shampoo/trajectory/graft-sgd": "option graft=sgd",
        "adamw_shampoo/trajectory/p-3": "option p",
        "adamw_shampoo/trajectory/vector": "order 1",
        "adamw_shampoo/trajectory/ridge-rule-raised": "raised_ridge_rule",
        "adamw_shampoo/step/tall": "tier step",
        "shampoo/trajectory/tall": "algorithm shampoo",
    }.items():
        assert found[name, "float64"] == outcome
    assert found["adamw_shampoo/trajectory/tall", "float32"] == "profile float32"


@pytest.mark.parametrize("port", [claiming(algorithms={"muon": None}), raising(NotCovered("no"))])
def test_a_run_with_no_case_checked_fails(port):
    report = check_port(port, TALL)
    assert (report.verdict, report.message) == ("failed", "no case was checked")


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        (each_update(lambda update: update * np.nan), "step 1 holds NaN or inf"),
        (each_update(np.transpose), "has shape (3, 5); expected (5, 3)"),
        (each_update(lambda update: update + 0j), "holds complex128"),
        (each_update(lambda update: update * 0 + 1e308), "off by inf"),
        (answering(lambda outputs: outputs[1:]), "answered 3 steps; expected 4"),
        (answering(lambda outputs: [{} for _ in outputs]), "step 1 has no update"),
        (raising(KeyError("lr")), "KeyError: 'lr'"),
    ],
)
def test_a_bad_answer_fails_and_names_the_cause(port, cause):
    report = check_port(port, TALL, ["float64"])
    assert report.verdict == "failed"
    assert cause in report.diagnoses[0].first.message
    assert msgspec.json.decode(msgspec.json.encode(report), type=type(report)) == report


def test_a_stopped_port_is_asked_no_more():
    report = check_port(raising(PortStopped("it hung")), TALL)
    assert [result.message for result in report.results] == ["it hung"]
    assert "2 cases were not asked" in report.message


def test_a_ports_text_stays_text_in_the_terminal():
    port = check_port(raising(ValueError("[/bold] \x1b[2J :smile:")), TALL)
    console = Console(file=io.StringIO(), width=200)
    terminal.show([port], console)
    assert r"[/bold] \x1b[2J :smile:" in console.file.getvalue()


def test_with_no_extra_numpy_passes_and_the_rest_are_not_run():
    script = """
import sys
for name in "torch jax optax cupy sklearn scipy matplotlib pytest".split():
    sys.modules[name] = None
from shampoo_ref.conformance.cli import main
sys.exit(main(["check", "--json"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    report = msgspec.json.decode(done.stdout, type=Report)
    verdicts = {port.name: port.verdict for port in report.ports}
    assert verdicts == {"numpy": "passed"} | dict.fromkeys(["torch", "jax", "cupy"], "not run")
    assert 'pip install "shampoo-ref[jax]"' in report.ports[2].message


@pytest.mark.parametrize("backend", ["numpy", "torch", "jax", "cupy"])
def test_asking_for_what_cannot_run_fails(backend, capsys):
    assert main(["check", "--backend", backend, "--device", "cuda:99", *ONE_CASE]) == 1
    shown = capsys.readouterr().out
    assert "not run" in shown
    assert "passed" not in shown


def test_a_fault_in_the_core_fails_and_is_diagnosed(monkeypatch, capsys):
    monkeypatch.setattr(roots, "ridge", lambda backend, norm, eps, relative: 2 * eps)
    assert main(["check", "--backend", "numpy", *ONE_CASE]) == 1
    assert "It matches ε added twice" in capsys.readouterr().out


def test_all_three_reports(tmp_path, capsys):
    files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
    assert main(["check", "--backend", "numpy", *ONE_CASE, *files]) == 0
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if "float64" in line]
    (result,) = (
        msgspec.json.decode((tmp_path / "r.json").read_bytes(), type=Report).ports[0].results
    )
    numbers = [f"{result.error:.1e}", f"{result.tolerance:.0e}"]
    assert row == ["numpy", "shampoo", "float64", "1", *numbers, "passed"]
    assert result.id in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--case", "nothing"], "no case matches 'nothing'"),
        (["--case", "*/real/*"], "need --thorough"),
        (["--world-size", "0"], "at least 1"),
        (["--html", "no/such/folder/r.html"], "its folder does not exist"),
        (["--json", "."], "it is a folder"),
        (["--port", "true", "--timeout", "0"], "time limit"),
        (["--port", "true", "--device", "cuda"], "only to --backend"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
@pytest.mark.parametrize("arguments", [["check", "--peer", "torch-optimizer"], ["reproduce", "-h"]])
def test_output_that_is_not_utf8_is_no_error(arguments, encoding):
    command = [sys.executable, "-m", "shampoo_ref.conformance", *arguments]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run(command, env=environment, capture_output=True, encoding=encoding)
    assert "UnicodeEncodeError" not in done.stderr
    assert ("It matches" if "check" in arguments else "usage") in done.stdout


def test_a_port_of_the_rules_of_version_1_still_passes():
    class Released(LowRidgeFloor, NoQuietRule):
        def capabilities(self):
            return msgspec.structs.replace(
                super().capabilities(), rules=["ridge_rule", "rank_rule"]
            )

    report = check_port(Released(), load_vectors("shampoo"))
    assert report.verdict == "passed"
    assert any(
        r.id.endswith("ridge-rule-float32") and r.verdict == "passed" for r in report.results
    )

"""The pytest integration, the wrappers, and the porting guide's examples."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from shampoo_ref.adapters.jax import shampoo
from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.testing import NumPyPort, OptaxPort, conformance_test
from shampoo_ref.conformance.vectors import load_vectors

GUIDE = (Path(__file__).parents[2] / "docs" / "porting.md").read_text("utf-8")
CLAIMS = {"algorithms": {"shampoo": ["lr", "eps"]}, "orders": [2]}
TALL = "shampoo/trajectory/tall"


def guide_block(containing):
    blocks = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    return next(block for block in blocks if containing in block)


def vectors(identifier):
    return [vector for vector in load_vectors("shampoo") if vector.case.id == identifier]


@pytest.fixture
def run_pytest(tmp_path, capsys):
    def run(source, *flags):
        (tmp_path / "pytest.ini").touch()
        file = tmp_path / f"test_{tmp_path.name}.py"
        file.write_text(source, "utf-8")
        status = pytest.main(
            [str(file), "-qrsxf", "--import-mode=importlib", "-pno:timeout", *flags]
        )
        return status, capsys.readouterr().out

    return run


def plain_sgd(algorithms, expected_failures=()):
    return f"""
import torch
from shampoo_ref.conformance.testing import TorchPort, conformance_test
port = TorchPort(lambda params, case: torch.optim.SGD(params, 0.5), algorithms={algorithms!r})
test_port = conformance_test(port, expected_failures={expected_failures!r})
"""


def test_the_guides_port_passes_and_its_slip_is_diagnosed(tmp_path, capsys):
    file = tmp_path / "port.py"
    command = ["check", "--port", f'"{sys.executable}" "{file}"', "--timeout", "60"]
    file.write_text(guide_block("sys.stdin"), "utf-8")
    assert main(command) == 0
    file.write_text(guide_block("sys.stdin").replace("-0.25", "-0.5"), "utf-8")
    assert main(command) == 1
    assert "exponent" in capsys.readouterr().out


def test_the_guides_test_file_passes(run_pytest):
    status, text = run_pytest(guide_block("TorchPort("))
    assert status == 0, text
    assert re.search(r"\d\d+ passed, 2 xfailed", text)


def test_a_failure_says_where_and_why(run_pytest):
    source = guide_block("TorchPort(").replace("weight_decouple=True", "weight_decouple=False")
    status, text = run_pytest(source, "-k", "weight-decay and float64")
    assert status == 1
    assert "the update of step 1 is off" in text
    assert "It matches" in text


def test_an_expected_failure_that_passes_is_a_failure(run_pytest):
    source = plain_sgd(CLAIMS["algorithms"], ["shampoo/*"])
    status, text = run_pytest(source, "-k", "tall or zero")
    assert status == 1
    assert "XPASS(strict)" in text
    assert "XFAIL" in text


@pytest.mark.parametrize(
    ("algorithms", "cause"),
    [({"shampoo": []}, "no case was checked"), ({"champoo": None}, "Did you mean 'shampoo'?")],
)
def test_a_port_that_covers_nothing_fails(run_pytest, algorithms, cause):
    status, text = run_pytest(plain_sgd(algorithms))
    assert status == 1
    assert cause in text


def test_an_expected_failure_must_name_a_case():
    with pytest.raises(ValueError, match="'tal' names no case"):
        conformance_test(NumPyPort(list, **CLAIMS), expected_failures=[TALL, "tal"])


def test_an_optax_transformation_is_checked_in_float64_and_float32():
    def build(case):
        return shampoo(case.options["lr"], eps=case.options["eps"])

    port = OptaxPort(build, profiles=["float64", "mixed"], **CLAIMS)
    assert [r.verdict for r in check_port(port, vectors(TALL)).results].count("passed") == 2


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        (lambda param, gradients, case: [param[0]] * len(gradients), "shape"),
        (lambda param, gradients, case: [param * np.nan] * len(gradients), "NaN"),
        (lambda param, gradients, case: [param], "step"),
        (lambda param, gradients, case: case.options["momentum"], "KeyError: 'momentum'"),
    ],
)
def test_a_broken_function_fails_with_its_cause(train, cause):
    report = check_port(NumPyPort(train, **CLAIMS), vectors(TALL))
    assert report.verdict == "failed"
    assert cause in report.results[0].message


def test_a_function_may_update_its_parameter_in_place():
    def decay(param, gradients, case):
        for _ in gradients:
            param *= 1 - case.options["lr"] * case.options["weight_decay"]
            yield param

    port = NumPyPort(decay, algorithms={"shampoo": None})
    assert check_port(port, vectors("shampoo/trajectory/zero-decay")).verdict == "passed"

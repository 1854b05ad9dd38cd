"""The JavaScript port, which follows the specification and shares no code with the library."""

import shutil
from pathlib import Path

import pytest

from shampoo_ref.conformance.checking.runner import check_port
from shampoo_ref.conformance.ports.protocol import SubprocessPort
from shampoo_ref.conformance.vectors import load_vectors

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")

FOLDER = Path(__file__).parents[2] / "examples" / "port"
FEATURES = ["*/resume/*", "*/intervals/*", "*/narrow/*"]


def check(folder):
    with SubprocessPort(f'node "{folder / "port.mjs"}"', timeout=60) as port:
        return check_port(port, load_vectors("shampoo"))


def test_it_passes_every_float64_case():
    report = check(FOLDER)
    assert report.verdict == "passed", report.diagnoses or report.message
    assert {r.verdict for r in report.results if r.profile == "float64"} == {"passed"}
    assert {r.verdict for r in report.results if r.profile != "float64"} == {"not covered"}


def test_it_passes_the_small_generated_cases():
    with SubprocessPort(f'node "{FOLDER / "port.mjs"}"', timeout=60) as port:
        report = check_port(port, patterns=["*/pairwise/*", "*/model/*", "*/long/*", *FEATURES])
    assert {result.verdict for result in report.results} == {"passed"}


def test_a_slip_in_it_is_diagnosed(tmp_path):
    source = shutil.copytree(FOLDER, tmp_path / "port") / "optimizers.mjs"
    text = source.read_text("utf-8")
    source.write_text(text.replace("-o.lr * o.weight_decay", "-o.weight_decay"), "utf-8")
    report = check(source.parent)
    assert report.verdict == "failed"
    assert all("decay" in diagnosis.mistake.lower() for diagnosis in report.diagnoses)

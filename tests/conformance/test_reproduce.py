"""`shampoo-ref reproduce`, its verdicts, and the problems that it runs."""

import json
import sys

import numpy as np
import pytest
import torch

from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.conformance.claims import nuclear
from shampoo_ref.conformance.claims.findings import Attempt, Verdict
from shampoo_ref.conformance.claims.problems import Bowls
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.cli.commands.reproduce import EXPERIMENTS


def read_verdicts(folder):
    return json.loads((folder / "verdicts.json").read_text(encoding="utf-8"))["verdicts"]


def test_the_quick_run(tmp_path, capsys):
    out = tmp_path / "new" / "[bold]folder"
    assert main(["reproduce", "--quick", "--out", str(out)]) == 0
    for name in EXPERIMENTS:
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        panels = json.loads((out / f"{name}.json").read_text(encoding="utf-8"))["panels"]
        assert all(len(s["x"]) == len(s["y"]) > 2 for panel in panels for s in panel["series"])
    verdicts = read_verdicts(out)
    assert {verdict["experiment"] for verdict in verdicts} == set(EXPERIMENTS)
    for verdict in verdicts:
        wanted = "not reproduced" if verdict["experiment"] == "nuclear" else "reproduced"
        assert verdict["outcome"] == wanted, verdict
        controls = [trial["passed"] for trial in verdict["trials"] if trial["role"] == "control"]
        assert set(controls) == {False}, verdict
    assert "[bold]folder" in capsys.readouterr().out.replace("\n", "")


def test_a_faulty_optimizer_does_not_reproduce_the_claims(tmp_path, monkeypatch):
    monkeypatch.setattr(AdamWShampoo, "estimate", lambda self, step, factor: factor / 2)
    main(["reproduce", "--quick", "--only", "norms", "--format", "svg", "--out", str(tmp_path)])
    assert [verdict["outcome"] for verdict in read_verdicts(tmp_path)] == ["not reproduced"] * 2
    assert "<svg" in (tmp_path / "norms.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("subjects", "controls", "outcome"),
    [
        ([True, True], [False, False], "reproduced"),
        ([True, False], [False], "not reproduced"),
        ([True], [False, True], "inconclusive"),
        ([True], [], "inconclusive"),
        ([], [False], "inconclusive"),
    ],
)
def test_a_verdict_needs_a_failing_control(subjects, controls, outcome):
    trials = [Attempt("", "subject", {}, passed) for passed in subjects]
    trials += [Attempt("", "control", {}, passed) for passed in controls]
    assert Verdict("", "", trials).outcome == outcome


@pytest.mark.parametrize(("module", "name"), [("matplotlib",) * 2, ("sklearn", "scikit-learn")])
def test_a_missing_extra_is_named(module, name, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["reproduce", "--out", str(tmp_path)]) == 2
    assert f"needs {name}: pip install 'shampoo-ref[plots]'" in capsys.readouterr().err


def test_an_output_folder_that_is_a_file(tmp_path, capsys):
    (tmp_path / "notes").write_text("kept")
    assert main(["reproduce", "--out", str(tmp_path / "notes")]) == 2
    assert "cannot write to the folder" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "kept"


@pytest.mark.parametrize("convex", [True, False])
def test_the_bowls_have_the_constants_that_they_claim(convex):
    bowls = Bowls((3, 2), [convex])
    left, right, h, start = map(torch.tensor, (bowls.left, bowls.right, bowls.h, bowls.z_at_zero))

    def f(x):
        squares = (start + left @ x @ right.mT) ** 2
        return (h * (squares if convex else squares.log1p())).sum() / 2

    x = torch.tensor(np.random.default_rng(0).standard_normal(bowls.shape))
    assert f(0 * x).item() == pytest.approx(1)
    np.testing.assert_allclose(bowls.gradient(x.numpy()), torch.autograd.functional.jacobian(f, x))
    hessian = torch.autograd.functional.hessian(f, -left.mT @ start @ right).reshape(6, 6)
    assert np.linalg.norm(hessian, 2) == pytest.approx(1)
    at_start = torch.autograd.functional.hessian(f, 0 * x).reshape(6, 6)
    assert (np.linalg.eigvalsh(at_start)[0] > 0) == convex


def test_the_networks_gradients_match_autograd():
    rng, labels = np.random.default_rng(0), np.array([0, 2, 1, 2])
    images, *weights = (rng.standard_normal(shape) for shape in [(4, 5), (5, 6), (6, 6), (6, 3)])
    a, b, c = tensors = [torch.tensor(weight, requires_grad=True) for weight in weights]
    logits = ((torch.tensor(images) @ a).relu() @ b).relu() @ c
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    for found, tensor in zip(nuclear.gradients(weights, images, labels), tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=1e-12)

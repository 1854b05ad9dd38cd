"""Holding a port to a description. The ports here follow the formulas, written out."""

import json

import numpy as np
import pytest

from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.testing import NumPyPort, conformance_test
from shampoo_ref.conformance.vectors import read_file

DESCRIPTION = {
    "version": 1,
    "algorithm": "muon",
    "options": {"lr": 0.02, "betas": [0.9, 0.95]},
    "conventions": {"ratio_scale": True},
    "reach": {"shapes": [[6, 6], [9, 5], [5, 11]], "steps": 12},
}


def muon(param, gradients, least_ratio=0):
    momentum = 0
    for g in gradients:
        momentum = 0.9 * momentum + 0.1 * g
        y = 0.9 * momentum + 0.1 * g
        y = y / np.linalg.norm(y)
        for _ in range(5):
            gram = y @ y.T
            y = 3.4445 * y + (-4.775 * gram + 2.0315 * gram @ gram) @ y
        param = param - 0.02 * max(least_ratio, len(g) / g.shape[1]) ** 0.5 * y
        yield param


def muon_with_our_scale(param, gradients):
    yield from muon(param, gradients, least_ratio=1)


@pytest.fixture
def like(tmp_path):
    (path := tmp_path / "muon.json").write_text(json.dumps(DESCRIPTION), "utf-8")
    return str(path)


def test_an_optimizer_that_is_like_the_description_passes(like):
    assert main(["check", "--optimizer", f"{__name__}:muon", "--like", like]) == 0


def test_one_that_is_not_fails_and_the_difference_is_named(like, capsys):
    assert main(["check", "--optimizer", f"{__name__}:muon_with_our_scale", "--like", like]) == 1
    text = capsys.readouterr().out
    assert "muon/like/shapes-5x11" in text
    assert "It lacks ratio_scale" in text


def test_the_exported_cases_keep_the_settings_and_run_from_the_file(like, tmp_path):
    assert main(["export", str(tmp_path / "out"), "--like", like]) == 0
    file = read_file(path := tmp_path / "out/like.json")
    assert file.version == 3
    assert {vector.case.param.shape for vector in file.vectors} == {(6, 6), (9, 5), (5, 11)}
    assert all(vector.case.options == DESCRIPTION["options"] for vector in file.vectors)
    assert main(["check", "--optimizer", f"{__name__}:muon", f"--vectors={path}"]) == 0


def test_pytest_gets_a_test_for_each_of_its_cases(like):
    port = NumPyPort(lambda x, gradients, case: muon(x, gradients), algorithms={"muon": []})
    (mark,) = conformance_test(port, like=like).pytestmark
    tests = {each.id: each.values[0] for each in mark.args[1]}
    assert "muon/like/shapes-5x11-2-float64" in tests
    for run in tests.values():
        run()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "format version 2"),
        ({"algorithm": "lion"}, "algorithm must be one of"),
        ({"options": {"lr": -1}}, "lr must be"),
        ({"conventions": {"ratio": True}}, "Did you mean 'ratio_scale'"),
        ({"mistakes": ["Typo"]}, "unknown mistake 'Typo'"),
        ({"reach": {"shapes": [[4096, 4096]]}}, "too large"),
        ({"conventoins": {}}, "unknown field `conventoins`"),
    ],
)
def test_a_bad_description_is_refused_with_its_cause(tmp_path, capsys, change, cause):
    (path := tmp_path / "bad.json").write_text(json.dumps(DESCRIPTION | change), "utf-8")
    assert main(["export", str(tmp_path / "out"), "--like", str(path)]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--optimizer", "torch.optim:Muon"], "needs --like"),
        (["--like", "missing.json"], "cannot read a description from missing.json"),
        (["--like", "missing.json", "--seed", "1"], "not of --like"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *arguments])
    assert cause in capsys.readouterr().err

"""`check --seed N --budget SECONDS`."""

import itertools
import time

from msgspec.structs import replace

from shampoo_ref.conformance.checking import fuzzing
from shampoo_ref.conformance.checking.fuzzing import fuzz
from shampoo_ref.conformance.cli import main
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.ports import peers
from shampoo_ref.conformance.vectors import read_file


class Small(PlainShampoo):
    def capabilities(self):
        algorithms = {"shampoo": ["lr", "eps", "weight_decay"]}
        return replace(
            super().capabilities(), algorithms=algorithms, orders=[2], profiles=["float64"]
        )


class WrongAtLength11(Small):
    """No stored or generated case has an axis of that length."""

    def update(self, param, direction):
        return super().update(param, direction) * (1.1 if 11 in param.shape else 1)


def test_a_seed_fixes_the_cases():
    def ids(seed):
        trials = list(itertools.islice(fuzz(Small(), seed, 600, ["float64"]), 3))
        assert [trial.result.verdict for trial in trials] == ["passed"] * 3
        return [trial.result.id for trial in trials]

    assert ids(1) == ids(1) != ids(2)


def test_the_oracle_stops_when_the_time_is_up(monkeypatch):
    """The clock moves on by a second whenever it is read, as it is on each step."""
    clock = itertools.count()
    monkeypatch.setattr(time, "monotonic", clock.__next__)
    assert list(fuzz(Small(), 1, 5, ["float64"])) == []
    assert next(clock) <= 7


def test_the_usual_results_are_printed_first(monkeypatch, capsys):
    def fuzz(*arguments):
        assert "Reach: " in capsys.readouterr().out
        return []

    monkeypatch.setattr(fuzzing, "fuzz", fuzz)
    assert main(["check", "--backend=numpy", "--case=muon/trajectory/*", "--budget=1"]) == 0
    assert capsys.readouterr().out == "numpy: no fresh case fitted in the time\n"


def test_a_failure_is_shrunk_and_saved_and_runs_again(tmp_path, monkeypatch, capsys):
    def check(port, *arguments):
        monkeypatch.setattr(peers, "open_peer", lambda _: port)
        return main(["check", "--peer=meta", *arguments])

    monkeypatch.chdir(tmp_path)
    assert check(WrongAtLength11(), "--seed=1", "--budget=200") == 1
    (path,) = tmp_path.iterdir()
    assert f"--vectors {path.name}" in capsys.readouterr().err
    (vector,) = read_file(path).vectors
    assert (sorted(vector.case.param.shape), len(vector.case.gradients)) == ([1, 11], 1)
    assert vector.case.options.keys() == {"lr", "eps"}
    assert check(WrongAtLength11(), f"--vectors={path}") == 1
    assert check(Small(), f"--vectors={path}") == 0

"""The training comparison's method, on losses whose answers are known."""

import math

import pytest
import torch

from benchmarks.training import protocol, report, runs
from benchmarks.training.__main__ import main
from benchmarks.training.contenders import BASELINE, CONTENDERS, SCALES
from benchmarks.training.runs import Results, Run
from benchmarks.training.tasks import CHARACTERS, CONTEXT, TASKS, Task, Transformer

START = CONTENDERS[BASELINE].start


@pytest.fixture
def toy(monkeypatch):
    """A task whose label is its largest input."""
    inputs = torch.randn(3, 200, 4, generator=torch.Generator().manual_seed(0))
    splits = {n: (x, x.argmax(1)) for n, x in zip(("train", "tune", "test"), inputs, strict=True)}
    task = Task(lambda: torch.nn.Linear(4, 4), lambda: splits, 50, 20, output="weight")
    monkeypatch.setitem(TASKS, "toy", task)
    return Run("toy", BASELINE, START | {"lr": 0.32}, 20, 0, "test")


def test_schedule_fits_the_run():
    factors = [runs.lr_factor(step, steps=6, warmup=0.3) for step in range(7)]
    assert factors == pytest.approx([1 / 2, 4 / 4, 4 / 5, 3 / 5, 2 / 5, 1 / 5, 0])


def test_search_finds_the_bottom_of_a_bowl():
    def bowl(settings):
        return math.log(settings["lr"] / 0.04) ** 2 + (settings["beta1"] - 0.8) ** 2

    best, trials = protocol.search(bowl, START)
    assert best == START | {"lr": 0.04, "beta1": 0.8}
    assert min(trials) == 0


def test_search_stops_at_its_budget():
    falling = iter(range(0, -100, -1))
    _, trials = protocol.search(lambda _: next(falling), START)
    assert len(trials) == protocol.TRIALS


def test_every_search_starts_on_the_scales():
    for contender in CONTENDERS.values():
        assert all(value in SCALES[name] for name, value in contender.start.items())


@pytest.mark.parametrize(("needed", "found"), [(1, 25), (250, 250), (251, 275), (501, None)])
def test_fewest_steps_rounds_up(needed, found):
    assert protocol.fewest_steps(lambda steps: steps >= needed, 500) == found


def test_tuning_and_reporting_share_no_split_or_seed():
    asked = []

    def loss(run):
        asked.append(run)
        return 1 / (run.steps * {BASELINE: 1, "SOAP": 4, "Muon": 0.5}[run.optimizer])

    outcomes = protocol.compare(loss, "text", ["SOAP", "Muon"])
    assert [outcome.steps for outcome in outcomes.values()] == [500, 125, None]
    used = {(run.split, run.seed) for run in asked}
    assert used == {("tune", 0), ("test", 1), ("test", 2), ("test", 3)}
    table = report.steps_table({"text": outcomes})
    assert "| text | SOAP | 125 | 0.25 |" in table
    assert "| text | Muon | over 500 |" in table


@pytest.mark.parametrize("name", CONTENDERS)
def test_each_contender_learns_and_repeats(toy, name):
    run = toy._replace(optimizer=name, settings=CONTENDERS[name].start | {"lr": 0.32})
    assert runs.final_loss(run) == runs.final_loss(run) < math.log(4) / 2


def test_time_table_reruns_the_matching_run(toy):
    outcome = protocol.Outcome(toy.settings, [], {}, toy.steps)
    row = report.time_table({"toy": {BASELINE: outcome}}).splitlines()[2]
    assert row.endswith(f"| {runs.final_loss(toy._replace(seed=1)):.3f} |")


@pytest.mark.parametrize("loss", [0.25, math.inf])
def test_results_resume(tmp_path, monkeypatch, toy, loss):
    monkeypatch.setattr(runs, "final_loss", lambda run: loss)
    assert Results(tmp_path / "runs").loss(toy) == loss
    monkeypatch.setattr(runs, "final_loss", lambda run: 7)
    assert Results(tmp_path / "runs").loss(toy) == loss
    assert Results(tmp_path / "runs").loss(toy._replace(seed=1)) == 7


@pytest.mark.parametrize("line", ['{"version": 1, "ta', '{"version": 2, "loss": 1}', "[]"])
def test_damaged_results_are_named(tmp_path, line):
    (tmp_path / "runs").write_text(line)
    with pytest.raises(SystemExit, match="line 1, is not a result"):
        Results(tmp_path / "runs")


def test_transformer_cannot_see_what_it_predicts():
    torch.manual_seed(0)
    text = torch.randint(CHARACTERS - 1, (1, CONTEXT)).repeat(2, 1)
    text[1, 10] += 1
    first, second = Transformer()(text)
    torch.testing.assert_close(first[:10], second[:10])
    assert not torch.allclose(first[10], second[10])


def test_page_shows_the_recorded_runs(tmp_path, monkeypatch, capsys, pytestconfig):
    monkeypatch.setattr(runs, "final_loss", lambda run: pytest.fail(f"not recorded: {run}"))
    main(["steps", "--plot", str(tmp_path / "plot.png")])
    print()
    main(["swap"])
    page = (pytestconfig.rootpath / "docs/training.md").read_text(encoding="utf-8")
    for table in capsys.readouterr().out.split("\n\n"):
        assert table.strip() in page
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

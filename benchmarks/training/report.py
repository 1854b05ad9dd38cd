"""The comparison as Markdown tables and a plot."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.training.contenders import BASELINE, SCALES
from benchmarks.training.protocol import SEEDS, Outcome
from benchmarks.training.runs import Run, evaluate, train

Outcomes = Mapping[str, Mapping[str, Outcome]]  # By task, then by optimizer.


def steps_table(outcomes: Outcomes) -> str:
    rows = []
    for task, name, outcome in _each(outcomes):
        longest, steps = outcomes[task][BASELINE].steps, outcome.steps
        cells = [steps, f"{steps / longest:.2f}"] if steps else [f"over {longest}", "over 1"]
        losses = outcome.losses[steps or longest], outcome.losses[longest // 2]
        rows.append([task, name, *cells, *map(_spread, losses)])
    header = "task", "optimizer", "steps", "× AdamW's", "test loss", "in half of AdamW's steps"
    return markdown(header, rows)


def settings_table(outcomes: Outcomes) -> str:
    rows = []
    for task, name, (settings, trials, *_) in _each(outcomes):
        values = [f"{settings[key]:.3g}" if key in settings else "" for key in SCALES]
        rows.append([task, name, len(trials), *values])
    return markdown(["task", "optimizer", "trials", *SCALES], rows)


def time_table(outcomes: Outcomes) -> str:
    """Train each matching run again, with the first seed."""
    rows, seconds = [], {}
    for task, name, outcome in _each(outcomes):
        if outcome.steps:
            run = Run(task, name, outcome.settings, outcome.steps, SEEDS[0], "test")
            train(run._replace(steps=5))  # The first steps load libraries.
            model, seconds[name] = train(run)
            taken = seconds[name]
            figures = 1000 * taken / run.steps, taken, taken / seconds[BASELINE]
            cells = [f"{figure:.2f}" for figure in figures]
            rows.append([task, name, run.steps, *cells, f"{evaluate(run, model):.3f}"])
    header = "task", "optimizer", "steps", "ms a step", "seconds", "× AdamW's", "test loss"
    return markdown(header, rows)


def plot(outcomes: Outcomes, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    columns = figure.subplots(2, len(outcomes), squeeze=False, height_ratios=(3, 2)).T
    for (upper, lower), (task, by_name) in zip(columns, outcomes.items(), strict=True):
        _plot_lengths(upper, by_name)
        upper.set_title(f"{task}: each point is {len(SEEDS)} complete runs")
        for outcome in by_name.values():
            best = list(itertools.accumulate(outcome.trials, min))
            lower.step(range(1, len(best) + 1), best, where="post")
        lower.set(xlabel="tuning trial", ylabel="best loss so far, tuning split")
    columns[0][0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _plot_lengths(axes: Axes, by_name: Mapping[str, Outcome]) -> None:
    for name, outcome in by_name.items():
        steps, losses = list(outcome.losses), outcome.losses.values()
        axes.plot(steps, list(map(statistics.fmean, losses)), "o-", label=name)
        axes.fill_between(steps, list(map(min, losses)), list(map(max, losses)), alpha=0.15)
    target = statistics.fmean(by_name[BASELINE].losses[by_name[BASELINE].steps])
    axes.axhline(target, color="black", linestyle=":", label="target")
    axes.set(xlabel="steps in the run", ylabel="final test loss: mean and range")


def _each(outcomes: Outcomes) -> Iterator[tuple[str, str, Outcome]]:
    return ((task, *item) for task, by_name in outcomes.items() for item in by_name.items())


def _spread(losses: list[float]) -> str:
    return f"{statistics.fmean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})"


def markdown(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (names, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(names), *lines[1:]])

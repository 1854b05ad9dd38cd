"""Tune on one split, then find on another the shortest run that matches tuned AdamW."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.training.contenders import BASELINE, CONTENDERS, SCALES, Settings
from benchmarks.training.runs import Run
from benchmarks.training.tasks import TASKS

TRIALS = 16
TUNING_SEED = 0
SEEDS = (1, 2, 3)
RUNGS = 20  # Run lengths are multiples of this fraction of AdamW's.


class Outcome(NamedTuple):
    """`losses` has each seed's test loss by run length. `steps` is None if no run matched."""

    settings: Settings
    trials: list[float]
    losses: dict[int, list[float]]
    steps: int | None


def search(loss: Callable[[Settings], float], start: Settings) -> tuple[Settings, list[float]]:
    """Coordinate descent: the best settings, and the loss of each of up to `TRIALS` trials."""
    tried: dict[tuple[float, ...], float] = {}

    def score(settings: Settings) -> float:
        key = tuple(settings.values())
        if key not in tried and len(tried) < TRIALS:
            tried[key] = loss(settings)
        return tried.get(key, math.inf)

    best, previous = start, None
    while best != previous:
        previous = best
        for name in filter(start.__contains__, SCALES):
            for direction in (1, -1):
                for candidate in _along(best, name, direction):
                    if score(best) <= score(candidate):
                        break
                    best = candidate
    return best, list(tried.values())


def _along(settings: Settings, name: str, direction: int) -> Iterator[Settings]:
    scale = SCALES[name][::direction]
    return (settings | {name: value} for value in scale[scale.index(settings[name]) + 1 :])


def fewest_steps(matches: Callable[[int], bool], longest: int) -> int | None:
    """Bisect the run lengths. The result is one that was run, and the next shorter one failed."""
    failed, matched = 0, RUNGS + 1
    while matched - failed > 1:
        rung = (failed + matched) // 2
        failed, matched = (failed, rung) if matches(longest * rung // RUNGS) else (rung, matched)
    return longest * matched // RUNGS if matched <= RUNGS else None


def compare(loss: Callable[[Run], float], task: str, names: list[str]) -> dict[str, Outcome]:
    """AdamW's outcome, then that of each of `names`."""
    baseline = _measure(loss, task, BASELINE, target=None)
    target = statistics.fmean(baseline.losses[TASKS[task].steps])
    others = {name: _measure(loss, task, name, target) for name in names if name != BASELINE}
    return {BASELINE: baseline} | others


def _measure(loss: Callable[[Run], float], task: str, name: str, target: float | None) -> Outcome:
    longest = TASKS[task].steps
    run = functools.partial(Run, task, name)
    # Each is tuned near the length at which it is judged, which gives AdamW twice the steps.
    tuning_steps = longest if target is None else longest // 2
    settings, trials = search(
        lambda trial: loss(run(trial, tuning_steps, TUNING_SEED, "tune")), CONTENDERS[name].start
    )
    losses: dict[int, list[float]] = {}

    def mean_loss(steps: int) -> float:
        losses[steps] = [loss(run(settings, steps, seed, "test")) for seed in SEEDS]
        return statistics.fmean(losses[steps])

    if target is None:
        for steps in (longest // 2, longest * 3 // 4, longest):
            mean_loss(steps)
    else:
        steps = fewest_steps(lambda steps: mean_loss(steps) <= target, longest)
    return Outcome(settings, trials, dict(sorted(losses.items())), steps)

"""The mean nuclear norm of the gradient falls as K^(−1/4)."""

import itertools

import numpy as np

from shampoo_ref.adapters.numpy import AdamWShampoo
from shampoo_ref.backend import Array
from shampoo_ref.conformance.claims.findings import (
    Attempt,
    Finding,
    Panel,
    Role,
    Series,
    Track,
    Verdict,
    slope,
)
from shampoo_ref.conformance.claims.problems import WINDOWS, Bowls, window_means

SHAPE = (8, 4)
SEEDS = 6
FLATTEST_SLOPE = -0.2
SUBJECTS = {"two-sided, p = 2": 2, "one-sided, p = 1": 1}
FROZEN = "settings for K = 100 at every K"


def run(quick: bool, track: Track) -> Finding:
    horizons = [100, 400, 1000, 2500] if quick else [100, 300, 1000, 3000, 10000, 30000]
    bowls = Bowls(SHAPE, [True] * SEEDS + [False] * SEEDS)
    norms: dict[str, list[Array]] = {name: [] for name in SUBJECTS}
    for name, steps in track([*itertools.product(SUBJECTS, horizons), (FROZEN, horizons[-1])]):
        options = bowls.theorem(100 if name == FROZEN else steps).options()
        found = bowls.nuclear_norms(steps, AdamWShampoo, p=SUBJECTS.get(name, 2), **options)
        if name == FROZEN:  # Its shorter runs are the start of its longest.
            norms[name] = [found[:end] for end in horizons]
        else:
            norms[name].append(found)
    norms["stands still"] = [bowls.standing_still()] * len(horizons)
    bound = Series(
        "the theorem's bound", "bound", horizons, [bowls.theorem(k).bound for k in horizons]
    )
    convex, nonconvex = (
        _judge(kind, bound, {name: [run[:, members] for run in of] for name, of in norms.items()})
        for kind, members in (("convex", slice(SEEDS)), ("nonconvex", slice(SEEDS, None)))
    )
    return Finding([*convex.panels, *nonconvex.panels], [*convex.verdicts, *nonconvex.verdicts])


def _judge(kind: str, bound: Series, norms: dict[str, list[Array]]) -> Finding:
    series: list[list[Series]] = [[bound], []]
    trials = []
    for name, runs in norms.items():
        role: Role = "subject" if name in SUBJECTS else "control"
        means = np.transpose([window_means(run) for run in runs])
        slopes = [slope(bound.x[-3:], mean[-3:]) for mean in means]
        for drawn, mean, fitted in zip(series, means, slopes, strict=True):
            drawn.append(Series(f"{name}: slope {fitted:z.2f}", role, bound.x, mean))
        share = float(np.max(means[0] / bound.y))
        measured = {"slope": slopes[0], "late slope": slopes[1], "norm/bound": share}
        trials.append(Attempt(name, role, measured, max(slopes) <= FLATTEST_SLOPE and share <= 1))
    panels = [
        Panel(f"{kind}, {window}", "K", "mean nuclear norm of the gradient", drawn)
        for window, drawn in zip(WINDOWS, series, strict=True)
    ]
    claim = f"The mean nuclear norm falls at least as fast as K^(−1/4) on a {kind} problem"
    test = (
        f"within the bound; slope ≤ {FLATTEST_SLOPE} over the three largest K, both for the whole "
        "run and for its last quarter"
    )
    return Finding(panels, [Verdict(claim, test, trials)])

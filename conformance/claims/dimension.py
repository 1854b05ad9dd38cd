"""With L, Δ, σ² and K fixed, the mean nuclear norm grows as √(m+n)."""

import itertools
import math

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
from shampoo_ref.conformance.claims.problems import SGD, VARIANCE, WINDOWS, Bowls, window_means

STEEPEST_SLOPE = 0.6
UNSCALED = "AdamW, settings for 4×4 at every size"
ROLES: dict[str, Role] = {
    "two-sided, p = 2": "subject",
    "one-sided, p = 1": "subject",
    "SGD": "comparison",
    "AdamW": "comparison",
    UNSCALED: "control",
    "stands still": "control",
}


def run(quick: bool, track: Track) -> Finding:
    sizes, steps = ([4, 8, 16], 500) if quick else ([4, 8, 16, 32, 64], 3000)
    problems = [Bowls((size, size), [True] * min(4, sizes[-1] // size)) for size in sizes]
    norms: dict[str, list[tuple[float, float]]] = {name: [] for name in ROLES}
    for name, bowls in track(list(itertools.product(ROLES, problems))):
        norms[name].append(window_means(_nuclear_norms(bowls, name, steps)))

    sums, bound = 2 * np.array(sizes), [bowls.theorem(steps).bound for bowls in problems]
    series, trials = [[Series("the theorem's bound", "bound", sums, bound)], []], []
    for name, role in ROLES.items():
        means = np.transpose(norms[name])
        slopes = [slope(sums, mean) for mean in means]
        for drawn, mean, fitted in zip(series, means, slopes, strict=True):
            drawn.append(Series(f"{name}: slope {fitted:z.2f}", role, sums, mean))
        left = float(np.max(np.divide(norms[name], norms["stands still"])))
        measured = {"slope": slopes[0], "late slope": slopes[1], "norm/initial": left}
        trials.append(Attempt(name, role, measured, max(slopes) <= STEEPEST_SLOPE and left <= 0.5))
    panels = [
        Panel(f"m = n, K = {steps}, {window}", "m + n", "mean nuclear norm of the gradient", drawn)
        for window, drawn in zip(WINDOWS, series, strict=True)
    ]
    test = (
        f"at most half the initial norm; slope ≤ {STEEPEST_SLOPE}, both for the whole run and for "
        "its last quarter"
    )
    claim = "The mean nuclear norm grows no faster than √(m+n)"
    return Finding(panels, [Verdict(claim, test, trials)])


def _nuclear_norms(bowls: Bowls, name: str, steps: int) -> Array:
    theorem = bowls.theorem(steps)
    if name == "stands still":
        return bowls.standing_still()
    if name == "SGD":  # The step that minimises SGD's own bound, √(2Δ/(KLσ²)).
        return bowls.nuclear_norms(steps, SGD, lr=math.sqrt(2 / (steps * VARIANCE)))
    if name in ("AdamW", UNSCALED):
        entries = 16 if name == UNSCALED else math.prod(theorem.shape)
        return bowls.nuclear_norms(
            steps,
            AdamWShampoo,
            diagonal=True,
            betas=theorem.options()["betas"],
            # The theorem's η and √ε, with mn in place of m+n.
            lr=math.sqrt(1 / (4 * steps * entries)),
            graft_eps=1e-8 if name == UNSCALED else math.sqrt(VARIANCE / entries),
        )
    p = 2 if name.startswith("two") else 1
    return bowls.nuclear_norms(steps, AdamWShampoo, p=p, **theorem.options())

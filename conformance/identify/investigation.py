"""The steps from a black box to a confirmed description."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from shampoo_ref.conformance.identify import readings, structure
from shampoo_ref.conformance.identify.boxes import (
    LOUD,
    Box,
    Observation,
    Probe,
    TooCostly,
    Unanswered,
    shape_text,
)
from shampoo_ref.conformance.identify.confirmation import Designer
from shampoo_ref.conformance.identify.fitting import Candidate, Fitter, has_not_started
from shampoo_ref.conformance.identify.guesses import Guess
from shampoo_ref.conformance.identify.prediction import Judgement, judge
from shampoo_ref.conformance.identify.search import Search
from shampoo_ref.conformance.identify.structure import Structure
from shampoo_ref.conformance.model import Description, Reach
from shampoo_ref.conformance.ports.plain import Shape

# In steps of a small block, of which about 25,000 take a second.
_BUDGET = 350_000
_CONFIRMATIONS = 5
_MOST_UNEXPLAINED = 3
_LARGE_PARAM = 2.0**10


class Parting(NamedTuple):
    """Where an optimizer first leaves the nearest description. `step` counts from 1."""

    shape: Shape
    step: int
    error: float
    scale: float


class Hidden(NamedTuple):
    """The steps of a probe that rounding decides, so that they could not be judged."""

    shape: Shape
    steps: list[int]
    length: int


class Findings(NamedTuple):
    """`uncovered` has each kind of shape that the description leaves out, and its treatment."""

    description: Description
    structure: Structure
    matches: bool
    parting: Parting | None = None
    refusal: str = ""
    uncovered: Mapping[str, str] = {}
    hidden: Sequence[Hidden] = ()
    longest_runs: Sequence[tuple[Shape, int]] = ()
    is_random: bool = False


Judged = tuple[Observation, Judgement]


def investigate(box: Box, report: Callable[[str], None]) -> Findings:
    report("Looking for the first preconditioned step")
    _require_steps(box)
    search = Search(_BUDGET)
    fitter, candidate = _as_adagrad(box, search)
    if candidate is None:
        found = _fitted(Fitter(box, structure.measure(box, report), search), report)
    else:
        found = _confirmed(fitter, candidate, report)
    if found.matches:
        return found
    if _is_random(box):
        return found._replace(is_random=True)
    if found.structure.mixes and found.parting:
        report("Starting again on other probes")
        again = _fitted(_second_fitter(box, found), report)
        return again if again.matches else found
    return found


def _fitted(fitter: Fitter, report: Callable[[str], None]) -> Findings:
    report("Fitting each algorithm")
    candidate = _best_candidate(fitter)
    report("Looking for each ε")
    return _confirmed(fitter, _with_small_numbers(fitter, candidate), report)


def _second_fitter(box: Box, first: Findings) -> Fitter:
    """The search is greedy, so a miss may only mean that it took a wrong turn."""
    layout, nearest = first.structure, first.description
    if first.parting and max(first.parting.shape) > 2 * layout.side + 40:
        with contextlib.suppress(Unanswered):  # A coupled decay can pass for fill.
            structure.find_max_dim(box, layout, max(first.parting.shape), LOUD)
    # With other exponents, KL-Shampoo can imitate the first steps of Shampoo.
    imitates = nearest.algorithm == "kl_shampoo" and "exponents" in nearest.options
    return Fitter(box, layout, Search(_BUDGET), seed=1, tries_kl=not imitates)


def _require_steps(box: Box) -> None:
    """Raise a ValueError if there is nothing to identify."""
    grads = np.random.default_rng(0).standard_normal((4, 4, 4))
    try:
        updates = box.observe(Probe.corner((4, 4), grads)).updates
    except Unanswered as error:
        raise ValueError(f"the optimizer fails on a 4×4 float32 matrix: {error}") from error
    if not np.isfinite(updates).all():
        raise ValueError("the optimizer gives NaN or inf on a 4×4 float32 matrix")
    if not updates.any():
        raise ValueError("the optimizer does not move a 4×4 float32 matrix in 4 steps")
    with contextlib.suppress(Unanswered):
        seen = box.observe(Probe.corner((4, 4), 2.0**-10 * grads, _LARGE_PARAM))
        if np.abs(seen.before[1]).max() < _LARGE_PARAM / 100:
            raise ValueError("a step wipes out the parameter: yield parameters, and not updates")


def _is_random(box: Box) -> bool:
    probe = Probe.corner((4, 4), np.random.default_rng(0).standard_normal((4, 4, 4)))
    return not np.allclose(box.observe(probe).updates, box.observe(probe).updates, 1e-3, 0)


def _as_adagrad(box: Box, search: Search) -> tuple[Fitter, Candidate | None]:
    """It is tried first, since the probes for the others would be far too large for it."""
    fitter = Fitter(box, Structure(), search)
    try:
        if structure.first_fill(box, (4, 4), 4):
            return fitter, None
        candidate = fitter.adagrad()
        if search.score(*candidate).cost > 2 * math.log(1e-2):
            return fitter, None
        candidate = _with_small_numbers(fitter, candidate)
        if not search.is_explained(*candidate) or _has_fill_when_larger(box):
            return fitter, None
        fitter.find_adagrad_blocks(structure.LONGEST)
    except Unanswered:
        return fitter, None
    return fitter, Candidate(candidate.guess | fitter.structure.layout, candidate.evidence)


def _has_fill_when_larger(box: Box) -> bool:
    """Shampoo takes AdaGrad's step on a matrix that is small enough for it to merge."""
    try:
        return structure.first_fill(box, (33, 33), 2) is not None
    except Unanswered:
        return False


def _best_candidate(fitter: Fitter) -> Candidate:
    search, tried = fitter.search, []
    for candidate in fitter.candidates():
        if search.is_explained(*candidate):
            return candidate
        tried.append(candidate)
        if search.budget < 0.6 * _BUDGET:
            break

    def mean_cost(candidate: Candidate) -> float:
        return search.score(*candidate).cost / len(candidate.evidence)

    repaired = []
    for guess, evidence in sorted(tried, key=mean_cost)[:2]:
        guess = readings.with_fewer_numbers(search, search.repair(guess, evidence), evidence)
        repaired.append(Candidate(guess, evidence))
        if search.is_explained(*repaired[-1]):
            return repaired[-1]
    return min(repaired, key=mean_cost)


def _with_small_numbers(fitter: Fitter, candidate: Candidate) -> Candidate:
    search, guess, evidence = fitter.search, candidate.guess, list(candidate.evidence)
    if not search.is_explained(guess, evidence):
        return candidate
    # A number that barely shows is hard to find. The next probe, which it dominates, goes first.
    unexplained: list[Observation] = []
    for seen, is_usual in fitter.small_numbers(guess):
        if len(unexplained) > _MOST_UNEXPLAINED or not (is_usual or unexplained):
            break
        if unexplained and search.is_explained(guess, [seen]):
            evidence.append(seen)  # The number does not show on it, so it must not count as a try.
            continue
        unexplained.insert(0, seen)
        if not search.is_explained(guess, unexplained):
            is_last = len(unexplained) > _MOST_UNEXPLAINED
            repaired = search.repair(guess, [*evidence, *unexplained], is_thorough=is_last)
            if "pseudo_inverse" in repaired:
                repaired, _ = fitter.with_cutoff(repaired)
            if not search.is_explained(repaired, [*evidence, *unexplained]):
                guess = repaired if search.is_explained(repaired, evidence) else guess
                continue
            guess = repaired
        evidence += reversed(unexplained)
        unexplained = []
    if "pseudo_inverse" in guess and not unexplained:
        guess, around = fitter.with_cutoff(guess)
        evidence += around
    return Candidate(guess, [*evidence, *reversed(unexplained)])


def _confirmed(fitter: Fitter, candidate: Candidate, report: Callable[[str], None]) -> Findings:
    """A probe that fails becomes evidence, and a changed description then gets new probes."""
    search, guess, evidence = fitter.search, candidate.guess, list(candidate.evidence)
    for seed in range(_CONFIRMATIONS):
        is_explained = search.is_explained(guess, evidence)
        guess = readings.plainest(search, guess, evidence, is_explained)
        description = readings.tidied(guess)
        if not is_explained or has_not_started(guess):
            break
        report("Confirming on fresh probes")
        designer = Designer(description, fitter.structure, seed)
        try:
            judged, failing = _judged(fitter.box, description, designer.matrices())
        except Unanswered as error:
            return Findings(description, fitter.structure, False, refusal=str(error))
        if failing is None:
            return _with_other_shapes(fitter, designer, guess, evidence, judged)
        evidence.append(failing)
        report(f"Explaining a difference on a {shape_text(failing.probe.shape)} matrix")
        guess = search.repair(guess, evidence)
    description = readings.tidied(guess)
    return Findings(description, fitter.structure, False, _parting(description, evidence))


def _judged(
    box: Box, description: Description, probes: Iterable[Probe]
) -> tuple[list[Judged], Observation | None]:
    """The probes that agree, up to the first that does not."""
    judged: list[Judged] = []
    for probe in probes:
        try:
            seen = box.observe(probe)
        except TooCostly:
            continue
        except Unanswered as error:
            raise Unanswered(f"on the shape {shape_text(probe.shape)}, {error}") from None
        judgement = judge(description, seen)
        if judgement.parting is not None:
            return judged, seen.first(judgement.parting + 8)
        judged.append((seen, judgement))
    return judged, None


def _with_other_shapes(
    fitter: Fitter,
    designer: Designer,
    guess: Guess,
    evidence: list[Observation],
    judged: list[Judged],
) -> Findings:
    """Some conventions show only on these. One is taken if all that agreed so far still does."""
    box, search, uncovered = fitter.box, fitter.search, {}

    def attempt(guess: Guess, shapes: list[Shape]) -> tuple[list[Judged], Observation | None]:
        return _judged(box, readings.tidied(guess), map(designer.short, shapes))

    for kind, shapes in designer.other_shapes().items():
        try:
            agreeing, failing = attempt(guess, shapes)
            for switched in search.switches(guess, failing) if failing else ():
                fresh, still_failing = attempt(switched, shapes)
                earlier = [*(seen for seen, _ in reversed(judged)), *evidence]
                if still_failing is None and search.is_explained(switched, earlier):
                    guess, agreeing, failing = switched, fresh, None
                    break
        except Unanswered:
            uncovered[kind] = "refuses"
            continue
        if failing:
            uncovered[kind] = "takes another step on"
        else:
            judged += agreeing
    return _reached(readings.tidied(guess), fitter.structure, judged)._replace(uncovered=uncovered)


def _reached(description: Description, structure: Structure, judged: list[Judged]) -> Findings:
    tolerances, hidden = [], []
    runs: dict[Shape, int] = {}
    for seen, judgement in judged:
        probe = seen.probe
        counted = np.arange(probe.quiet, probe.steps) + 1
        shown = judgement.is_judged & (counted >= structure.start)
        if shown.any():
            tolerances.append(np.median(judgement.tolerances[shown]))
            runs[probe.shape] = max(runs.get(probe.shape, 0), int(counted[shown].max()))
        if not judgement.is_judged.all():
            hidden.append(Hidden(probe.shape, counted[~judgement.is_judged].tolist(), probe.steps))
    if sum(len(shape) == 2 for shape in runs) < 3:
        return Findings(description, structure, False, hidden=hidden)
    typical = float(f"{np.median(tolerances):.1g}")
    reach = Reach(shapes=list(runs), steps=max(runs.values()), tolerance=typical)
    longest = sorted(runs.items(), key=lambda run: -run[1])[:3]
    confirmed = msgspec.structs.replace(description, reach=reach)
    return Findings(confirmed, structure, True, hidden=hidden, longest_runs=longest)


def _parting(description: Description, evidence: list[Observation]) -> Parting | None:
    for seen in evidence:
        judgement = judge(description, seen)
        if (at := judgement.parting) is not None:
            scale = float(np.abs(seen.probe.grads[: at + 1]).max())
            step = seen.probe.quiet + at + 1
            return Parting(seen.probe.shape, step, float(judgement.errors[at]), scale)
    return None

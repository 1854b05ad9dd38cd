"""Explain failures: find the known wrong port that gives the same outputs."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence

from shampoo_ref.conformance.checking.compare import worst_error
from shampoo_ref.conformance.checking.results import Diagnosis
from shampoo_ref.conformance.checking.trial import Trial, try_case
from shampoo_ref.conformance.family import load_family
from shampoo_ref.conformance.model import Profile, Vector
from shampoo_ref.conformance.port import Port
from shampoo_ref.conformance.ports.plain import PlainPort
from shampoo_ref.conformance.vectors import load_vectors, stored_families

NO_MATCH = "No known mistake gives this output."
_RESIDUE = 0.01  # A mistake must account for all but this share of the port's error.
_SIMILAR_SIZE = 10  # Errors of rounding are alike if within this factor, on most cases.
_MOST, _ENOUGH = 0.8, 5
_FRUITLESS_SEARCHES = 12  # For each algorithm. A search runs every wrong port on one case.


@dataclasses.dataclass
class _Suspect:
    """A wrong port, and its answers so far."""

    mistake: type[PlainPort]
    answers: dict[tuple[str, Profile], Trial] = dataclasses.field(default_factory=dict)

    def answer(self, trial: Trial) -> Trial:
        key = trial.result.id, trial.result.profile
        if key not in self.answers:
            self.answers[key] = try_case(self.mistake(), trial.vector, trial.result.profile)
        return self.answers[key]

    def distance(self, trial: Trial) -> float:
        own = self.answer(trial).outputs
        return worst_error(trial.outputs, own) if own and trial.outputs else math.inf

    def reproduces(self, trial: Trial) -> bool:
        """Whether it fails this case with the same outputs."""
        near = max(trial.result.tolerance, _RESIDUE * min(trial.result.error or 0, 1))
        return _is_wrong(trial) and _is_wrong(self.answer(trial)) and self.distance(trial) <= near

    def resembles(self, trial: Trial) -> bool:
        """Whether it fails this case by about as much."""
        own, other = self.answer(trial).result.error, trial.result.error
        if not (own and other and _is_wrong(trial) and _is_wrong(self.answer(trial))):
            return False
        return 1 / _SIMILAR_SIZE <= own / other <= _SIMILAR_SIZE

    def disputed(self, trials: Sequence[Trial]) -> list[Trial]:
        """The cases that it or the port fails."""
        return [trial for trial in trials if _is_wrong(trial) or _is_wrong(self.answer(trial))]

    def misfit(self, trials: Sequence[Trial]) -> tuple[int, float]:
        disputed = self.disputed(trials)
        return sum(not self.reproduces(t) for t in disputed), sum(map(self.distance, disputed))


def diagnose(trials: Sequence[Trial]) -> list[Diagnosis]:
    """One diagnosis for each cause, in the order of their first failures."""
    failures = [trial for trial in trials if trial.result.verdict == "failed"]
    if not failures:
        return []
    by_family = defaultdict(list)
    for trial in trials:
        if trial.outputs:
            by_family[_families().get(trial.result.id)].append(trial)
    blamed: dict[int, type[PlainPort]] = {}
    for family, compared in by_family.items():
        if family and any(map(_is_wrong, compared)):
            blamed |= _blame([_Suspect(each) for each in load_family(family).mistakes], compared)

    causes: dict[tuple[str | None, str, str], list[Trial]] = defaultdict(list)
    for trial in failures:
        if trial.outputs is None:  # Its message names the cause already.
            causes[None, "", ""].append(trial)
        elif mistake := blamed.get(id(trial)):
            wording = " ".join((mistake.__doc__ or "").split())
            causes[mistake.__name__, f"It matches {wording}", ""].append(trial)
        else:
            causes[None, NO_MATCH, trial.result.algorithm].append(trial)
    return [
        Diagnosis(first=group[0].result, failures=len(group), mistake=name, explanation=text)
        for (name, text, _), group in causes.items()
    ]


def explain(port: Port, vector: Vector, profile: Profile) -> str:
    """The known mistake behind one case's failure. It is empty if no outputs differ."""
    return "".join(found.explanation for found in diagnose([try_case(port, vector, profile)]))


def _blame(suspects: list[_Suspect], trials: list[Trial]) -> dict[int, type[PlainPort]]:
    """The mistake behind each failure that has one, by the trial's identity."""
    blamed: dict[int, type[PlainPort]] = {}
    fruitless: dict[str, int] = defaultdict(int)
    for trial in filter(_is_clearly_wrong, trials):
        if id(trial) in blamed or fruitless[trial.result.algorithm] >= _FRUITLESS_SEARCHES:
            continue
        if not (fitting := [suspect for suspect in suspects if suspect.reproduces(trial)]):
            fruitless[trial.result.algorithm] += 1
            continue
        # Mistakes can coincide on one case. The other cases, passed ones too, tell them apart.
        best = min(fitting, key=lambda each: each.misfit(trials)) if fitting[1:] else fitting[0]
        for other in trials:
            if id(other) not in blamed and _is_wrong(other) and best.reproduces(other):
                blamed[id(other)] = best.mistake

    for suspect in suspects:
        unexplained = [trial for trial in trials if _is_wrong(trial) and id(trial) not in blamed]
        if unexplained and suspect.mistake.rounding_only:
            disputed = suspect.disputed(trials)
            if sum(map(suspect.resembles, disputed)) >= max(_MOST * len(disputed), _ENOUGH):
                blamed |= {id(t): suspect.mistake for t in unexplained if suspect.resembles(t)}
    return blamed


def _is_wrong(trial: Trial) -> bool:
    return trial.result.verdict == "failed" and trial.outputs is not None


def _is_clearly_wrong(trial: Trial) -> bool:
    """Just past the tolerance, outputs are near those of any mistake that barely matters there."""
    return (trial.result.error or 0) > 10 * trial.result.tolerance


@functools.cache
def _families() -> dict[str, str]:
    """Each case's family, by its id."""
    return {vector.case.id: name for name in stored_families() for vector in load_vectors(name)}

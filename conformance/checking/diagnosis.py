"""Explain failures. A cause is named only if a port with it would answer all the cases alike."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shampoo_ref.conformance.checking import symptoms
from shampoo_ref.conformance.checking.results import (
    Diagnosis,
    errors,
    expected_outputs,
    worst_error,
)
from shampoo_ref.conformance.checking.suspects import Cause, answer, fitted_momentum, known_causes
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.family import family_of, load_family
from shampoo_ref.conformance.identify import identify, wording
from shampoo_ref.conformance.identify.boxes import BoxPort
from shampoo_ref.conformance.model import Description, Floats, Outputs
from shampoo_ref.conformance.port import Capabilities, Port, PortError
from shampoo_ref.conformance.ports.plain import frobenius

_RESIDUE = 0.01  # A cause must account for all but this share of the port's error.
# A wrong step can be so ill-conditioned that two ports with one mistake part. Both must still fail.
_UNSTABLE_SHARE = 0.05
# Beside an unknown cause, a known one must leave only this share of some step's error.
_PART_RESIDUE = 0.1
_FEWEST_HELPED, _MOST_PARTS = 3, 3
_MOST_SAMPLED = 48  # Failures on which each cause is tried as a part.
_PROBES = 3  # A suspect must reproduce one of the first so many failures.
_CLEAR = 3  # Times the tolerance.
_VECTOR_IN_DOUBT = "Our own plain port gives the same output, so the vector itself may be wrong."

Suspect = tuple[Cause, ...]


class _Evidence:
    """The compared trials of one algorithm, the cheapest first. No suspect is run on huge ones."""

    def __init__(self, trials: Iterable[Trial], claims: Capabilities) -> None:
        self.trials, self.claims = sorted(trials, key=lambda trial: trial.cost), claims
        self.family = family_of(self.trials[0].vector.case)
        self.failures = [trial for trial in self.trials if trial.is_wrong]
        # Just past the tolerance, outputs are near those of any cause that barely matters there.
        clear = [trial for trial in self.failures if trial.excess > _CLEAR and not trial.is_huge]
        self.probes = sorted(clear, key=lambda trial: trial.vector.case.tier != "trajectory")
        del self.probes[_PROBES:]
        self.algorithm = self.trials[0].result.algorithm
        self._answers: dict[tuple[Suspect, int], Outputs | None] = {}
        self._misses: dict[Suspect, float] = {}

    def answer(self, suspect: Suspect, trial: Trial) -> Outputs | None:
        if (key := (suspect, id(trial))) not in self._answers:
            self._answers[key] = answer(suspect, trial, self.claims)
        return self._answers[key]

    def reproduces(self, suspect: Suspect, trial: Trial) -> bool:
        found, result = self.answer(suspect, trial), trial.result
        near = max(result.tolerance, _RESIDUE * min(result.error or 0, 1))
        distance = worst_error(trial.outputs, found) if found and trial.outputs else math.inf
        return distance <= (near if trial.is_wrong else 2 * result.tolerance)

    def fails(self, suspect: Suspect, trial: Trial) -> bool:
        found = self.answer(suspect, trial)
        return (
            not found or worst_error(found, expected_outputs(trial.vector)) > trial.result.tolerance
        )

    def explains(self, suspect: Suspect, trial: Trial) -> bool:
        """For a suspect that fits: whether it has a part in this failure."""
        try:
            return self.fails(suspect, trial) or self.reproduces(suspect, trial) > self.reproduces(
                (), trial
            )
        except LookupError:
            return True

    def misses(self, suspect: Suspect) -> float:
        """How many small failures it does not reproduce. Infinite if it does not fit."""
        if suspect not in self._misses:
            self._misses[suspect] = self._count_misses(suspect)
        return self._misses[suspect]

    def _count_misses(self, suspect: Suspect) -> float:
        missed, shown = set(), False
        first = [probe for probe in self.probes if probe.is_small] or self.probes[:1]
        for trial in (*first, *(trial for trial in self.trials if not trial.is_huge)):
            try:
                if self.reproduces(suspect, trial):
                    # A cause that changes nothing here explains nothing.
                    shown = shown or (trial.is_wrong and not self.reproduces((), trial))
                elif not trial.is_wrong or (trial is self.failures[0] and not trial.is_small):
                    return math.inf
                elif trial.is_small:  # A large or long case may have a cause of its own as well.
                    missed.add(id(trial))
                    if len(missed) == _PROBES and not shown:
                        return math.inf
                    if len(missed) > _UNSTABLE_SHARE * len(self.failures) or not self.fails(
                        suspect, trial
                    ):
                        return math.inf
            except LookupError:
                continue
        return len(missed) if shown or not self.failures else math.inf

    def contradicts(self, suspect: Suspect) -> bool:
        """Whether it would fail a small case that passed."""
        for trial in self.trials:
            with contextlib.suppress(LookupError):
                if trial.is_small and not trial.is_wrong and self.fails(suspect, trial):
                    return True
        return False

    def search(self) -> list[Suspect]:
        """The single causes that fit, and unless one fits exactly, the pairs too."""
        if all(trial.is_huge for trial in self.failures):
            return []
        causes = known_causes(self.trials, self.claims)
        if not self.probes:  # But a convention that fits is one with which the port would pass.
            return self._fitting([(cause,) for cause in causes if cause.conventions], exactly=True)
        if found := self._fitting([(cause,) for cause in causes], exactly=True):
            return found
        causes += fitted_momentum(self.probes[0], self.claims)
        singles = [(cause,) for cause in causes]
        if found := self._fitting(singles, exactly=True):
            return found
        possible = [cause for cause in causes if self._is_possible((cause,))]
        acting = {cause for cause in possible if self.explains((cause,), self.probes[0])}
        pairs = [
            (one, other)
            for one, other in itertools.permutations(possible, 2)
            if acting & {one, other} and _are_compatible(one, other, causes)
        ]
        return self._fitting([*singles, *pairs], exactly=False)

    def known_parts(self) -> dict[Cause, list[Trial]]:
        """Where no suspect fits: the causes that remove most of the error in several failures."""
        causes = known_causes(self.trials, self.claims)
        possible = [cause for cause in causes if self._is_possible((cause,))]
        parts: dict[Cause, list[Trial]] = {}
        while len(parts) < _MOST_PARTS:
            helped = {
                cause: self._helped(tuple(parts), cause)
                for cause in possible
                if all(_is_other(cause, part) for part in parts)
            }
            best = max(helped, key=lambda cause: len(helped[cause]), default=None)
            if best is None or len(helped[best]) < _FEWEST_HELPED:
                break
            parts[best] = helped[best]
        return parts

    def _helped(self, known: Suspect, cause: Cause) -> list[Trial]:
        """The small failures that it brings much nearer. None, if it takes others further away."""
        helped, harmed = [], 0
        small = [trial for trial in self.failures if trial.is_small]
        for trial in small[:: 1 + len(small) // _MOST_SAMPLED]:
            with contextlib.suppress(LookupError):
                before, after = (self._step_errors(s, trial) for s in (known, (*known, cause)))
                harmed += bool(np.any((after > 3 * before) & (after > trial.result.tolerance)))
                # Of so many causes, some give any wrong length by chance, but not a direction.
                nearer = (after < _PART_RESIDUE * before) & (before > 3 * trial.result.tolerance)
                moves = [any(map(np.any, step.values())) for step in trial.outputs or []]
                if np.any(nearer.all(axis=0) & moves):
                    helped.append(trial)
        return helped if harmed <= _UNSTABLE_SHARE * len(helped) else []

    def _step_errors(self, suspect: Suspect, trial: Trial) -> Floats:
        """One row for the outputs, and one for their directions alone."""
        found = self.answer(suspect, trial)
        if not found or not trial.outputs:
            return np.full((2, len(trial.vector.expected)), math.inf)
        rows = errors(trial.outputs, found), errors(_directions(trial.outputs), _directions(found))
        return np.array([[max(step.values()) for step in row] for row in rows])

    def _fitting(self, suspects: Sequence[Suspect], exactly: bool) -> list[Suspect]:
        return [each for each in suspects if self.misses(each) < (1 if exactly else math.inf)]

    def _is_possible(self, suspect: Suspect) -> bool:
        """As half of a pair: it changes some failure, and no case that passes."""
        for trial in self.failures:
            with contextlib.suppress(LookupError):
                if trial.is_small and self.fails(suspect, trial):
                    return not self.contradicts(suspect)
        return False


def diagnose(trials: Sequence[Trial], claims: Capabilities) -> list[Diagnosis]:
    """One diagnosis for each cause, in the order of their first failures."""
    trials = [trial for trial in trials if not (trial.vector.like and trial.outputs)]
    groups = defaultdict(list)
    for trial in trials:
        if trial.outputs:
            groups[family_of(trial.vector.case), trial.result.algorithm].append(trial)
    evidence = [_Evidence(group, claims) for group in groups.values()]
    failing = [each for each in evidence if each.failures]
    fitting = {
        each: [] if symptoms.printed_digits(each.trials) else each.search() for each in failing
    }
    candidates = list(dict.fromkeys(suspect for found in fitting.values() for suspect in found))

    blamed: dict[int, list[tuple[str | None, str]]] = defaultdict(list)
    for each in failing:
        # Causes can coincide in one algorithm. The others tell them apart.
        def rank(suspect: Suspect, each: _Evidence = each) -> tuple[float, ...]:
            others = [other for other in failing if other.family == each.family]
            return (
                each.misses(suspect),
                -sum(o.misses(suspect) < math.inf for o in others),
                len(suspect),
            )

        own = [s for s in candidates if s in fitting[each] or (fitting[each] and _suits(s, each))]
        # AdaGrad is in two families, and an option means the same in both.
        twins = [it for it in evidence if it.algorithm == each.algorithm and it is not each]
        own = [
            suspect
            for suspect in own
            if any(cause.port for cause in suspect)
            or not any(t.contradicts(suspect) for t in twins)
        ]
        best = min(own, key=rank, default=())
        for trial in each.failures if best else ():
            if each.explains(best, trial):
                blamed[id(trial)] = [
                    (cause.name, f"It matches {cause.wording}")
                    for cause in best
                    if len(best) == 1 or _has_a_part(each, best, cause, trial)
                ]
        rest = [trial for trial in each.failures if not blamed[id(trial)]]
        if rest and not best and not symptoms.printed_digits(each.trials):
            parts = each.known_parts()
            for cause, helped in parts.items():
                for trial in helped:
                    blamed[id(trial)].append((cause.name, f"In part, it matches {cause.wording}"))
            rest = [t for t in rest if not (blamed[id(t)] and each.reproduces(tuple(parts), t))]
        if rest:
            found = symptoms.describe(rest, each.trials)
            if each.reproduces((), rest[0]) and rest[0].excess > _CLEAR:
                found = None, _VECTOR_IN_DOUBT
            for trial in rest:
                blamed[id(trial)].append(found)

    causes: dict[tuple[str | None, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.result.verdict == "failed":  # Without outputs, its message names the cause.
            for blame in blamed[id(trial)] or [(None, "")]:
                causes[blame].append(trial)
    return [
        Diagnosis(
            first=group[0].result,
            worst=max(group, key=lambda trial: trial.result.error or 0).result,
            failures=len(group),
            mistake=name,
            explanation=text,
        )
        for (name, text), group in causes.items()
    ]


def _directions(outputs: Outputs) -> Outputs:
    return [{name: x / (frobenius(x) or 1) for name, x in step.items()} for step in outputs]


def _suits(suspect: Suspect, evidence: _Evidence) -> bool:
    """A suspect that another algorithm's search found."""
    plain = load_family(evidence.family).plain
    return (
        all(c.port and issubclass(c.port, plain) for c in suspect)
        and evidence.misses(suspect) < math.inf
    )


def _has_a_part(evidence: _Evidence, suspect: Suspect, cause: Cause, trial: Trial) -> bool:
    try:
        return not evidence.reproduces(
            tuple(other for other in suspect if other is not cause), trial
        )
    except LookupError:
        return True


def _is_other(one: Cause, other: Cause) -> bool:
    """Whether they are not two values of the same thing."""
    shared = dict(one.conventions).keys() & dict(other.conventions).keys()
    return one.name != other.name and not shared


def _are_compatible(one: Cause, other: Cause, causes: list[Cause]) -> bool:
    """The order matters only for wrong ports that replace the same method."""
    if not _is_other(one, other):
        return False
    shared = vars(one.port).keys() & vars(other.port).keys() if one.port and other.port else set()
    return any(name[0] != "_" for name in shared) or causes.index(one) < causes.index(other)


# Explain why a port fails the cases of a description: identify it, and list the differences.


def diagnose_unlike(port: Port, trials: Sequence[Trial]) -> list[Diagnosis]:
    """For the trials whose vectors have `like`, and whose outputs could be compared."""
    wrong = [trial for trial in trials if trial.is_wrong]
    if not wrong or not (wanted := wrong[0].vector.like):
        return []
    case = wrong[0].vector.case
    settings = {} if isinstance(port, BoxPort) else {"algorithm": case.algorithm, **case.options}
    try:
        found = identify(port, progress=False, **settings)
        explanation = "\n  ".join(_lines(found.description, found.matches, wanted))
    except (ValueError, PortError) as error:
        explanation = f"It cannot be identified: {error}"
    diagnosis = Diagnosis(
        first=wrong[0].result,
        worst=max(wrong, key=lambda trial: trial.result.error or 0).result,
        failures=len(wrong),
        mistake=None,
        explanation=explanation,
    )
    return [diagnosis]


def _lines(found: Description, matches: bool, wanted: Description) -> Iterator[str]:
    contrasts = list(wording.contrasts(found, wanted))
    if not matches:
        yield "No description matches it, so it has a difference that is not in the vocabulary."
    if contrasts and matches:
        yield "It differs from the description in these ways:"
    elif contrasts:
        yield "The nearest one differs in these ways, of which some may only imitate that:"
    elif matches:
        yield "It matches the description on other probes, so look at what these cases share."
    yield from contrasts

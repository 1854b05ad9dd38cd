"""Change a guess until it reproduces what was seen. `identify` and `replay` both search so."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shampoo_ref.conformance.conventions import CONVENTIONS
from shampoo_ref.conformance.identify import guesses
from shampoo_ref.conformance.identify.boxes import Observation
from shampoo_ref.conformance.identify.guesses import (
    ABSENT,
    DECAYS,
    RANGES,
    Guess,
    Move,
    changed,
    description_of,
    numbers_of,
)
from shampoo_ref.conformance.identify.prediction import LOOSEST, judge, norms, predict, sizes
from shampoo_ref.conformance.model import Floats

# Errors below this are rounding, so no guess gains by making them smaller.
_FLOORS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
_FLOOR = _FLOORS["float32"]
_WORST = 10.0
# A change must lower the cost by this much to be worth its place in a description.
WORTH = 0.15
_DECAY_GRID = (0.0, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999)
_REPAIRS = 5
_PAIRED = 8
# float32 moves a number such as 1 − 0.999 by up to this share.
_NEAR = 3e-5


class Scored(NamedTuple):
    """A guess with its best `lr`.

    The cost sums each observation's mean logarithm of its steps' errors. So getting the first
    steps exactly right counts for much, even if the later ones are wrong.
    """

    guess: Guess
    cost: float
    worst: float


class _Fit(NamedTuple):
    """The entries of all steps in one row, each relative to its step's size."""

    scored: Scored
    predicted: Floats
    target: Floats
    weights: Floats


class Search:
    """`budget` limits its work, in steps of small blocks, so that a hopeless search ends."""

    def __init__(
        self, budget: float, explains: Callable[[Guess, Observation], int | None] | None = None
    ) -> None:
        self.budget = budget
        self.parting = explains or self._parting

    def is_explained(self, guess: Guess, evidence: Sequence[Observation]) -> bool:
        return all(self.parting(guess, seen) is None for seen in reversed(evidence))

    def score(self, guess: Guess, evidence: Sequence[Observation], free_lr: bool = True) -> Scored:
        return self._evaluate(guess, evidence, free_lr).scored

    def fit(
        self, guess: Guess, evidence: Sequence[Observation], names: Sequence[str], rounds: int = 12
    ) -> Scored:
        """Gauss–Newton on these numbers and `lr`, with less weight on the steps that fit worst."""
        now = self._evaluate(guess, evidence)
        for _ in range(rounds if names else 0):
            guess, columns = now.scored.guess, [now.predicted]
            if now.scored.worst < _FLOOR / 30 or self.budget < 0:
                break
            for name in names:
                nudged = guess | {name: _scaled(name, guess[name], 1 - 1e-5)}
                nearby = self._evaluate(nudged, evidence, free_lr=False)
                columns.append((now.predicted - nearby.predicted) / 1e-5)
            jacobian = np.transpose(columns) * now.weights[:, None]
            errors = (now.target - now.predicted) * now.weights
            steps = np.linalg.lstsq(jacobian, errors, rcond=1e-7)[0][1:]
            before = now.scored.cost
            for share in (1, 0.3, 0.1):
                ratios = np.clip(1 + share * steps, 1 / 5, 5).tolist()
                moved = {n: _scaled(n, guess[n], r) for n, r in zip(names, ratios, strict=True)}
                tried = self._evaluate(guess | moved, evidence)
                if tried.scored.cost < before:
                    now = tried
                    break
            if now.scored.cost > before - 0.003:
                break
        return now.scored

    def scan(
        self, guess: Guess, evidence: Sequence[Observation], name: str, free_lr: bool = True
    ) -> Scored:
        """The best value of one number on a grid, and then on finer ones around it."""

        def best(values: Iterable[float]) -> Scored:
            tried = [self.score(guess | {name: float(x)}, evidence, free_lr) for x in values]
            least = min(each.cost for each in tried)
            level = [each for each in tried if each.cost <= least + 1e-9]
            return level[len(level) // 2]

        if name in DECAYS:
            return best(_DECAY_GRID)
        low, high = RANGES[name]
        spacing = min(1, (high - low) / 12)
        found = best(10.0 ** np.arange(low, high, spacing))
        # A cutoff has no slope for `fit` to follow, and Muon's iteration has ripples.
        is_rough = name == "pseudo_inverse" or guess["algorithm"] == "muon"
        for points in (12, 4, 4) if is_rough else (3,):
            spacing /= points
            found = best(found.guess[name] * 10 ** (spacing * np.arange(1 - points, points)))
        return found

    def repair(
        self, guess: Guess, evidence: Sequence[Observation], is_thorough: bool = True
    ) -> Guess:
        """Make the changes that bring a guess nearer to the evidence, the plainest first.

        Only a thorough repair tries two changes at once.
        """
        for _ in range(_REPAIRS):
            failing = self._first_failure(guess, evidence)
            if failing is None or self.budget < 0:
                break
            now = self.score(guess, evidence)
            better = self._improve(now, failing, evidence, is_thorough)
            if better.cost > now.cost - WORTH and not self.is_explained(better.guess, evidence):
                break
            guess = better.guess
        return guess

    def switches(self, guess: Guess, seen: Observation) -> Iterator[Guess]:
        """The guess with each single switch or mistake that explains this observation."""
        for move in [*guesses.switches(guess), *guesses.mistakes(guess)]:
            candidate = description_of(changed(guess, move.changes))
            errors = norms(predict(candidate, seen) - seen.updates) / sizes(seen)
            if np.median(errors) < LOOSEST[candidate.precision]:
                yield changed(guess, move.changes)

    def prune(self, guess: Guess, evidence: Sequence[Observation], names: Iterable[str]) -> Guess:
        """Without each of these that the evidence does not call for."""
        now = self.score(guess, evidence)
        for name in names:
            simpler = self.score(changed(now.guess, {name: ABSENT}), evidence)
            if is_as_good(simpler, now, evidence):
                now = simpler
        return now.guess

    def round(self, guess: Guess, evidence: Sequence[Observation]) -> Guess:
        """With short numbers where those fit as well, as a person would have chosen them."""
        now = self.score(guess, evidence)
        # The errors of two numbers can cancel, so that neither can be rounded alone.
        short = {name: shortened(name, guess[name], 1) for name in numbers_of(guess)}
        near = {name: x for name, x in short.items() if _is_near(name, x, guess[name], 0.01)}
        if is_as_good(together := self.score(guess | near, evidence), now, evidence):
            now = together
        for name in numbers_of(guess):
            value = now.guess[name]
            shorter = [shortened(name, value, digits) for digits in (1, 2, 3)]
            usual = CONVENTIONS[name].usual if name in CONVENTIONS else ()
            zero = [0.0] if name in DECAYS and value < 0.05 else []
            for candidate in dict.fromkeys([*zero, *usual, *shorter]):
                tried = self.score(now.guess | {name: candidate}, evidence)
                if _is_near(name, candidate, value, _NEAR) or is_as_good(tried, now, evidence):
                    now = tried
                    break
            else:
                now = now._replace(guess=now.guess | {name: shortened(name, value, 7)})
        return now.guess

    def _improve(
        self, now: Scored, failing: Observation, evidence: Sequence[Observation], is_thorough: bool
    ) -> Scored:
        guess, found = now.guess, [now]
        # The first observation holds `lr` in place.
        pair = [evidence[0], failing] if len(evidence) > 1 else [failing]

        def refitted(candidate: Guess) -> Scored:
            return self.fit(candidate, evidence, numbers_of(candidate), rounds=6)

        def by_switch(move: Move) -> Scored:
            return self.score(changed(guess, move.changes), pair)

        def by_scan(move: Move) -> Scored:
            is_alone = len(evidence) == 1
            candidate = changed(guess, move.changes)
            scanned = self.scan(candidate, [failing], str(move.number), free_lr=is_alone)
            return self.fit(scanned.guess, pair, [str(move.number)], rounds=4)

        def by_refit(move: Move) -> Scored:
            switched = by_switch(move)
            if abs(switched.cost - unchanged) < 1e-6:
                return switched
            return self.fit(switched.guess, pair, numbers_of(switched.guess), rounds=8)

        def pairs() -> Iterator[Move]:
            """Of the changes that show first on this observation. One can hide another's gain."""
            earlier, new = evidence[:1], []
            limit = self.score(guess, earlier, free_lr=False).cost + WORTH
            for move in [*guesses.switches(guess), *guesses.mistakes(guess)]:
                if self.score(changed(guess, move.changes), earlier, free_lr=False).cost < limit:
                    cost = by_switch(move).cost
                    new += [(cost, move.changes)] * (abs(cost - unchanged) > 1e-6)
            best = [changes for _, changes in sorted(new, key=lambda each: each[0])[:_PAIRED]]
            yield from (Move(one | other) for one, other in itertools.combinations(best, 2))

        unchanged = self.score(guess, pair).cost
        tiers: list[tuple[Callable[[Move], Scored], Iterable[Move]]] = [
            (by_switch, list(guesses.switches(guess))),
            (by_scan, list(guesses.scans(guess))),
            (by_switch, list(guesses.mistakes(guess))),
            (by_switch, pairs()),
            (by_refit, [Move({}), *guesses.switches(guess), *guesses.mistakes(guess)]),
        ]
        if work(failing) > 100:  # A long run shows first that a number is slightly off.
            found.append(refitted(guess))
        for attempt, moves in tiers if is_thorough else tiers[:3]:
            if self.is_explained(min(found, key=_cost).guess, evidence):
                break
            if self.budget < 0:
                break
            tried = [attempt(move) for move in moves if self.budget >= 0]
            promising = sorted((t for t in tried if t.cost < unchanged - WORTH), key=_cost)
            for candidate in promising[:3]:
                scored = self.score(candidate.guess, evidence)
                if not self.is_explained(scored.guess, evidence):
                    scored = refitted(candidate.guess)
                found.append(scored)
                if self.is_explained(scored.guess, evidence):
                    return scored
            if attempt is by_scan and min(found, key=_cost).cost < now.cost - 2:
                break  # So much progress is no accident, and the next round goes on from it.
        return min([*found, refitted(guess)], key=_cost)

    def _first_failure(self, guess: Guess, evidence: Sequence[Observation]) -> Observation | None:
        """Cut soon after it parts, since the later steps cost time and say little."""
        for seen in evidence:
            if (step := self.parting(guess, seen)) is not None:
                return seen.first(max(step + 6, 12))
        return None

    def _parting(self, guess: Guess, seen: Observation) -> int | None:
        self.budget -= work(seen)
        return judge(description_of(guess), seen).parting

    def _evaluate(
        self, guess: Guess, evidence: Sequence[Observation], free_lr: bool = True
    ) -> _Fit:
        description = description_of(changed(guess, {"shrink": ABSENT}))
        predicted, targets = [], []
        for seen in evidence:
            self.budget -= work(seen)
            shrinks = np.full((len(seen.before), 1), guess.get("shrink", 0.0))
            shrinks[0] *= "no_decay_on_first_step" not in guess
            scale = sizes(seen)[:, None]
            predicted.append(_bounded(predict(description, seen) / scale))
            targets.append(_bounded((seen.updates + shrinks * seen.before) / scale))
        gain = _gain(predicted, targets) if free_lr else 1.0
        errors = [
            np.minimum(norms(gain * rows - target), _WORST)
            for rows, target in zip(predicted, targets, strict=True)
        ]
        floor = _FLOORS[description.precision]
        cost = sum(float(np.mean(np.log(each + floor))) for each in errors)
        every = np.concatenate(errors)
        typical = max(float(np.median(every)), 10 * _FLOOR)
        weights = [
            np.repeat(1 / np.hypot(each, typical), rows.shape[1])
            for each, rows in zip(errors, predicted, strict=True)
        ]
        return _Fit(
            Scored(guess | {"lr": gain * guess["lr"]}, cost, float(every.max())),
            gain * np.concatenate(predicted, axis=None),
            np.concatenate(targets, axis=None),
            np.concatenate(weights),
        )


def is_as_good(simpler: Scored, best: Scored, evidence: Sequence[Observation]) -> bool:
    """The best fit also follows the noise of each observation a little."""
    return simpler.cost < best.cost + WORTH + 0.03 * len(evidence)


def shortened(name: str, value: float, digits: int) -> float:
    """To so many significant digits. Those of a decay are the digits of its distance from 1."""
    if name in DECAYS:
        return round(1 - float(f"{1 - value:.{digits}g}"), 12)
    return float(f"{value:.{digits}g}")


def _is_near(name: str, candidate: float, value: float, share: float) -> bool:
    return abs(candidate - value) < share * abs(value - (name in DECAYS))


def _scaled(name: str, value: float, ratio: float) -> float:
    if name in DECAYS:
        return 1 - min(1, max((1 - value) * ratio, 1e-6))
    return max(1.0, value * ratio) if name == "p" else value * ratio


def _gain(predicted: Sequence[Floats], targets: Sequence[Floats]) -> float:
    """The multiple of the prediction that fits most steps best."""
    pairs = list(zip(predicted, targets, strict=True))
    squares = np.concatenate([norms(rows) ** 2 for rows in predicted])
    products = np.concatenate([np.sum(rows * target, axis=1) for rows, target in pairs])
    wanted = np.concatenate([norms(target) ** 2 for target in targets])
    # Where the decay outweighs the step, the target says nothing of the gain.
    useful = (squares > 0) & (products > 0) & (wanted > 1e-2)
    if not useful.any():
        return 1.0
    squares, products, wanted = squares[useful], products[useful], wanted[useful]
    with np.errstate(all="ignore"):  # A hopeless guess may be off by any factor.
        gain = np.median(products / squares)
        for _ in range(3):
            errors = np.maximum(gain**2 * squares - 2 * gain * products + wanted, 0)
            weights = 1 / (errors + np.quantile(errors, 0.3) + _FLOOR**2)
            gain = weights @ products / (weights @ squares)
    return float(gain) if 0 < gain < math.inf else 1.0


def _bounded(rows: Floats) -> Floats:
    return np.asarray(np.clip(np.nan_to_num(rows, nan=1e30), -1e30, 1e30))


def _cost(scored: Scored) -> float:
    return scored.cost


def work(seen: Observation) -> float:
    return float(len(seen.before) * (1 + seen.before.shape[1] / 100))

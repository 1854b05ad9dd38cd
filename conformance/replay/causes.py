"""Why a recorded run parts from the reference, by the search that `identify` uses."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from shampoo_ref.conformance.identify import readings
from shampoo_ref.conformance.identify.boxes import ALWAYS_GIVEN, Observation, Probe
from shampoo_ref.conformance.identify.guesses import Guess, description_of, guess_of
from shampoo_ref.conformance.identify.search import WORTH, Search, work
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.replay.comparison import replay, wide
from shampoo_ref.conformance.replay.recording import RecordingError, Track

_BUDGET = 1_000_000
# A search of fewer guesses would find nothing.
_FEWEST_GUESSES = 300
# On a tiny run, the budget alone would allow a hopeless search minutes.
_MOST_GUESSES = 6000
_STEPS_AFTER = 8
_NARROW = {"precision": "bfloat16"}


class Cause(NamedTuple):
    """`agrees` says whether the nearer description reproduces the parameter's whole run."""

    given: Description
    nearer: Description
    agrees: bool


class TooLarge(Exception):
    """The parameter has too many entries, or parts too late, for a search."""


def cause_of(track: Track, step: int, rtol: float | None) -> Cause | None:
    """For a run that parts at this step. None if no description is clearly nearer."""
    seen = _observation(track, step + _STEPS_AFTER)
    if work(seen) * _FEWEST_GUESSES > _BUDGET:
        raise TooLarge

    def parting(guess: Guess, seen: Observation) -> int | None:
        search.budget -= 7 * work(seen)
        return _parting(track, description_of(guess), len(seen.before), rtol)

    search = Search(min(_BUDGET, _MOST_GUESSES * work(seen)), parting)
    options = ALWAYS_GIVEN[track.description.algorithm] | track.description.options
    given = guess_of(msgspec.structs.replace(track.description, options=options))
    if given["algorithm"] == "muon" and parting(given | _NARROW, seen) is None:
        return Cause(description_of(given), description_of(given | _NARROW), True)
    starts = [search.score(guess, [seen]) for guess in _starts(given, step)]
    best = min(starts, key=lambda scored: scored.cost + WORTH * (scored is not starts[0]))
    guess = readings.nearest_to(search, search.repair(best.guess, [seen]), given, [seen])
    # A fit follows the rounding a little, which is no reason to blame the given `lr`.
    choices = (guess | {"lr": given["lr"]}, guess)
    steps = len(track.grads)
    fits = (g for g in choices if _parting(track, description_of(g), steps, rtol) is None)
    agreeing = next(fits, None)
    guess, agrees = agreeing or guess, agreeing is not None
    gain = search.score(given, [seen], False).cost - search.score(guess, [seen], False).cost
    if gain < (WORTH if agrees else 1):
        return None
    return Cause(description_of(given), description_of(guess), agrees)


def _observation(track: Track, steps: int) -> Observation:
    shape = track.grads.shape[1:]
    before, after, grads = (wide(each[:steps]) for each in (track.before, track.after, track.grads))
    probe = dataclasses.replace(Probe.corner(shape, grads[:0]), grads=grads)
    rows = (len(grads), -1)
    updates = (after - before).reshape(rows)
    return Observation(probe, before.reshape(rows), updates, track.precision[0], track.schedule)


def _parting(track: Track, description: Description, steps: int, rtol: float | None) -> int | None:
    other = dataclasses.replace(track, description=description, grads=track.grads[:steps])
    try:
        return next((each.step - 1 for each in replay(other, rtol) if each.differs), None)
    except RecordingError:
        return 0


def _starts(given: Guess, step: int) -> Iterator[Guess]:
    """`identify` measures these directly, but a recording only says where the runs part."""
    yield given
    if given["algorithm"] not in ("muon", "full_matrix_adagrad"):
        intervals = {1, 2, 5, 10, 20, 50, 100, *range(max(step - 2, 1), step + _STEPS_AFTER)}
        yield from (given | {"refresh_every": every} for every in sorted(intervals))

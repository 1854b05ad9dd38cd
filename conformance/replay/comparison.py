"""Compare a recorded run with the reference, one step at a time.

The reference keeps its own state, but steps from the recorded parameters. An early difference
therefore does not spill into later steps through them.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shampoo_ref.conformance.identify.prediction import Model
from shampoo_ref.conformance.identify.wording import title
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.replay.recording import EPSILONS, Track
from shampoo_ref.conformance.replay.reference import (
    Follower,
    basis_probes,
    is_running,
    rounding_probes,
    wide,
)
from shampoo_ref.conformance.replay.settled import SettledPart

# A tolerance above this would accept almost any update.
_MEANINGFUL_TOLERANCE = 0.5
# The largest error of an update that has the right length.
_ANY_DIRECTION = 2.0


class Comparison(NamedTuple):
    """One step of one parameter. Sizes are Frobenius norms, relative to the reference's update."""

    parameter: str
    step: int
    error: float
    tolerance: float
    length: float
    degrees: float
    partial: bool = False  # Only the settled part of SOAP's update was compared.
    free_basis: bool = False  # The tolerance allows for any basis of a null space.
    stage: str = ""  # A pass needs one judged step of each. SOAP's first step belongs to none.

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def judged(self) -> bool:
        return self.differs or self.tolerance <= _MEANINGFUL_TOLERANCE

    @property
    def agrees(self) -> bool:
        return self.judged and not self.differs


class _Updates(NamedTuple):
    """The recorded update of one step, and the reference's."""

    parameter: str
    step: int
    found: Floats
    expected: Floats
    rtol: float
    rounding: float  # Of the parameter itself. It is not relative.

    def compare(
        self, deviations: Sequence[Floats], view: Callable[[Floats], Floats] = wide
    ) -> Comparison:
        found, expected = view(self.found), view(self.expected)
        size = _norm(expected) or _norm(found) or 1.0
        response = max((_norm(view(deviation)) for deviation in deviations), default=0.0)
        tolerance = self.rtol + (response + self.rounding) / size
        error, length = _norm(found - expected) / size, _norm(found) / size
        degrees = _degrees(found, expected)
        return Comparison(self.parameter, self.step, error, tolerance, length, degrees)


def replay(track: Track, rtol: float | None = None) -> Iterator[Comparison]:
    """The tolerance is `rtol`, plus what the probes and the parameters' dtype explain."""
    if track.grads.size == 0:
        return
    rtol = math.sqrt(min(track.epsilon, EPSILONS["float32"])) if rtol is None else rtol
    epsilon, smallest_gap = track.precision
    exact, rounded, rebased = (
        Follower(track, track.description),
        rounding_probes(track),
        basis_probes(track),
    )
    settled, was_refreshed = None, False
    for k in range(len(track.grads)):
        expected = exact.update(k)
        before, after = wide(track.before[k]), wide(track.after[k])
        if not np.isfinite(after).all():
            yield Comparison(track.name, k + 1, math.nan, rtol, math.nan, math.nan)
            return
        # Decay and the update may each round the parameter, there and here.
        rounding = 2 * _norm(epsilon * np.maximum(abs(before), abs(after)) + smallest_gap)
        updates = _Updates(track.name, k + 1, wide(after - before), expected, rtol, rounding)
        by_rounding, by_basis = rounded.deviations(k, expected), rebased.deviations(k, expected)
        if not is_running(track.description, "soap"):
            yield updates.compare(by_rounding)._replace(stage=_stage(track, exact.model))
            continue
        if settled is None:
            settled = SettledPart(exact.model, track.epsilon)
            first_bases = _bases(exact.model)
        # New bases shape the step after their refresh, unless that comes first.
        is_early = "refresh_before_step" in track.description.conventions
        has_refreshed = any(map(operator.is_not, first_bases, _bases(exact.model)))
        is_refreshed, was_refreshed = has_refreshed if is_early else was_refreshed, has_refreshed
        if k == 0:
            yield updates.compare(by_rounding)
            continue
        stage = "SOAP" + " after its first refresh" * is_refreshed
        stage = stage if settled.rotates else "SOAP without a rotation"
        yield _compare_soap(updates, by_rounding, by_basis, settled, is_refreshed)._replace(
            stage=stage
        )


def _stage(track: Track, model: Model) -> str:
    is_grafted = not model.port.has_started() and not model.port.options.get("diagonal")
    return "the grafted method" if is_grafted else title(track.description)


def _bases(model: Model) -> list[Floats]:
    states = (block.state for block in model.run.blocks)
    return [array for state in states for name, array in state.items() if name.startswith("basis")]


def _compare_soap(
    updates: _Updates,
    by_rounding: list[Floats],
    by_basis: list[Floats],
    settled: SettledPart,
    is_refreshed: bool,
) -> Comparison:
    """Compare the whole update if the choice of bases allows it, and else the settled part."""
    whole = updates.compare(by_rounding)
    if by_basis and not whole.agrees:
        free = settled.has_null_space or whole.judged
        whole = updates.compare(by_rounding + by_basis)._replace(free_basis=free)
        if whole.differs and settled.has_null_space:
            # Its choice may be unlike all of a few probes', and may even change a refresh's sort.
            whole = whole._replace(tolerance=max(whole.tolerance, _ANY_DIRECTION))
    if is_refreshed or whole.differs or not settled(updates.expected).any():
        return whole
    part = updates.compare(by_rounding + by_basis, settled)._replace(partial=True)
    return part if part.differs or (part.judged and not whole.judged) else whole


def _norm(array: Floats) -> float:
    largest = float(np.max(abs(array)))
    return largest and largest * float(np.linalg.norm(np.ravel(array / largest)))


def _degrees(a: Floats, b: Floats) -> float:
    cosine = np.vdot(a / (_norm(a) or 1), b / (_norm(b) or 1))
    return math.degrees(math.acos(np.clip(cosine, -1, 1)))

"""Compare a recorded run with the reference, one step at a time.

The reference keeps its own state, but steps from the recorded parameters. An early difference
therefore does not spill into later steps through them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shampoo_ref import NonFiniteError, Optimizer
from shampoo_ref.conformance.replay.recording import RecordingError, Track

# How many times the reference's own response to rounding a correct run may differ by.
_RESPONSE_MARGIN = 30
# A tolerance above this would accept almost any update.
_MEANINGFUL_TOLERANCE = 0.5


class Comparison(NamedTuple):
    """One step of one parameter. Sizes are Frobenius norms, relative to the reference's update."""

    parameter: str
    step: int
    error: float
    tolerance: float
    length: float
    degrees: float

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def judged(self) -> bool:
        return self.differs or self.tolerance <= _MEANINGFUL_TOLERANCE


def replay(track: Track, rtol: float | None = None) -> Iterator[Comparison]:
    """The tolerance is `rtol`, plus what the conditioning and the parameters' dtype explain."""
    if track.grads.size == 0:
        return
    u = float(np.finfo(track.methods[0].state_dtype).eps)
    rtol = math.sqrt(u) if rtol is None else rtol
    epsilon, smallest_gap = track.precision
    response = 0.0
    updates = zip(_updates(track, 0.0), _updates(track, 4 * u), strict=True)
    for k, (expected, perturbed) in enumerate(updates):
        before, after = _wide(track.before[k]), _wide(track.after[k])
        if not np.isfinite(after).all():
            yield Comparison(track.name, k + 1, math.nan, rtol, math.nan, math.nan)
            return
        found = after - before
        size = _norm(expected) or _norm(found) or 1.0
        response = max(response, _norm(perturbed - expected) / size)
        # Decay and the update may each round the parameter, there and here.
        rounding = 2 * _norm(epsilon * np.maximum(abs(before), abs(after)) + smallest_gap) / size
        tolerance = rtol + _RESPONSE_MARGIN * response + rounding
        error, length = _norm(found - expected) / size, _norm(found) / size
        yield Comparison(track.name, k + 1, error, tolerance, length, _degrees(found, expected))


def _updates(track: Track, noise: float) -> Iterator[NDArray[np.float64]]:
    """The reference's updates, with each gradient entry moved by a relative `noise`."""
    rng, state, name = np.random.default_rng(0), None, track.name or "params"
    for k, method in enumerate(track.methods):
        optimizer, params = Optimizer(method), {name: _wide(track.before[k])}
        grad = _wide(_wide(track.grads[k]) * rng.normal(1, noise, params[name].shape))
        try:
            state = state or optimizer.init(params)
            stepped, state = optimizer.step(params, {name: grad}, state)
        except (NonFiniteError, ValueError, MemoryError) as error:
            raise RecordingError(f"the reference refuses step {k + 1}: {error}") from None
        yield stepped[name] - params[name]


def _wide(array: Any) -> NDArray[np.float64]:
    return np.array(array, dtype=np.float64, order="C")


def _norm(array: NDArray[np.float64]) -> float:
    largest = float(np.max(abs(array)))
    return largest and largest * float(np.linalg.norm(np.ravel(array / largest)))


def _degrees(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    cosine = np.vdot(a / (_norm(a) or 1), b / (_norm(b) or 1))
    return math.degrees(math.acos(np.clip(cosine, -1, 1)))

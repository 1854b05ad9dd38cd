"""The reference's run on a recording's gradients, and probes: other runs that are just as right."""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shampoo_ref.conformance.identify.prediction import (
    MARGIN,
    NOISE,
    Model,
    Noise,
    narrow_margin,
    opposite_pairs,
)
from shampoo_ref.conformance.identify.probes import Probe
from shampoo_ref.conformance.model import Description, Floats
from shampoo_ref.conformance.oracle.float64 import Perturbed
from shampoo_ref.conformance.replay.recording import EPSILONS, RecordingError, Track

_PAIRS = 3
# With float64 state, this much noise drowns SOAP's rules with c, and makes their choices at random.
_UNPINNING_NOISE = 50 * EPSILONS["float64"] ** 0.75


class Typical(Perturbed):
    """Errors of their typical size. On a real layer, their bounds would hide any mistake."""

    def matmul(self, left: Floats, right: Floats) -> Floats:
        """The error follows the terms of each sum, which may be far larger than the sum."""
        peaks = [float(np.abs(array).max()) or 1 for array in (left, right)]
        terms = np.sqrt((left / peaks[0]) ** 2 @ (right / peaks[1]) ** 2) * peaks[0] * peaks[1]
        return np.asarray(left @ right + self.noise(terms))

    def eigh(self, matrix: Floats) -> tuple[Floats, Floats]:
        norm, entries = self.norm(matrix), np.full(matrix.shape, len(matrix) ** -0.5)
        values, vectors = np.linalg.eigh(matrix + self.noise(norm * entries))
        # They may also all move one way, as in code without our floor of 4u‖A‖ under the ridge.
        return values + self.size / math.sqrt(3) * norm, vectors + self.noise(entries)


class Follower:
    """It keeps its own state, but takes each step from the recorded parameter."""

    def __init__(self, track: Track, description: Description, noise: Noise | None = None) -> None:
        self._track, shape = track, track.grads.shape[1:]
        whole = Probe.corner(shape, np.zeros((0, *shape)))
        self.model = Model(description, whole, track.schedule, noise, Typical)

    def update(self, k: int) -> Floats:
        """The update of step k + 1. Call it for each step in turn."""
        before, grad = wide(self._track.before[k]), wide(self._track.grads[k])
        if not np.isfinite(grad).all():
            if self._track.description.options.get("on_nonfinite") == "skip":
                return np.zeros(before.shape)
            raise RecordingError(f"the reference refuses step {k + 1}: its gradient has NaN or inf")
        try:
            with np.errstate(all="ignore"):
                update = self.model.update(before.ravel(), grad.ravel(), k)
            if not np.isfinite(update).all():
                raise ArithmeticError("its update has NaN or inf")
        except (ArithmeticError, LookupError, ValueError, MemoryError) as error:
            raise RecordingError(f"the reference refuses step {k + 1}: {error}") from None
        return update.reshape(before.shape)


class Probes(NamedTuple):
    followers: list[Follower]
    margin: float = MARGIN

    def deviations(self, k: int, expected: Floats) -> list[Floats]:
        """Each probe's distance from the reference's update, times the margin."""
        found = []
        for follower in list(self.followers):
            try:
                found.append(wide(self.margin * (follower.update(k) - expected)))
            except RecordingError:  # Noise took it over a limit. The others still speak.
                self.followers.remove(follower)
        return found


def rounding_probes(track: Track) -> Probes:
    """Runs that round differently."""
    description, u = track.description, track.epsilon
    iterates = is_running(description, "muon") and description.options.get("iterations") != "exact"
    if not iterates or u <= EPSILONS["float32"]:
        return Probes(_followers(track, description, NOISE * u, NOISE * u))
    if not description.conventions.keys() & {"norm_eps_added", "norm_eps_clamped"}:
        floored = description.conventions | {"norm_eps_clamped": 1e-7}  # As torch.optim.Muon is.
        description = msgspec.structs.replace(description, conventions=floored)
    # Such code keeps its momentum in the parameter's dtype.
    of_state = max(EPSILONS[track.state_dtype], track.precision[0])
    followers = _followers(track, description, of_state / 2, u / 2)
    return Probes(followers, narrow_margin(track.grads.shape[1:]))


def basis_probes(track: Track) -> Probes:
    """Runs of SOAP that leave the basis of a null space to rounding, as the authors' code does."""
    if not is_running(track.description, "soap") or track.arithmetic.basis == "pinned":
        return Probes([])
    options = track.description.options | {"state_dtype": "float64"}
    size = max(NOISE * track.epsilon, _UNPINNING_NOISE)
    description = msgspec.structs.replace(track.description, options=options)
    return Probes(_followers(track, description, size, size))


def is_running(description: Description, algorithm: str) -> bool:
    return description.algorithm == algorithm and not description.options.get("diagonal")


def wide(array: Any) -> Floats:
    return np.array(array, dtype=np.float64, order="C")


def _followers(
    track: Track, description: Description, size: float, of_iteration: float
) -> list[Follower]:
    noises = opposite_pairs(_PAIRS, size, of_iteration)
    return [Follower(track, description, noise) for noise in noises]

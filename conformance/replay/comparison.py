"""Compare a recorded run with the reference, one step at a time.

The reference keeps its own state, but steps from the recorded parameters. An early difference
therefore does not spill into later steps through them.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shampoo_ref.conformance.identify.boxes import Probe
from shampoo_ref.conformance.identify.prediction import (
    MARGIN,
    NOISE,
    Model,
    Noise,
    narrow_margin,
    opposite_pairs,
)
from shampoo_ref.conformance.identify.wording import title
from shampoo_ref.conformance.model import Description, Floats
from shampoo_ref.conformance.oracle.float64 import Perturbed
from shampoo_ref.conformance.replay.recording import EPSILONS, RecordingError, Track

# The reference's run on a recording's gradients, and probes: other runs that are just as right.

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


# The part of SOAP's update that does not depend on the basis of a null space.
#
# Until the first refresh, SOAP is Adam on each entry of QᵀGQ′ apart. So the entries whose basis
# vectors the first gradient determines are the same whatever the other vectors are.

# Below this share of the largest eigenvalue, float32 determines an eigenvector poorly.
_SETTLED = 1e-3


class SettledPart:
    def __init__(self, model: Model, epsilon: float) -> None:
        """`model` has taken step 1, and `epsilon` is that of the run's arithmetic."""
        self._port = model.port
        self._bases: list[tuple[Floats, dict[int, Floats]]] = []
        self.has_null_space = False
        for index, state, _ in model.run.blocks:
            bases = {}
            for axis in range(index.ndim):
                if (factor := state.get(f"factor{axis}")) is not None:
                    values, vectors = np.linalg.eigh(factor)
                    bases[axis] = (vectors * (values > _SETTLED * values[-1])).T
                    # One null vector alone leaves only a sign to choose, which has no effect.
                    self.has_null_space |= bool(np.any(values[1:2] <= epsilon**0.75 * values[-1]))
            self._bases.append((index, bases))

    @property
    def rotates(self) -> bool:
        return any(bases for _, bases in self._bases)

    def __call__(self, update: Floats) -> Floats:
        """The update's coordinates along the settled basis vectors."""
        parts = [self._port.multiply(update.ravel()[index], bases) for index, bases in self._bases]
        return np.concatenate(parts, axis=None)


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

"""The reference's run on a recording's gradients, and probes: other runs that are just as right."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import array_api_compat.numpy
import numpy as np
from numpy.typing import NDArray

from shampoo_ref import NonFiniteError
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Backend
from shampoo_ref.conformance.replay.recording import EPSILONS, RecordingError, Track
from shampoo_ref.conformance.replay.rounding import ONE_ROUNDING, NarrowMuon, NoisyBackend
from shampoo_ref.methods import SOAP, Muon
from shampoo_ref.runtime.guards import BadStepError
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.pure import start
from shampoo_ref.runtime.run_step import take_step
from shampoo_ref.runtime.state import State

Floats = NDArray[np.float64]

# Probes come in pairs with opposite errors. If a sort or a threshold is within reach of a pair's
# errors, one of the two then crosses it.
_PAIRS = 3
# A probe's errors, in machine epsilons: above real ones, to cross any threshold that those do.
_NOISE = 2
# How many times further from the reference than any probe a right run may be.
_MARGIN = 4
# Muon's iteration has no thresholds and is imitated closely, so it needs less of both.
_NARROW_MUON_MARGIN = 2
# With float64 state, this much noise drowns SOAP's rules with c, and makes their choices at random.
_UNPINNING_NOISE = 30 * EPSILONS["float64"] ** 0.75


class Follower:
    """It keeps its own state, but takes each step from the recorded parameter."""

    def __init__(self, track: Track, methods: Sequence[Method], backend: Backend) -> None:
        self._track, self._methods, self._backend = track, methods, backend
        self.state = State(())

    def update(self, k: int) -> Floats:
        """The update of step k + 1. Call it for each step in turn."""
        track, method = self._track, self._methods[k]
        before = wide(track.before[k])
        grad = wide(-track.grads[k] if track.conventions.maximize else track.grads[k])
        decay, shrink = method.weight_decay, 0.0
        if track.conventions.decay != "before":
            method = dataclasses.replace(method, weight_decay=0.0)
        if track.conventions.decay == "coupled":
            grad = wide(grad + decay * before)
        # The authors' SOAP leaves its first step before it comes to the decay.
        if track.conventions.decay == "after" and (k > 0 or not is_soap(method)):
            shrink = method.lr * decay
        try:
            if k == 0:
                arrays = {track.name or "params": before}
                self.state = start(self._backend, method, arrays, in_place=False)
            model = Model(self._backend, self.state, [before], [grad])
            take_step([method], self.state, model)
        except (BadStepError, NonFiniteError, ValueError, MemoryError) as error:
            raise RecordingError(f"the reference refuses step {k + 1}: {error}") from None
        return wide(model.params[0] - before - shrink * model.params[0])


class Probes(NamedTuple):
    followers: list[Follower]
    margin: float

    def deviations(self, k: int, expected: Floats) -> list[Floats]:
        """Each probe's distance from the reference's update, times the margin."""
        found = []
        for follower in list(self.followers):
            try:
                found.append(wide(self.margin * (follower.update(k) - expected)))
            except RecordingError:  # Noise took it over a limit. The others still speak.
                self.followers.remove(follower)
        return found


def reference(track: Track) -> Follower:
    return Follower(track, track.methods, Backend(array_api_compat.numpy))


def rounding_probes(track: Track) -> Probes:
    """Runs that round differently."""
    first, u = track.methods[0], track.epsilon
    iterates = isinstance(first, Muon) and not first.diagonal and first.iterations != "exact"
    if iterates and u > EPSILONS["float32"]:
        # Such code keeps its momentum in the parameter's dtype.
        state_u = max(EPSILONS[first.state_dtype], track.precision[0])
        methods = [NarrowMuon(**method.values(), boost=u / state_u) for method in track.methods]
        # With few singular values, the errors do not average out, and their size varies more.
        rank = min(track.grads.shape[1:3]) if track.grads.ndim > 2 else 1
        margin = _NARROW_MUON_MARGIN + _MARGIN / rank
        return _probes(track, methods, ONE_ROUNDING * state_u, margin)
    return _probes(track, track.methods, _NOISE * u, _MARGIN)


def basis_probes(track: Track) -> Probes:
    """Runs of SOAP that leave the basis of a null space to rounding, as the authors' code does."""
    if not is_soap(track.methods[0]) or track.conventions.basis == "pinned":
        return Probes([], _MARGIN)
    methods = [dataclasses.replace(method, state_dtype="float64") for method in track.methods]
    return _probes(track, methods, max(_NOISE * track.epsilon, _UNPINNING_NOISE), _MARGIN)


def is_soap(method: Method) -> bool:
    return isinstance(method, SOAP) and not method.diagonal


def wide(array: Any) -> Floats:
    return np.array(array, dtype=np.float64, order="C")


def _probes(track: Track, methods: Sequence[Method], noise: float, margin: float) -> Probes:
    # The noise stands for any solver's error, and would only keep an iteration from converging.
    if "solver" in methods[0].declarations():
        methods = [method.updated({"solver": "eigh"}) for method in methods]
    backends = (NoisyBackend(sign * noise, seed) for seed in range(_PAIRS) for sign in (1, -1))
    return Probes([Follower(track, methods, backend) for backend in backends], margin)

"""What a description computes on a probe, and how far a right run may be from that."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shampoo_ref.conformance.conventions import acting, port_with
from shampoo_ref.conformance.family import family_for, load_family
from shampoo_ref.conformance.identify.boxes import FLOAT32_EPSILON, Observation, Probe
from shampoo_ref.conformance.model import Description, Floats, Precision, Profile
from shampoo_ref.conformance.oracle.float64 import Perturbed, Wide
from shampoo_ref.conformance.ports.plain import Block, Mixin, PlainPort, Run, Shape

# What is allowed on top of rounding, for numbers that were fitted and for iterative solvers.
BASE_TOLERANCE = 3e-4
ROUNDING: dict[Precision, float] = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}
# A step whose tolerance is larger says too little to count as judged.
LOOSEST: dict[Precision, float] = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.3}
# The errors of a run that imitates rounding, in machine epsilons. They are above real ones, so
# that they cross any threshold that those do.
NOISE = 3.5
MARGIN = 4
# Muon's iteration has no thresholds and is imitated closely, so it needs less.
_NARROW_MARGIN = 2
_PAIRS = 2
# With a tolerance above this, the step is rounding noise, which has no bound.
_ALL_NOISE = 1.0
_TYPICAL_SHARE = 0.45


class _Supported(PlainPort):
    """It computes on a probe's support alone, since the other slices of each block stay zero."""

    probe: Probe

    def cut(self, shape: Shape, given: dict[str, Floats]) -> list[Block]:
        if self.probe.start.shape == shape:
            return super().cut(shape, given)
        position = np.full(shape, -1)
        position[self.probe.index] = np.arange(self.probe.start.size).reshape(
            self.probe.start.shape
        )
        blocks = []
        for index in self.places(shape):
            inside = position.ravel()[index]
            if inside.max() >= 0:
                used = [np.unique(indices) for indices in np.nonzero(inside >= 0)]
                blocks.append(Block(inside[np.ix_(*used)], {}, index.shape))
        return blocks

    def length(self, array: Floats, axis: int) -> int:
        is_block = array.ndim == len(self.block.shape)
        return self.block.shape[axis] if is_block else super().length(array, axis)

    def first_factor(self: Any, identity: Floats) -> Floats:
        """As the quiet steps leave it."""
        faded = self.factor_weights()[0] ** self.probe.quiet
        return np.asarray(faded * cast(Any, super()).first_factor(identity))

    def start_at_identity(self: Any, grad: Floats) -> None:
        """KL-Shampoo's roots are those of the last quiet step that refreshed."""
        cast(Any, super()).start_at_identity(grad)
        now = self.k
        for k in range(self.probe.quiet, 0, -1):
            self.k = k
            if self.refreshes():
                for axis, exponent in self.kl_powers(grad.ndim):
                    factor = self.state[f"root{axis}"] * self.betas()[1] ** self.k
                    self.state[f"root{axis}"] = self.kl_root(factor, exponent)
                break
        self.k = now


class Model:
    """A description at work on one probe. It keeps its own state, but not its own parameter.

    `schedule` is as in `Observation`. `rounding` is the arithmetic that makes the `noise`.
    """

    def __init__(
        self,
        description: Description,
        probe: Probe,
        schedule: Sequence[dict[str, Any]] = (),
        noise: "Noise | None" = None,
        rounding: Mixin = Perturbed,
    ) -> None:
        algorithm, self._options = description.algorithm, description.options
        ever = self._options | {n: x for step in schedule for n, x in step.items() if x}
        family = load_family(family_for(algorithm, ever))
        mistakes = [port for port in family.mistakes if port.__name__ in description.mistakes]
        conventions = acting(description.conventions, algorithm, ever)
        arithmetic: list[Mixin] = [_Supported, rounding, Wide] if noise else [_Supported, Wide]
        self.port = port_with(family.plain, conventions, mistakes, arithmetic)
        cast(_Supported, self.port).probe = probe
        if noise:
            cast(Perturbed, self.port).disturb(*noise)
        self.port.prepare(
            algorithm, self._options, cast(Profile, ever.get("state_dtype", "float64"))
        )
        self.run = Run(self.port.cut(probe.shape, {}), probe.quiet)
        self._schedule, self._lr = schedule, self.port.lr

    def update(self, param: Floats, grad: Floats, at: int) -> Floats:
        """That of the next step, which is `at` in the schedule. The arrays are flat."""
        if self._schedule:
            scheduled = self._schedule[at]
            now = self._options | scheduled | {"lr": self._lr * scheduled.get("lr", 1)}
            given = {n: x for n, x in now.items() if x is not None or n not in scheduled}
            self.port.options = self.port.read(given)
        return self.port.advance(self.run, param, grad)


class Noise(NamedTuple):
    """The arguments of `Perturbed.disturb`."""

    seed: int
    size: float
    of_iteration: float


def opposite_pairs(count: int, size: float, of_iteration: float) -> Iterator[Noise]:
    """If a sort or a threshold is within reach of a pair's errors, one of the two crosses it."""
    for seed in range(count):
        yield Noise(seed, size, of_iteration)
        yield Noise(seed, -size, -of_iteration)


def narrow_margin(shape: Sequence[int]) -> float:
    """For Muon in 16 bits. With few singular values, the errors do not average out."""
    return _NARROW_MARGIN + MARGIN / (min(shape[:2]) if len(shape) > 1 else 1)


def predict(description: Description, seen: Observation, noise: Noise | None = None) -> Floats:
    """Each step's update, from the parameter that was seen. It is NaN where there is none."""
    updates = np.full(seen.before.shape, math.nan)
    grads = seen.probe.grads.reshape(updates.shape)
    try:
        with np.errstate(all="ignore"):
            model = Model(description, seen.probe, seen.schedule, noise)
            for k, (param, grad) in enumerate(zip(seen.before, grads, strict=True)):
                updates[k] = model.update(param, grad, k)
    except (ArithmeticError, LookupError, ValueError):  # A guess need not fit every shape.
        pass
    return updates


def norms(rows: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", rows, rows)))


@functools.lru_cache(maxsize=256)
def sizes(seen: Observation) -> Floats:
    """What each step's error is relative to.

    That is the update's norm, unless cancellation or the parameter's own rounding is larger.
    """
    own = np.nan_to_num(norms(seen.updates), posinf=0)
    earlier = np.concatenate([[0], own[:-1]])
    rounding = 2 * seen.epsilon * np.nan_to_num(norms(seen.before), posinf=0) / BASE_TOLERANCE
    found = np.maximum(own, 0.1 * earlier) + rounding
    return np.asarray(np.where(found > 0, found, found.max() or 1))


class Judgement(NamedTuple):
    """For each step that was looked at. One that is not judged could differ unseen."""

    errors: Floats
    tolerances: Floats
    is_judged: Floats

    @property
    def parting(self) -> int | None:
        """The first step that differs, counted from 0."""
        differing = np.flatnonzero(~(self.errors <= self.tolerances))
        return int(differing[0]) if len(differing) else None


def judge(description: Description, seen: Observation) -> Judgement:
    expected = predict(description, seen)
    errors = norms(expected - seen.updates) / sizes(seen)
    allowed = np.full(len(errors), BASE_TOLERANCE)
    loosest = LOOSEST[description.precision]
    if not np.all(errors <= BASE_TOLERANCE):
        allowed = tolerances(description, seen, expected)
        if description.precision != "float32" and len(errors) > 2:
            # Noise seldom comes near its bound, but a slightly different algorithm always does.
            allowed *= _TYPICAL_SHARE if np.median(errors / allowed) > _TYPICAL_SHARE else 1
        # A few runs tell little of how large a large error can get.
        allowed = np.where(allowed > loosest, 3 * allowed, allowed)
        allowed = np.where(allowed > 3 * _ALL_NOISE, np.finfo(float).max, allowed)
    lengths = norms(seen.updates)
    with np.errstate(over="ignore"):
        is_judged = (allowed * sizes(seen) <= 3 * loosest * lengths) & (allowed <= loosest)
    return Judgement(errors, allowed, is_judged | (lengths == 0))


def tolerances(description: Description, seen: Observation, expected: Floats) -> Floats:
    is_narrow = description.precision != "float32"
    size = NOISE * FLOAT32_EPSILON
    noises = opposite_pairs(_PAIRS, size, ROUNDING[description.precision] if is_narrow else size)
    deviations = [norms(predict(description, seen, noise) - expected) for noise in noises]
    furthest = np.nan_to_num(np.max(deviations, axis=0), nan=math.inf)
    # Relative to the expected update, so that a wrong one cannot change its own tolerance.
    furthest = furthest / sizes(dataclasses.replace(seen, updates=expected))
    if not is_narrow:
        return np.asarray(BASE_TOLERANCE + MARGIN * furthest)
    # The steps are much alike, and in a long run some step's few samples are all small by chance.
    pooled = np.maximum(furthest, np.median(furthest))
    return np.asarray(BASE_TOLERANCE + narrow_margin(seen.probe.start.shape) * pooled)

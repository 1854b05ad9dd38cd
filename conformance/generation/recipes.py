"""A generated case: a few numbers from which its arrays, outputs and tolerance all follow."""

import functools
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from shampoo_ref.conformance.conventions import concerning
from shampoo_ref.conformance.generation import gradients
from shampoo_ref.conformance.generation.drafts import single
from shampoo_ref.conformance.generation.tolerances import SAMPLES, ceiling, float64_tolerance
from shampoo_ref.conformance.model import (
    Array,
    Case,
    Floats,
    NarrowDtype,
    Option,
    Parameter,
    Profile,
    Vector,
    narrowed,
)
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, IllPosed
from shampoo_ref.conformance.port import Capabilities

# Deriving every tolerance takes minutes, so `regenerate` stores the slow ones here.
FITS = Path(__file__).with_name("fits.json")
THOROUGH_KINDS = ("real", "longest", "crowd")
_ATTEMPTS = 4
_NARROW_ATTEMPTS = 32  # Most draws round some entry too near a tie.
_THOROUGH_SAMPLES = 1  # Over so many numbers, errors hardly vary.
_ABSENT = {(0, 0), (1, 2), (1, 3), (2, 3)}  # For each of three parameters, steps with no gradient.

# The attempt that was well-conditioned enough, and its tolerance. None if none was.
Fit = tuple[int, float] | None


class Recipe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`extra` names what the case has of protocol 2, and gives it three equal parameters, unless
    `others` lists the shapes after the first. `scale` and `pattern` change the gradients. Every
    third parameter has `own_options`, or else they take those of `in_turn`.
    """

    algorithm: str
    kind: str
    profile: Profile
    options: dict[str, Option]
    shape: tuple[int, ...]
    steps: int
    seed: int = 0
    scale: float = 1.0
    extra: str = ""
    own_options: dict[str, Option] = {}
    others: tuple[tuple[int, ...], ...] = ()
    in_turn: tuple[dict[str, Option], ...] = ()
    pattern: str = ""
    start_scale: float = 1.0
    resume_after: tuple[int, ...] = ()
    param_dtype: NarrowDtype | None = None
    through_zero: bool = False  # Whether the schedules of `lr` and `weight_decay` reach 0.

    @property
    def id(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:8]
        name = "-".join(filter(None, [self.pattern, "x".join(map(str, self.shape)), digest]))
        return f"{self.algorithm}/{self.kind}/{name}"

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, *self.others] if self.others or not self.extra else [self.shape] * 3

    def case(self, attempt: int = 0) -> Case:
        """Each attempt draws new arrays, and has a larger ε or δ, to condition it better."""
        # Unlike a Generator, a RandomState gives the same numbers in every release of NumPy.
        random = np.random.RandomState([self.seed, attempt, *self.shape])
        options = dict(self.options)
        for name in ("eps", "delta"):
            if isinstance(value := options.get(name), float):
                options[name] = value * 4.0 ** (attempt % _ATTEMPTS)
        params = [Array.of(self._start(random, shape)) for shape in self.shapes]
        grads = [self._gradients(random, at, shape) for at, shape in enumerate(self.shapes)]
        case = Case(
            id=self.id,
            tier="trajectory",
            algorithm=self.algorithm,
            options=options,
            resume_after=list(self.resume_after),
            param_dtype=self.param_dtype,
        )
        if len(params) == 1:
            return replace(case, param=params[0], gradients=[*map(Array.of, grads[0])])

        if self.extra == "nonfinite":
            grads[1][0].flat[-1], grads[-1][self.steps // 2].flat[0] = math.inf, math.nan
        absent = _ABSENT if self.extra == "missing_gradients" else ()
        own = self.in_turn or ({}, self.own_options, {})
        parameters = [
            Parameter(
                # In this order, the names are not sorted.
                name=f"layer{at}" if self.others else "abc"[at],
                param=params[at],
                gradients=[
                    None if (at % 3, k) in absent else Array.of(g) for k, g in enumerate(of)
                ],
                options=own[at % len(own)],
            )
            for at, of in enumerate(grads)
        ]
        schedule = _schedule(options, self.steps) if self.extra == "schedules" else {}
        if self.through_zero:
            schedule |= _through_zero(options, self.steps)
        return replace(case, parameters=parameters, schedule=schedule)

    def about(self) -> str:
        listed = [f"{name}={value}" for name, value in self.options.items()]
        listed += [f"{self.pattern} gradients"] * bool(self.pattern)
        listed += filter(None, [self.extra])
        return f"{self.steps} generated steps with {', '.join(listed)}"

    def _start(self, random: np.random.RandomState, shape: tuple[int, ...]) -> Floats:
        if not self.param_dtype:
            return single(random.standard_normal(shape) / 8)
        # Near zero, 16-bit numbers lie so close together that the step's rounding would show.
        sizes = self.start_scale * random.uniform(0.375, 1, shape)
        return narrowed(sizes * random.choice([-1, 1], shape), self.param_dtype)

    def _gradients(self, random: np.random.RandomState, at: int, shape: tuple[int, ...]) -> Floats:
        found = self.scale * gradients.draw(random, shape, self.steps, self.pattern, at)
        return narrowed(found, self.param_dtype) if self.param_dtype else single(found)


def vector_of(recipe: Recipe, claims: Capabilities, deadline: float = math.inf) -> Vector | None:
    """For a port with these conventions. None if the case is too ill-conditioned to judge by."""
    conventions = concerning(claims.conventions, recipe.case()) if claims.conventions else {}
    oracle = Float64Oracle(recipe.profile, conventions, deadline=deadline)
    if recipe.id in _stored_fits() and not conventions:
        stored = _stored_fits()[recipe.id]
        vector = _attempt(recipe, oracle, *stored) if stored else None
    else:
        vector = next((vector for _, vector in _well_conditioned(recipe, oracle)), None)
    has_bases = recipe.algorithm == "soap" and "diagonal" not in recipe.options
    if vector and has_bases and claims.has_rule("rank_rule"):
        # Whoever reads this vector from a file needs the shift.
        return replace(vector, rules=sorted({*vector.rules, "rank_rule"}))
    return vector


def fit(recipe: Recipe) -> Fit:
    found = _well_conditioned(recipe, Float64Oracle(recipe.profile))
    return next(((at, vector.tolerances[recipe.profile]) for at, vector in found), None)


def _well_conditioned(recipe: Recipe, oracle: Float64Oracle) -> Iterator[tuple[int, Vector]]:
    for attempt in range(_NARROW_ATTEMPTS if recipe.param_dtype else _ATTEMPTS):
        if vector := _attempt(recipe, oracle, attempt):
            yield attempt, vector


def _attempt(
    recipe: Recipe, oracle: Float64Oracle, attempt: int, tolerance: float | None = None
) -> Vector | None:
    case = recipe.case(attempt)
    oracle.rules.clear()
    try:
        expected = oracle.expected(case)
    except (IllPosed, np.linalg.LinAlgError):
        return None
    rules = sorted(oracle.rules)
    if tolerance is None:
        samples = _THOROUGH_SAMPLES if recipe.kind in THOROUGH_KINDS else SAMPLES
        tolerance = float64_tolerance(oracle, case, samples, expected)
    if tolerance > ceiling(recipe.profile):
        return None
    return Vector(
        case=case,
        about=recipe.about(),
        rules=rules,
        tolerances={recipe.profile: tolerance},
        expected=Array.of_outputs(expected),
        conventions=oracle.conventions,
    )


@functools.cache
def _stored_fits() -> dict[str, Fit]:
    return msgspec.json.decode(FITS.read_bytes(), type=dict[str, Fit])


def _schedule(options: dict[str, Option], steps: int) -> dict[str, list[Option]]:
    """Dyadic multiples of the first values, so that float32 holds them."""
    multiples = [1 - (k % 4) / 8 for k in range(steps)]
    return {
        name: [(multiple * np.array(options[name])).tolist() for multiple in multiples]
        for name in ("lr", "weight_decay", "betas")
        if name in options
    }


def _through_zero(options: dict[str, Any], steps: int) -> dict[str, list[Option]]:
    """Each starts at 0, as a warm-up does, and comes back to it."""
    multiples = {"lr": (0, 0.5, 1, 1, 0, 1), "weight_decay": (0, 0, 1, 0.5, 1, 0)}
    return {
        name: [options[name] * cycle[k % len(cycle)] for k in range(steps)]
        for name, cycle in multiples.items()
        if name in options
    }

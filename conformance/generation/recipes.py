"""A generated case: a few numbers from which its arrays, outputs and tolerance all follow."""

import functools
import hashlib
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from shampoo_ref.conformance.conventions import concerning
from shampoo_ref.conformance.generation.drafts import single
from shampoo_ref.conformance.generation.tolerances import ceiling, float64_tolerance
from shampoo_ref.conformance.model import Array, Case, Floats, Option, Parameter, Profile, Vector
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, IllPosed
from shampoo_ref.conformance.port import Capabilities

# The tolerances of large and long cases take minutes to derive, so `regenerate` stores them here.
FITS = Path(__file__).with_name("fits.json")
_ATTEMPTS = 4

# The attempt that was well-conditioned enough, and its tolerance. None if none was.
Fit = tuple[int, float] | None


class Recipe(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`extra` names what the case has of protocol 2. `scale` multiplies the gradients."""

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

    @property
    def id(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:8]
        return f"{self.algorithm}/{self.kind}/{'x'.join(map(str, self.shape))}-{digest}"

    def case(self, attempt: int = 0) -> Case:
        """Each attempt draws new arrays, and has a larger ε, which makes it better conditioned."""
        # Unlike a Generator, a RandomState gives the same numbers in every release of NumPy.
        random = np.random.RandomState([self.seed, attempt, *self.shape])
        options = {
            name: value * 4.0**attempt if name == "eps" and isinstance(value, float) else value
            for name, value in self.options.items()
        }
        given: dict[str, Any] = {"id": self.id, "tier": "trajectory", "algorithm": self.algorithm}
        shapes = [self.shape] if not self.extra else [self.shape] * 3
        params = [Array.of(single(random.standard_normal(shape) / 8)) for shape in shapes]
        grads = [single(self.scale * _gradients(random, shape, self.steps)) for shape in shapes]
        if not self.extra:
            return Case(
                **given, options=options, param=params[0], gradients=[*map(Array.of, grads[0])]
            )

        if self.extra == "nonfinite":
            grads[1][0].flat[-1], grads[2][self.steps // 2].flat[0] = math.inf, math.nan
        absent = {(0, 0), (1, 2), (1, 3), (2, 3)} if self.extra == "missing_gradients" else ()
        parameters = [
            Parameter(
                name="abc"[at],
                param=params[at],
                gradients=[None if (at, k) in absent else Array.of(g) for k, g in enumerate(of)],
                options=self.own_options if at == 1 else {},
            )
            for at, of in enumerate(grads)
        ]
        schedule = _schedule(options, self.steps) if self.extra == "schedules" else {}
        return Case(**given, options=options, parameters=parameters, schedule=schedule)

    def about(self) -> str:
        listed = ", ".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.steps} generated steps with {listed}" + f", and {self.extra}" * bool(
            self.extra
        )


def vector_of(recipe: Recipe, claims: Capabilities) -> Vector | None:
    """For a port with these conventions. None if the case is too ill-conditioned to judge by."""
    stored, conventions = (
        _stored_fits(),
        concerning(claims.conventions, recipe.case()) if claims.conventions else {},
    )
    found = stored[recipe.id] if recipe.id in stored and not conventions else fit(recipe, claims)
    if found is None:
        return None
    case, oracle = recipe.case(found[0]), Float64Oracle(recipe.profile, conventions, claims.rules)
    try:
        expected = oracle.expected(case)
    except IllPosed:  # It was not when its tolerance was derived, under other rules.
        return None
    return Vector(
        case=case,
        about=recipe.about(),
        rules=sorted(oracle.rules),
        tolerances={recipe.profile: found[1]},
        expected=[{name: Array.of(array) for name, array in step.items()} for step in expected],
        conventions=conventions,
    )


def fit(recipe: Recipe, claims: Capabilities) -> Fit:
    for attempt in range(_ATTEMPTS):
        oracle = Float64Oracle(recipe.profile, claims.conventions, claims.rules)
        tolerance = float64_tolerance(oracle, recipe.case(attempt))
        if tolerance <= ceiling(recipe.profile):
            return attempt, tolerance
    return None


@functools.cache
def _stored_fits() -> dict[str, Fit]:
    return msgspec.json.decode(FITS.read_bytes(), type=dict[str, Fit])


def _gradients(random: np.random.RandomState, shape: tuple[int, ...], steps: int) -> Floats:
    """Like a network's: along each axis the covariance is dense, with eigenvalues 1, 1/2, 1/3, …

    Their size varies, and their mean swings, so that a long run's parameter stays small.
    """
    swings = np.cos(np.arange(steps) / 4).reshape(-1, *[1] * len(shape))
    grads = random.standard_normal((steps, *shape)) + swings * random.standard_normal(shape) / 2
    for axis, size in enumerate(shape, 1):
        at = np.arange(size)
        cosines = np.cos(np.pi * np.outer(random.permutation(size) + 0.5, at + 0.5) / size)
        mixing = cosines * np.sqrt(2 / size / (at + 1))
        grads = np.moveaxis(np.moveaxis(grads, axis, -1) @ mixing.T, -1, axis)
    sizes = 2 ** random.uniform(-1, 1, steps) / np.sqrt(np.sum(grads**2) / steps)
    return np.asarray(grads * sizes.reshape(-1, *[1] * len(shape)))


def _schedule(options: dict[str, Option], steps: int) -> dict[str, list[Option]]:
    """Dyadic multiples of the first values, so that float32 holds them."""
    multiples = [1 - (k % 4) / 8 for k in range(steps)]
    return {
        name: [(multiple * np.array(options[name])).tolist() for multiple in multiples]
        for name in ("lr", "weight_decay", "betas")
        if name in options
    }

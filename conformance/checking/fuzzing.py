"""Draw fresh cases until the time is up, and shrink the first that fails."""

import random
import time
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shampoo_ref.conformance.checking.trial import Trial, try_case
from shampoo_ref.conformance.generation.design import designers
from shampoo_ref.conformance.generation.levels import ALWAYS_GIVEN, EACH_AXIS, effective
from shampoo_ref.conformance.generation.recipes import Recipe, vector_of
from shampoo_ref.conformance.model import Profile
from shampoo_ref.conformance.port import Port

_SHRINKING_SECONDS = 60


def fuzz(port: Port, seed: int, seconds: float, profiles: Sequence[Profile]) -> Iterator[Trial]:
    """At least one case is drawn. The last trial is the smallest failure, if there is one."""
    claims, rng, deadline = port.capabilities(), random.Random(seed), time.monotonic() + seconds
    found = designers(replace(claims, profiles=[p for p in claims.profiles if p in profiles]), seed)
    while found:
        recipe = rng.choice(found).fresh(rng)
        if trial := _try(port, recipe):
            if trial.result.verdict == "failed":
                yield _shrink(port, recipe, trial)
                return
            yield trial
        if time.monotonic() >= deadline:
            return


def _try(port: Port, recipe: Recipe) -> Trial | None:
    vector = vector_of(recipe, port.capabilities())
    return try_case(port, vector, recipe.profile) if vector else None


def _shrink(port: Port, recipe: Recipe, failure: Trial) -> Trial:
    deadline = time.monotonic() + _SHRINKING_SECONDS
    smaller = _smaller(recipe, failure)
    while (
        not failure.stopped and time.monotonic() < deadline and (candidate := next(smaller, None))
    ):
        trial = _try(port, candidate)
        if trial and trial.result.verdict == "failed":
            failure, smaller = trial, _smaller(candidate, trial)
    return failure


def _smaller(recipe: Recipe, failure: Trial) -> Iterator[Recipe]:
    """The boldest changes first."""
    shape, options = recipe.shape, recipe.options

    def changed(shape: tuple[int, ...], options: dict[str, object]) -> Recipe:
        # Such a list has one entry for each merged axis, which a change could make wrong.
        listed = [n for n in ("exponents", "block_size") if isinstance(options.get(n), list)]
        options = options | dict.fromkeys(listed, EACH_AXIS)
        return replace(
            recipe, shape=shape, options=effective(recipe.algorithm, options, shape, recipe.profile)
        )

    if (first := failure.result.step or recipe.steps // 2 or 1) < recipe.steps:
        yield replace(recipe, steps=first)
    if recipe.extra:
        yield replace(recipe, extra="", own_options={})
    for name in sorted(options.keys() - set(ALWAYS_GIVEN)):
        yield changed(shape, {other: value for other, value in options.items() if other != name})
    for share in (1, 2, 8, max(shape)):
        for axis, length in enumerate(shape):
            if length > 1:
                shorter = max(1, length - max(1, length // share))
                yield changed((*shape[:axis], shorter, *shape[axis + 1 :]), dict(options))
    for steps in dict.fromkeys([recipe.steps // 2, recipe.steps - 1]):
        if steps:
            yield replace(recipe, steps=steps)

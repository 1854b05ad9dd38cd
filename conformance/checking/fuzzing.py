"""Draw fresh cases until the time is up, and shrink the first that fails."""

import contextlib
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from shampoo_ref.conformance.checking.trial import Trial, try_case
from shampoo_ref.conformance.generation.design import (
    ALWAYS_GIVEN,
    EACH_AXIS,
    Designer,
    designers,
    effective,
)
from shampoo_ref.conformance.generation.gradients import PATTERNS
from shampoo_ref.conformance.generation.recipes import Recipe, vector_of
from shampoo_ref.conformance.model import DEFAULT_FEATURES, Profile
from shampoo_ref.conformance.oracle.exact import block_indices
from shampoo_ref.conformance.port import Port

_LEAST_SHRINKING_SECONDS = 3  # Even if a case fails just as the time runs out.
# The oracle then takes under a second for a run, so a deadline is seen soon after it passes.
_MOST_WORK, _WORK_OF_A_CALL = 4e8, 60**3


def fuzz(port: Port, seed: int, seconds: float, profiles: Sequence[Profile]) -> Iterator[Trial]:
    """The last trial is the smallest failure, if there is one."""
    claims, rng, deadline = port.capabilities(), random.Random(seed), time.monotonic() + seconds
    found = designers(replace(claims, profiles=[p for p in claims.profiles if p in profiles]), seed)
    with contextlib.suppress(TimeoutError):
        while found and time.monotonic() < deadline:
            recipe = fresh(rng.choice(found), rng)
            if trial := _try(port, recipe, deadline):
                if trial.result.verdict == "failed":
                    yield _shrink(port, recipe, trial, deadline)
                    return
                yield trial


def fresh(designer: Designer, rng: random.Random) -> Recipe:
    """Any options, shape, length and features. Large cases are short, and long ones small."""
    while True:
        recipe = _with_features(designer, _one_parameter(designer, rng), rng)
        if _work(recipe) <= _MOST_WORK:
            return recipe


def _one_parameter(designer: Designer, rng: random.Random) -> Recipe:
    profile, order = rng.choice(designer.profiles), rng.choice(designer.orders)
    entries, steps = rng.choice([(40, 300), (100, 40), (100, 12), (2000, 6), (30000, 3)])
    longest = min(round(2 * entries ** (1 / order)), 300)
    shape = tuple(rng.randint(1 + (order == 1), longest) for _ in range(order))
    if designer.algorithm == "soap" and order == 2:
        shape = (min(shape),) * 2
    levels = designer.levels
    names = rng.sample(sorted(levels), len(levels))
    options = {name: rng.choice(levels[name]) for name in names if rng.random() < 0.6}
    for name in sorted(options.keys() & {"block_size", "max_dim", "refresh_every", "start_step"}):
        is_length = name in ("block_size", "max_dim")
        span = (max(shape) // 3 + 1, max(shape)) if is_length else (2, max(2, steps // 2))
        options[name] = options[name] and rng.randint(*span)
    if options.get("batch_axes"):
        options["batch_axes"] = [rng.randrange(-1, order)]
    made = designer.recipe("fresh", profile, shape, rng.randint(2, steps), options)
    pattern = rng.choice(sorted(PATTERNS)) if rng.random() < 0.3 else ""
    return replace(made, seed=rng.randrange(2**31), pattern=pattern)


def _with_features(designer: Designer, recipe: Recipe, rng: random.Random) -> Recipe:
    has, fields = designer.claims.has_feature, dict[str, Any]()
    if has("several_parameters") and math.prod(recipe.shape) <= 200 and rng.random() < 0.5:
        fields["extra"] = rng.choice(list(filter(has, DEFAULT_FEATURES)))
        if fields["extra"] == "own_options":
            fields["own_options"] = {"lr": 0.25}
        # A list of lengths fits only one shape.
        if has("mixed_shapes") and not isinstance(recipe.options.get("block_size"), list):
            fields["others"] = (recipe.shape[::-1], recipe.shape) if len(recipe.shape) == 2 else ()
    if has("resume") and rng.random() < 0.3:
        fields["resume_after"] = (rng.randrange(1, recipe.steps),)
    return replace(recipe, **fields)


def _work(recipe: Recipe) -> float:
    """Roughly the multiplications in a run."""
    work = 0.0
    for shape in recipe.shapes:
        for block in block_indices(shape, recipe.options):
            lengths = [block.size] if recipe.algorithm == "full_matrix_adagrad" else block.shape
            work += sum(n * n * max(n, block.size // n) + _WORK_OF_A_CALL for n in lengths)
    return work * recipe.steps


def _try(port: Port, recipe: Recipe, deadline: float) -> Trial | None:
    vector = vector_of(recipe, port.capabilities(), deadline)
    return try_case(port, vector, recipe.profile) if vector else None


def _shrink(port: Port, recipe: Recipe, failure: Trial, deadline: float) -> Trial:
    deadline = max(deadline, time.monotonic() + _LEAST_SHRINKING_SECONDS)
    smaller = _smaller(recipe, failure)
    with contextlib.suppress(TimeoutError):
        while not failure.stopped and (candidate := next(smaller, None)):
            trial = _try(port, candidate, deadline)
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
        kept = effective(recipe.algorithm, options, shape, recipe.profile)
        others = (shape[::-1], shape) if recipe.others else ()
        return replace(recipe, shape=shape, options=kept, others=others)

    def shortened(steps: int) -> Recipe:
        resume_after = tuple(k for k in recipe.resume_after if k < steps)
        return replace(recipe, steps=steps, resume_after=resume_after)

    if (first := failure.result.step or recipe.steps // 2 or 1) < recipe.steps:
        yield shortened(first)
    if recipe.extra:
        yield replace(recipe, extra="", own_options={}, others=())
    if recipe.resume_after:
        yield replace(recipe, resume_after=())
    if recipe.pattern:
        yield replace(recipe, pattern="")
    for name in sorted(options.keys() - set(ALWAYS_GIVEN)):
        yield changed(shape, {other: value for other, value in options.items() if other != name})
    for share in (1, 2, 8, max(shape)):
        for axis, length in enumerate(shape):
            if length > 1:
                shorter = max(1, length - max(1, length // share))
                yield changed((*shape[:axis], shorter, *shape[axis + 1 :]), dict(options))
    for steps in dict.fromkeys([recipe.steps // 2, recipe.steps - 1]):
        if steps:
            yield shortened(steps)

"""The kinds of generated case that need a feature of protocol 2."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

from msgspec.structs import replace

from shampoo_ref.conformance.generation.design import ANY_GRAFT, Designer, Shape
from shampoo_ref.conformance.generation.recipes import Recipe
from shampoo_ref.conformance.model import DEFAULT_FEATURES, Feature, NarrowDtype, Profile

_USUAL = {"weight_decay": 0.25, "refresh_every": 3, "bias_correction": True}
_OWN = {
    **{"lr": 0.25, "weight_decay": 0.5, "betas": [0.25, 0.75], "eps": 0.125, "delta": 0.5},
    **{"refresh_every": 2, "bias_correction": False, "iterations": 3, "block_size": 4},
}
# They share a count of entries, a length, or a shape with a parameter that is not beside them.
# No side exceeds the product of the others by more than 1, so SOAP has no basis to choose.
_MIXED: list[Shape] = [
    *((5, 4), (4, 5), (20,), (4, 4), (2, 5, 2), (5, 4), (4,), (4, 3), (), (1, 2), (4, 5)),
]
_MIXED_IN_BLOCKS: list[Shape] = [(8, 4), (4, 4), (4, 8), (8,), (8, 4)]
_MIXED_IN_BFLOAT16: list[Shape] = [(98, 46), (46, 98), (61, 61), (49, 92), (98, 46), (46, 2, 49)]


def models(designer: Designer) -> Iterator[Recipe]:
    if designer.claims.has_feature("several_parameters"):
        yield from _three_alike(designer)
        yield from _many_alike(designer)
        if designer.claims.has_feature("own_options"):
            yield from _one_option_apart(designer)
        if designer.claims.has_feature("mixed_shapes"):
            yield from _mixed(designer)


def _three_alike(designer: Designer) -> Iterator[Recipe]:
    """One case for each feature."""
    claims, profile = designer.claims, designer.profiles[0]
    shape = designer.small_shape(profile, designer.orders[0])
    own = _OWN | {"nesterov": designer.algorithm != "muon"}
    own = {name: value for name, value in own.items() if designer.has(name, value)}
    if profile == "bfloat16" or (designer.algorithm == "muon" and len(shape) > 2):
        own.pop("block_size", None)
    for extra in filter(claims.has_feature, DEFAULT_FEATURES):
        more = {"own_options": own} if extra == "own_options" else {}
        yield designer.recipe("model", profile, shape, 8, _USUAL, extra=extra, **more)
    if claims.has_feature("schedules"):
        yield designer.recipe(
            "model", profile, shape, 8, _USUAL, extra="schedules", through_zero=True
        )
    if claims.has_option(designer.algorithm, "on_nonfinite", "skip"):
        made = designer.recipe("model", profile, shape, 8, _USUAL, extra="nonfinite")
        made.options["on_nonfinite"] = "skip"
        yield made
        yield from _nonfinite_apart(designer, made)


def _nonfinite_apart(designer: Designer, alike: Recipe) -> Iterator[Recipe]:
    """One bad gradient skips the step of other buckets, and of other launches, too."""
    if alike.profile == "bfloat16":
        return
    shapes = list(filter(designer.takes, _MIXED))
    if designer.claims.has_feature("mixed_shapes") and len(shapes) > 1:
        yield replace(alike, shape=shapes[0], others=tuple(shapes[1:]))
    yield replace(alike, others=(alike.shape,) * 69, steps=4)


def _many_alike(designer: Designer) -> Iterator[Recipe]:
    """More than a launch holds, and then a dozen whose gradients and counts of steps differ."""
    made = _alike(designer, "model", designer.in_turn(0), 70, 4, {"weight_decay": 0.25})
    yield replace(made, **_irregular(designer))
    made = _alike(designer, "model", designer.in_turn(-1), 12, 8, _USUAL | {"graft": ANY_GRAFT})
    yield replace(made, pattern="assorted", **_irregular(designer))


def _one_option_apart(designer: Designer) -> Iterator[Recipe]:
    """Equal shapes, which a bucket would hold together if its key left that option out."""
    profile = designer.in_turn(0)
    shape = designer.small_shape(profile, designer.orders[0])
    shared = {"graft": ANY_GRAFT}
    base = designer.recipe("model", profile, shape, 5, shared)
    owns: list[dict[str, Any]] = [{}]
    for name, values in designer.levels.items():
        changed = designer.recipe("model", profile, shape, 5, shared | {name: values[-1]}).options
        if name in changed and changed[name] != base.options.get(name):
            owns.append({name: changed[name]})
    yield replace(base, others=(shape,) * (len(owns) - 1), in_turn=tuple(owns))


def crowd(designer: Designer) -> Iterator[Recipe]:
    """For a thorough check: more parameters than a byte counts, and then many blocks in each."""
    if designer.claims.has_feature("several_parameters"):
        yield _alike(designer, "crowd", designer.in_turn(0), 260, 2, {})
        profile, others = designer.in_turn(0), ((14, 6),) * 52
        if profile != "bfloat16":
            yield from designer.if_claimed(
                "crowd", profile, (14, 6), 2, {"block_size": 2}, others=others
            )


def _alike(
    designer: Designer, kind: str, profile: Profile, count: int, steps: int, options: Any
) -> Recipe:
    shape = designer.small_shape(profile, designer.orders[0])
    if profile == "bfloat16" and len(shape) == 2:
        shape, steps = shape if count <= 12 else (29, 67), min(steps, 60 // count + 1)
    return designer.recipe(kind, profile, shape, steps, options, others=(shape,) * (count - 1))


def _irregular(designer: Designer) -> dict[str, Any]:
    """The fields of a recipe whose parameters differ in as many ways as the port allows."""
    fields: dict[str, Any] = {}
    if designer.claims.has_feature("missing_gradients"):
        fields["extra"] = "missing_gradients"
    if designer.claims.has_feature("own_options"):
        # No launch's size is a multiple of five.
        names = [name for name in ("lr", "weight_decay") if name in designer.levels]
        fields["in_turn"] = tuple(dict.fromkeys(names, (at + 2) / 16) for at in range(5))
    return fields


def _mixed(designer: Designer) -> Iterator[Recipe]:
    """The second model's blocks have one shape, though its parameters do not."""
    plans = [(_MIXED, _USUAL), (_MIXED_IN_BLOCKS, {"block_size": 4, "graft": ANY_GRAFT})]
    for at, (shapes, options) in enumerate(plans):
        if (profile := designer.in_turn(at)) == "bfloat16":
            shapes, options = _MIXED_IN_BFLOAT16, {"weight_decay": 0.25}
        if len(shapes := list(filter(designer.takes, shapes))) > 1:
            more = {"others": tuple(shapes[1:])} | (_irregular(designer) if at else {})
            yield designer.recipe("model", profile, shapes[0], 5, options, **more)


# Between them, they have every entry of every algorithm's state.
_SAVED: list[dict[str, Any]] = [
    _USUAL,
    {"graft": ANY_GRAFT, "refresh_every": 3, "start_step": 3, "nesterov": True, "block_size": 4},
    {"diagonal": True, "graft_beta": 0.9375},
]
_DOZEN = {"block_size": 2, "refresh_every": 3}
_SLOW = _USUAL | {"betas": [0.875, 255 / 256]}
# With F = 3, the next step refreshes after some of these, and needs the stored roots after others.
_RESUME_AFTER = (1, 4, 5, 7)


def resume(designer: Designer) -> Iterator[Recipe]:
    if not designer.claims.has_feature("resume"):
        return
    saving = {"resume_after": _RESUME_AFTER}
    for profile in designer.profiles:
        shape = designer.small_shape(profile, designer.orders[0])
        yield designer.recipe("resume", profile, shape, 9, _SAVED[0], **saving)
    if "mixed" in designer.profiles and designer.algorithm in ("adamw_shampoo", "shampoo"):
        # Only an ill-conditioned factor shows a state that came back in the parameters' dtype.
        weak = {"eps": 2.0**-24}
        yield from designer.if_claimed("resume", "mixed", (9, 1), 9, weak, pattern="drop", **saving)
    profile = designer.in_turn(0)
    shape = designer.small_shape(profile, designer.orders[0])
    for options in _SAVED[1:]:
        blocked = (8, 4) if len(shape) == 2 and profile != "bfloat16" else shape
        given = blocked if designer.has("block_size", 4) else shape
        yield designer.recipe("resume", profile, given, 9, options, **saving)
    if profile != "bfloat16":
        # A dozen blocks do not sort as their names do, and bfloat16 does not hold the count 259.
        yield from designer.if_claimed("resume", profile, (8, 6), 6, _DOZEN, resume_after=(1, 4))
        yield designer.recipe("resume", profile, shape, 266, _SLOW, resume_after=(259,))
    if designer.claims.has_feature("several_parameters"):
        made = _alike(
            designer, "resume", designer.in_turn(-1), 12, 8, _USUAL | {"graft": ANY_GRAFT}
        )
        early = tuple(k for k in _RESUME_AFTER if k < made.steps)
        yield replace(made, resume_after=early, **_irregular(designer))


# Each change of F falls on a step that refreshes under only one of its two values.
_INTERVALS = (
    [[1, 2], [9, 3], [15, 4], [21, 1]],
    [[1, 5], [4, 3], [10, 7]],
    [[1, 1], [5, 6], [8, 1], [13, 5]],
)


def intervals(designer: Designer) -> Iterator[Recipe]:
    if designer.claims.has_feature("refresh_schedules") and designer.has("refresh_every", 2):
        grafts: list[dict[str, Any]] = [{}, {"graft": ANY_GRAFT, "start_step": 5}]
        for at, (schedule, more) in enumerate(itertools.product(_INTERVALS, grafts)):
            profile = designer.in_turn(at // 2)
            shape = designer.small_shape(profile, designer.orders[0])
            yield designer.recipe(
                "intervals", profile, shape, 24, {"refresh_every": schedule} | more
            )


# A usual update is then about half of the gap between two numbers of the dtype.
_NARROW_RATES: dict[NarrowDtype, float] = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_TINY = 2.0**-13  # Some weights are then below float16's least normal number.
_OVERFLOWING = 2.0**10  # The squares of such gradients are beyond float16.


def narrow(designer: Designer) -> Iterator[Recipe]:
    """Updates that only the carry keeps, and then larger ones, which need the step's precision."""
    profiles = [profile for profile in designer.distinct_profiles() if profile != "bfloat16"]
    for dtype, rate in _NARROW_RATES.items():
        if not (profiles and designer.claims.has_feature(cast(Feature, f"{dtype}_parameters"))):
            continue
        shape = designer.small_shape(profiles[0], designer.orders[0])
        # The more entries are rounded, the sooner one comes too near a tie.
        steps = 32 if dtype == "bfloat16" else 8
        options: dict[str, Any] = {"lr": rate, "weight_decay": 0.25}
        yield designer.recipe("narrow", profiles[0], shape, steps, options, param_dtype=dtype)
        scale = 1.0 if designer.algorithm == "kl_shampoo" else _OVERFLOWING
        options = {"lr": 4 * rate, "graft": ANY_GRAFT} | designer.at_scale(scale)
        made = designer.recipe("narrow", profiles[-1], shape, 6, options, param_dtype=dtype)
        saves = designer.claims.has_feature("resume")
        yield replace(made, scale=scale, resume_after=(2, 4) if saves else ())
        yield from _narrow_with_others(designer, profiles[0], dtype, rate)


def _narrow_with_others(
    designer: Designer, profile: Profile, dtype: NarrowDtype, rate: float
) -> Iterator[Recipe]:
    """The carry beside AdamW's step, on float16's subnormal numbers, and in a model."""
    shape = designer.small_shape(profile, designer.orders[0])
    adamw = {"lr": rate * 5 / 16, "diagonal": True, "graft_beta": 0.9375}
    yield from designer.if_claimed("narrow", profile, shape, 6, adamw, param_dtype=dtype)
    small = {"lr": rate * _TINY}
    yield designer.recipe("narrow", profile, shape, 6, small, param_dtype=dtype, start_scale=_TINY)
    if designer.claims.has_feature("several_parameters"):
        made = designer.recipe("narrow", profile, shape, 6, {"lr": rate}, param_dtype=dtype)
        has_gaps = designer.claims.has_feature("missing_gradients")
        yield replace(made, extra="missing_gradients" if has_gaps else "several_parameters")

"""The kinds of generated case that have one parameter, and need no feature."""

import itertools
from collections.abc import Iterator
from typing import Any

from shampoo_ref.conformance.generation.design import ANY_GRAFT, Designer, Shape
from shampoo_ref.conformance.generation.gradients import PATTERNS
from shampoo_ref.conformance.generation.recipes import Recipe

Plan = tuple[Shape, dict[str, Any]]

_STALE = {"refresh_every": 2, "bias_correction": True, "nesterov": True}
_SUBSPACE_EPS = 0.25  # SOAP divides the rounding errors outside a subspace by its ε.
_GRAFTED = {"graft": ANY_GRAFT, "refresh_every": 3}

# Those that the pairwise design lacks: square, wide and thin. The second list is for bfloat16.
_OTHER_SHAPES = [(6, 6), (3, 8), (9, 1)], [(61, 61), (46, 98), (150, 15)]


def shapes(designer: Designer) -> Iterator[Recipe]:
    """Muon's scale depends on the shape, so each of its values meets each shape."""
    if 2 not in designer.orders or designer.algorithm in ("soap", "full_matrix_adagrad"):
        return
    for profile in (p for p in designer.profiles if p in (designer.profiles[0], "bfloat16")):
        for shape in _OTHER_SHAPES[profile == "bfloat16"]:
            for scale in designer.levels.get("scale", [None]):
                yield designer.recipe("shapes", profile, shape, 3, {"scale": scale})


# Whatever is computed for each block, row or entry must stay apart from its neighbours'.
_PARTED: list[Plan] = [
    ((8, 4), {"block_size": 4, "weight_decay": 0.25, **_GRAFTED}),
    ((4, 5, 4), {"batch_axes": [0], "weight_decay": 0.25, "refresh_every": 3}),
    ((8, 4), {"max_dim": 5}),
    ((8, 4), {"diagonal": True, "graft_beta": 0.9375}),
    ((8, 4), {"iterations": "exact"}),
    ((6,), {}),
    ((2, 1), {}),
    ((4, 3, 4), {}),
]
_PARTED_IN_BFLOAT16: list[Plan] = [
    ((98, 46), {"block_size": 49}),
    ((4, 29, 46), {"batch_axes": [0]}),
]
_OF_PARTS = ("dead_slices", "late_part", "paused_part", "signs", "jump", "uneven_rows")
_SCALES = (2.0**-20, 2.0**-8, 2.0**12)


def structure(designer: Designer) -> Iterator[Recipe]:
    """Each pattern of gradients meets fresh roots in every profile, and stale ones."""
    first, last = designer.in_turn(0), designer.in_turn(-1)
    settings: list[Any] = [(each, {"weight_decay": 0.25}) for each in designer.distinct_profiles()]
    if designer.has("refresh_every", 3):
        settings += [(first, {"refresh_every": 3, "bias_correction": True})]
    if "graft" in designer.levels:
        settings += [(last, _GRAFTED)]
    for profile, options in settings:
        shape = designer.small_shape(profile, designer.orders[0])
        for pattern in PATTERNS:
            yield designer.recipe("structure", profile, shape, 8, options, pattern=pattern)
        for scale in _SCALES:
            scaled = options | designer.at_scale(scale)
            yield designer.recipe("structure", profile, shape, 8, scaled, scale=scale)
    for profile, (shape, options) in _in_turn(designer, _PARTED, _PARTED_IN_BFLOAT16):
        for pattern in _OF_PARTS:
            yield from designer.if_claimed("structure", profile, shape, 8, options, pattern=pattern)


_TENSORS: list[Plan] = [
    ((3, 5, 3), {"block_size": 2}),
    ((4, 4, 4, 4), {"block_size": 2, **_GRAFTED}),
    ((2, 3, 2, 2, 3), {"weight_decay": 0.25}),
    ((4, 4, 6), {"block_size": [[1, 3], 2, 3]}),
    ((6, 2, 3), {"merge": "first", "block_size": 3, "refresh_every": 3}),
    ((2, 2, 2, 4, 2), {"merge": 4}),
    ((3, 6, 4), {"max_dim": 5, "relative_ridge": 0.125}),
    ((7, 7), {"block_size": 5, "max_dim": 3}),
    ((4, 3, 5), {"batch_axes": [1], **_GRAFTED}),
    ((4, 5, 3), {"batch_axes": [-1]}),
    ((2, 4, 5, 3), {"batch_axes": [0, -1]}),
    ((3, 3, 2, 3), {"batch_axes": [0], "relative_ridge": 0.125}),
    ((6, 2, 3, 2), {"batch_axes": [-1], "merge": "first", "block_size": 3, "p": 3.0}),
    ((6, 2, 3, 2), {"batch_axes": [-1], "merge": "first", "block_size": 3}),
    # More of them than a launch, or a byte, holds.
    ((35, 4, 5), {"batch_axes": [0], **_GRAFTED}),
    ((40, 30), {"block_size": 2, "graft": ANY_GRAFT}),
]
_TENSORS_IN_BFLOAT16: list[Plan] = [
    ((29, 3, 46), {"batch_axes": [1]}),
    ((35, 16, 24), {"batch_axes": [0]}),
    ((288, 256), {"block_size": 16}),
    ((46, 3, 2, 2, 5), {}),
]
# `p` and `q` must change nothing here.
_NOT_MATRICES: list[Plan] = [
    ((3, 4, 5), {"p": 3.0}),
    ((2, 3, 2, 2), {"q": 1.0}),
    ((5,), {"p": 3.0}),
]


def tensors(designer: Designer) -> Iterator[Recipe]:
    """Options that act on axes, where every axis is long enough to feel them."""
    for profile, (shape, options) in _in_turn(designer, _TENSORS, _TENSORS_IN_BFLOAT16):
        steps = 5 if "refresh_every" in options or designer.algorithm == "soap" else 2
        yield from designer.if_claimed("tensors", profile, shape, steps, options)
    for profile, (shape, options) in _in_turn(designer, _NOT_MATRICES, []):
        if designer.takes(shape) and all(itertools.starmap(designer.has, options.items())):
            made = designer.recipe("tensors", profile, shape, 3, {})
            made.options.update(options)
            yield made


# No length is a multiple of any tile. The last has enough state to be written in place.
_LARGE: list[Plan] = [
    ((293, 37), {}),
    ((43, 271), {"weight_decay": 0.25, **_STALE}),
    ((19, 67, 7), {}),
    ((151, 139), {"graft": "adam", **_STALE}),
    ((67 * 3, 7), {"block_size": 3}),
    ((13 * 293,), {"block_size": 293}),
]
_OWN_LARGE: dict[str, list[Plan]] = {
    "full_matrix_adagrad": [((293,), {}), ((19, 13), {}), *_LARGE[-2:]],
    "soap": [((37, 37), {"refresh_every": 2}), ((293, 37), {"max_dim": 200}), _LARGE[2]],
}


def large(designer: Designer) -> Iterator[Recipe]:
    """The first runs in every profile, and the others take turns."""
    for at, (shape, options) in enumerate(_OWN_LARGE.get(designer.algorithm, _LARGE)):
        steps = 5 if designer.algorithm == "soap" or "refresh_every" in options else 2
        for profile in [designer.in_turn(at + 1)] if at else designer.distinct_profiles():
            given = options | _small_eps(designer, profile)
            yield from designer.if_claimed("large", profile, shape, steps, given)
    if designer.algorithm == "soap":
        for at, (shape, options) in enumerate(_LARGE[:2]):
            given = options | {"refresh_every": 2, "eps": _SUBSPACE_EPS}
            yield from designer.if_claimed(
                "large", designer.in_turn(at), shape, 5, given, pattern="subspace"
            )


_LONG: list[dict[str, Any]] = [
    {
        "refresh_every": 7,
        "bias_correction": True,
        "betas": [0.875, 255 / 256],
        "weight_decay": 0.25,
    },
    {"refresh_every": 7, "graft": "adam", "start_step": 300, "betas": [0.875, 255 / 256]},
]


def long(designer: Designer) -> Iterator[Recipe]:
    profiles = designer.distinct_profiles()
    for at, options in enumerate(_LONG if designer.has("graft", "adam") else _LONG[:1]):
        for profile in profiles[: 1 if at else None]:
            shape = designer.small_shape(profile, designer.orders[0])
            if profile != "bfloat16":
                yield designer.recipe("long", profile, shape, 640, options)
            elif len(shape) == 2:  # A smaller array is too noisy, and a longer run too large.
                yield designer.recipe("long", profile, (29, 67), 280, {"betas": options["betas"]})


# None has 1 as its fixed point, so each still shows after all the others.
_NINE_QUINTICS = [[2 - at / 8, -1.25 + at / 8, (31 - at) / 128] for at in range(9)]


def iterations(designer: Designer) -> Iterator[Recipe]:
    """More of Muon's iterations than its usual five, each with coefficients of its own."""
    options = {"iterations": len(_NINE_QUINTICS), "coefficients": _NINE_QUINTICS}
    if all(itertools.starmap(designer.has, options.items())):
        profile = designer.in_turn(0)
        shape = designer.small_shape(profile, designer.orders[0])
        yield designer.recipe("iterations", profile, shape, 2, options)


def faint(designer: Designer) -> Iterator[Recipe]:
    """An ε in Muon's norm shows only where the gradients are faint."""
    for profile in designer.distinct_profiles() if designer.algorithm == "muon" else ():
        shape = designer.small_shape(profile, designer.orders[0])[::-1]
        yield designer.recipe("faint", profile, shape, 8, {}, scale=2.0**-32)
        yield designer.recipe("faint", profile, shape, 8, {"nesterov": False}, scale=2.0**-24)


# Only for a thorough check

_MANY_PARTS: list[Plan] = [
    ((1032, 72), {"block_size": 8}),
    ((263, 16, 16), {"batch_axes": [0]}),
]
_REAL: list[Plan] = [
    ((1031, 131), {"weight_decay": 0.25, "relative_ridge": 2.0**-10}),
    ((131, 1031), {"graft": ANY_GRAFT, **_STALE}),
    ((67, 1031), {"refresh_every": 2}),
    ((1031,), {}),
    ((3, 1031, 5), {}),
    ((67, 61, 5, 7), {}),
    ((1031, 67), {"block_size": 1024}),
    ((4099, 19), {"max_dim": 1024}),
    ((1031, 131), {"diagonal": True, "graft_beta": 0.9375}),
    ((1031, 67), {"iterations": "exact"}),
]
_COSTLIEST: list[Plan] = [((1033, 1031), {}), ((5, 2053), {})]
# AdaGrad's factor has a side for each entry of a block.
_REAL_FOR_ADAGRAD: list[Plan] = [
    ((1031,), {}),
    ((37, 29), {"weight_decay": 0.25}),
    ((1031, 1), {}),
]


def real(designer: Designer) -> Iterator[Recipe]:
    """Sides above 1,024 and blocks above 65,536 entries, in as few steps as show each option."""
    if designer.algorithm == "soap":
        yield from _real_for_soap(designer)
        return
    is_adagrad = designer.algorithm == "full_matrix_adagrad"
    plans = _REAL_FOR_ADAGRAD if is_adagrad else _REAL + _COSTLIEST
    for at, (shape, options) in enumerate(plans + _MANY_PARTS):
        profile = designer.in_turn(at)
        steps = 3 if "refresh_every" in options else 1 if (shape, options) in _COSTLIEST else 2
        given = options | _small_eps(designer, profile)
        yield from designer.if_claimed("real", profile, shape, steps, given)


def _real_for_soap(designer: Designer) -> Iterator[Recipe]:
    """Step 1 sets the bases, step 2 refreshes them, and step 3 shows that."""
    for at, (shape, options) in enumerate(_REAL + _MANY_PARTS):
        given = options | {"refresh_every": 1, "eps": _SUBSPACE_EPS}
        pattern = "" if len(shape) == 1 or (shape, options) in _MANY_PARTS else "subspace"
        yield from designer.if_claimed(
            "real", designer.in_turn(at), shape, 3, given, pattern=pattern
        )
    # Only a factor of full rank has all of its basis to sort.
    dense = {"refresh_every": 1, "eps": _SUBSPACE_EPS}
    for side in (131, 263):
        yield from designer.if_claimed("real", designer.in_turn(0), (side, side), 3, dense)


_SLOW = 1 - 2.0**-11  # Its powers are still far from 0 at the last step.
_LONGEST: list[tuple[int, dict[str, Any]]] = [
    (4200, {"refresh_every": 7, "bias_correction": True, "betas": [0.875, _SLOW]}),
    (2200, {"bias_correction": True, "betas": [_SLOW, _SLOW], "weight_decay": 0.25}),
    (2200, {"graft": ANY_GRAFT, "graft_beta": _SLOW, "start_step": 2100, "refresh_every": 3}),
    (2200, {"diagonal": True, "graft_beta": _SLOW, "betas": [0.875, _SLOW]}),
    (2200, {"refresh_every": 1031, "betas": [0.875, 255 / 256]}),
]


def longest(designer: Designer) -> Iterator[Recipe]:
    """Past step 2,048, where float16 stops counting."""
    for at, (steps, options) in enumerate(_LONGEST):
        profile = designer.in_turn(at)
        shape = designer.small_shape(profile, designer.orders[0])
        if profile == "bfloat16":  # It needs a larger array, so one run must do.
            shape, steps, options = (29, 67), 2100, {"betas": [0.875, _SLOW]}
        if "graft" not in options or "graft" in designer.levels:
            has_bases = designer.algorithm == "soap" and "diagonal" not in options
            pattern = "long_pause" if has_bases else "long_wait"
            saves = (2049,) * designer.claims.has_feature("resume")
            yield from designer.if_claimed(
                "longest", profile, shape, steps, options, pattern=pattern, resume_after=saves
            )


def _in_turn(
    designer: Designer, plans: list[Plan], in_bfloat16: list[Plan]
) -> Iterator[tuple[Any, Plan]]:
    """Each plan with a profile. bfloat16 has plans of its own, since it needs larger arrays."""
    profiles = [profile for profile in designer.distinct_profiles() if profile != "bfloat16"]
    yield from zip(itertools.cycle(profiles), plans, strict=False)
    if "bfloat16" in designer.profiles:
        yield from (("bfloat16", plan) for plan in in_bfloat16)


def _small_eps(designer: Designer, profile: str) -> dict[str, float]:
    """A large array has weak directions, which the usual ε would hide."""
    return {"eps": 2.0**-24} if profile == "float64" and "eps" in designer.base else {}

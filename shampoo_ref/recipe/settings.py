"""The options that `recommended` gives each role. docs/training.md shows how they were chosen."""

import math
from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import Any

from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.algorithms.method import LAYOUT
from shampoo_ref.backend import Shape
from shampoo_ref.recipe.roles import Role
from shampoo_ref.runtime.tiling import tile

RECOMMENDED: Mapping[str, Any] = MappingProxyType(
    {
        "betas": (0.8, 0.95),
        "nesterov": True,
        "bias_correction": True,
        "exponents": 0.5,
        "relative_ridge": 3e-3,
        "graft": "adam",
        "graft_gain": 3.0,
        "refresh_every": 10,
        "block_size": 1024,
    }
)

# Of a weight's 56 bytes, its two moments take 16 and a carry 4. The factors and their roots take
# 16 for each of their entries, which leaves room for this many.
_FACTOR_ENTRIES_PER_WEIGHT = 2.25


def checked(options: Mapping[str, Any], given: Container[str]) -> dict[str, Any]:
    """All the options. The names of those that the user has `given` decide about `exponents`."""
    for name in (*LAYOUT, "diagonal"):
        if type(options[name]) is not int if name == "block_size" else options.get(name):
            raise TypeError(
                f"recommended chooses each parameter's {name} from its role, so say it with "
                "roles={pattern: role}. Here block_size can only be the longest side of a block, "
                "as a plain integer"
            )
    has_sides = options.get("p") or options.get("q")
    return dict(options) | ({"exponents": None} if has_sides and "exponents" not in given else {})


def recommended_options(
    name: str, shape: Shape, role: Role, options: Mapping[str, Any]
) -> dict[str, Any]:
    """What differs for this parameter from the optimizer's own options."""
    longest, gain = options["block_size"], options["graft_gain"]
    if role.kind == "output":  # It sets the scale of the loss, and keeps AdamW's own step.
        return {"diagonal": True, "graft_gain": 1.0}
    if role.is_diagonal:
        return {"diagonal": True, "graft_gain": 2 * gain, "weight_decay": 0.0}
    is_folded = len(shape) - len(role.batch_axes or ()) > 2
    layout = {"batch_axes": role.batch_axes, "merge": role.merge if is_folded else None}
    try:
        merged = tile(shape, *map(as_builtin, (role.batch_axes, role.merge)), None).merged
    except (TypeError, ValueError) as error:
        raise ValueError(f"parameter {name!r}: {error}") from None
    size = block_size(merged[bool(role.batch_axes) :], longest)
    return layout | {"block_size": size} | dict(role.given or {})


def mixed_options(role: Role, merge: Any = None) -> dict[str, Any]:
    """The layout that a weight needs, beyond that of an optimizer whose own is `merge`."""
    layout: dict[str, Any] = {"batch_axes": role.batch_axes} if role.batch_axes else {}
    if role.kind == "attention" and isinstance(merge, str) and merge != role.merge:
        layout["merge"] = role.merge
    return layout | dict(role.given or {})


def block_size(shape: Shape, longest: int) -> int:
    """The longest blocks whose state fits. Squares come first: they part a fused Q, K and V."""
    if len(shape) < 2 or 0 in shape:
        return 2  # A vector's factors have this many entries for each weight.
    short, long = min(shape), max(shape)
    square = math.ceil(short / math.ceil(short / longest))
    if short % square == long % square == 0:
        return square
    sizes = {math.ceil(side / count) for side in shape for count in range(1, side + 1)}
    return next(n for n in sorted(sizes, reverse=True) if n <= longest and _fits(shape, n))


def _fits(shape: Shape, size: int) -> bool:
    regions = tile(shape, None, None, size).regions
    entries = sum(region.blocks * sum(n * n for n in region.block) for region in regions)
    return size == 1 or entries <= _FACTOR_ENTRIES_PER_WEIGHT * math.prod(shape)

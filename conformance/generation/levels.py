"""The values that generated cases give each option, read from the options' declarations."""

import re
from typing import Any

from shampoo_ref.algorithms.declarations import Declaration
from shampoo_ref.conformance.model import Option
from shampoo_ref.conformance.oracle.run import array_shape
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS

# They change no update, or else they belong to the composite step, whose combinations are stored.
UNGENERATED = {
    "state_dtype",
    "state_device",
    "solver",
    "on_nonfinite",
    "max_iterations",
    "seed",
    "log_metrics",
}
_COMPOSITE = {"l1", "l2_norm", "squared_l2", "radius", "lower", "upper"}
EACH_AXIS = "one for each axis"
_LEAST_IN_BFLOAT16 = 15  # A matrix with a shorter side is too noisy.

# Numbers that matter at the cases' sizes. They are dyadic, so that float32 holds them.
_NUMBERS: dict[str, list[Any]] = {
    "lr": [0.5, 0.125],
    "betas": [[0.75, 0.875], [0.5, 0.9375]],
    "eps": [2.0**-6, 2.0**-10],
    "delta": [0.25, 1.0],
    "weight_decay": [0.25],
    "batch_axes": [[0]],
    "block_size": [4, EACH_AXIS],
    "relative_ridge": [0.125],
    "graft_gain": [2.5],
    "coefficients": [[3.0, -3.25, 1.25]],
    "merge": [6],
    "max_dim": [3],
    "start_step": [4],
    "exponents": [0.375, EACH_AXIS],
    "p": [1.0, 3.0],
    "q": [1.0, 4.0],
    "graft_eps": [2.0**-4],
}
_FOR_ANY_OTHER = (0.5, 3, [0.5, 0.75])  # An option gets the first of these that it accepts.
ALWAYS_GIVEN = ("lr", "betas", "eps", "delta")
_OF_GRAFTING = {"graft_beta", "graft_eps", "graft_gain"}
_WITH_DIAGONAL = {"diagonal", "weight_decay", "nesterov", "block_size", *_OF_GRAFTING}


def levels(claims: Capabilities, algorithm: str) -> dict[str, list[Any]]:
    """Each claimed option's values. None stands for leaving it out."""
    found = {}
    for name, declared in METHODS[algorithm].declarations().items():
        if name in UNGENERATED | _COMPOSITE or only_refuses(algorithm, name):
            continue

        def accepts(value: Any, rule: Any = declared.rule) -> bool:
            return bool(rule.accepts(tuple(value) if isinstance(value, list) else value))

        numbers = _NUMBERS.get(name) or [*filter(accepts, _FOR_ANY_OTHER)][:1]
        if name == "eps" and algorithm == "muon":  # It serves only `diagonal`.
            numbers = [None, 2.0**-6]
        values = [v for v in (*numbers, *words_of(declared)) if v is None or v != declared.default]
        values = [v for v in values if v is None or _is_claimed(claims, algorithm, name, v)]
        if any(value is not None for value in values):
            found[name] = values if name in ALWAYS_GIVEN else [None, *values]
    return found


def words_of(declared: Declaration) -> list[Any]:
    """The strings and the flags that an option accepts."""
    return [
        *re.findall(r"'(\w+)'", declared.rule.allowed),
        *filter(declared.rule.accepts, (True, False)),
    ]


def base_options(claims: Capabilities, algorithm: str) -> dict[str, Option]:
    """Those that every case gives."""
    first = {name: values[0] for name, values in levels(claims, algorithm).items()}
    return {name: value for name, value in first.items() if value is not None}


def only_refuses(algorithm: str, name: str) -> bool:
    return (algorithm, name) == ("full_matrix_adagrad", "max_dim")


def effective(
    algorithm: str, options: dict[str, Any], shape: tuple[int, ...], profile: str
) -> dict[str, Option]:
    """Without what is refused or changes nothing. Of p, q and exponents, the first stays."""
    kept = {name: value for name, value in options.items() if value is not None}
    if len(shape) < 2 or kept.get("diagonal"):
        kept.pop("batch_axes", None)
    if profile == "bfloat16" and "batch_axes" in kept:
        lengths = array_shape(shape, {"batch_axes": kept["batch_axes"]})
        if len(lengths) != 2 or min(lengths) < _LEAST_IN_BFLOAT16:
            del kept["batch_axes"]
    if algorithm == "muon" and len(array_shape(shape, kept)) > 2:  # It is folded whole.
        kept = {name: value for name, value in kept.items() if name not in ("merge", "block_size")}
    merged = array_shape(shape, kept)
    powers = [name for name in kept if name in ("p", "q", "exponents")]
    idle = set(powers[1:]) | ({"p", "q"} if len(merged) != 2 else set())
    if merged == shape["batch_axes" in kept :]:
        idle.add("merge")
    if kept.get("diagonal"):
        idle |= kept.keys() - _WITH_DIAGONAL - set(ALWAYS_GIVEN)
    elif kept.get("graft") in (None, "sgd"):
        idle |= {"graft_beta", "graft_eps"}
    if "graft" not in kept:
        idle |= {"start_step"} if kept.get("diagonal") else {"start_step", "graft_gain"}
    if kept.get("graft") == "adagrad":
        idle.add("graft_beta")
    if profile == "bfloat16" and kept.get("iterations") == "exact":
        idle.add("iterations")
    if kept.get("iterations") == "exact":
        idle.add("coefficients")
    if kept.get("exponents") == EACH_AXIS:
        kept["exponents"] = [(3 - axis % 3) / 8 for axis in range(len(merged))]
    if kept.get("block_size") == EACH_AXIS:  # The last axis is cut unevenly, the short piece first.
        *others, last = merged
        kept["block_size"] = [
            *[None] * len(others),
            [n for n in (last // 2, last - last // 2) if n],
        ]
        idle |= {"block_size"} if kept.get("diagonal") else set()
    return {name: value for name, value in kept.items() if name not in idle}


def _is_claimed(claims: Capabilities, algorithm: str, name: str, value: Any) -> bool:
    return claims.has_option(algorithm, name, [0.0] if value == EACH_AXIS else value)

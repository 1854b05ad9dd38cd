"""Which of a model's linear layers give its outputs."""

import re
from collections.abc import Mapping

from shampoo_ref.backend import Shape

_NAMED = re.compile(r"(.*_)?head|classifier|logits.*|output(_layer)?|unembed.*|embed_out|readout")
_ATTENTION = re.compile(r"att(ention|n)|multi_?head")
_BLOCK = re.compile(r"(layers?|blocks?|(^|\.)h)[._]?\d+$")


def output_layers(linear: Mapping[str, Shape], in_order: bool) -> set[str]:
    """Those that are named as such, or else the last. `linear` has (inputs, outputs) by name.

    A layer in one of the model's repeated blocks is never an output layer.
    """
    names = list(linear) if in_order else sorted(linear, key=_by_number)
    twins: dict[str, list[Shape]] = {}
    for name in names:
        twins.setdefault(_stem(name, keep=2), []).append(linear[name])
    outer = [name for name in names if not _in_block(name, linear[name], twins)]
    named = {_head(name): name for name in outer if _head(name)}
    if named or not outer:
        return set(named.values())
    if in_order:
        return {names[-1]} & set(outer)
    # A tree's keys are sorted, so only numbers or widths can show which layer is last.
    outer = [name for name in outer if "embed" not in name.lower()]
    if len(set(map(_stem, outer))) > 1:
        inputs = {shape[0] for shape in linear.values()}
        outer = [name for name in outer if linear[name][1] not in inputs]
    return set(outer[-1:])


def _head(name: str) -> str:
    """The start of the name, up to a part that calls it an output layer."""
    parts = name.lower().split(".")[:-1]
    found = [at for at, part in enumerate(parts) if _NAMED.fullmatch(part)]
    return ".".join(parts[: found[0] + 1]) if found and not _ATTENTION.search(name.lower()) else ""


def _in_block(name: str, shape: Shape, twins: Mapping[str, list[Shape]]) -> bool:
    shapes, parts = twins[_stem(name, keep=2)], name.lower().split(".")
    if len(shapes) > 1:
        return shapes.count(shape) > 1
    return any(_BLOCK.search(".".join(parts[:end])) for end in range(1, len(parts) - 1))


def _stem(name: str, keep: int = 0) -> str:
    """The name without its numbers, except in the last `keep` parts."""
    parts = name.split(".")
    cut = max(len(parts) - keep, 0)
    return ".".join([*(re.sub(r"\d+", "", part) for part in parts[:cut]), *parts[cut:]])


def _by_number(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in re.split(r"(\d+)", name)]

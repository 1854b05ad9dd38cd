"""Which of a model's linear layers give its outputs."""

import re
from collections.abc import Mapping, Sequence

from shampoo_ref.backend import Shape

_NAMED = re.compile(
    r"(.*_)?head|classifier|logits.*|output(_layer)?|unembed.*|(embed|conv)_out|readout"
)
_ATTENTION = re.compile(r"att(ention|n)|multi_?head")
_BLOCK = re.compile(r"(layers?|blocks?|(^|\.)h)[._]?\d+$")
_NEVER_LAST = re.compile(r"embed|cell|gru|lstm|rnn")


def output_layers(
    linear: Mapping[str, Shape], convolutions: Sequence[str], tables: set[int], in_order: bool
) -> set[str]:
    """Those that are named as such, or else the last linear one, if it is in no repeated block.

    `linear` has (inputs, outputs) by name, and `tables` has the widths of the embeddings.
    """
    names = list(linear) if in_order else sorted(linear, key=_by_number)
    twins: dict[str, list[Shape]] = {}
    for name in names:
        twins.setdefault(_stem(name, keep=2), []).append(linear[name])
    outer = [name for name in names if not _in_block(name, linear[name], twins)]

    def sinks(among: Sequence[str], of: Sequence[str]) -> list[str]:
        """Those whose outputs fit no other layer's inputs."""
        return [x for x in among if all(linear[x][1] != linear[y][0] for y in of if y != x)]

    found = {name for name in convolutions if _NAMED.fullmatch(name.lower().split(".")[-2:][0])}
    for head in set(map(_head, outer)) - {""}:
        within = [name for name in outer if _head(name) == head]
        if not any(_head(name) == head for name in found):
            found.add((sinks(within, within) or within)[-1])
    if found or not outer:
        return found
    if in_order:
        return {names[-1]} & set(outer)
    # A tree's keys are sorted, so only widths and numbers can show which layer is last.
    outer = [name for name in outer if not _NEVER_LAST.search(name.lower())]
    if len(outer) == 1:
        return set(outer)
    is_numbered = len(set(map(_stem, outer))) == 1 and linear[outer[-1]][1] not in tables
    return set((sinks(outer, names) or outer * is_numbered)[-1:])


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

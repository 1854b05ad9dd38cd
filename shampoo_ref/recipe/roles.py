"""The one rule that gives each parameter its role, in every framework. docs/guide.md words it."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shampoo_ref.algorithms.method import LAYOUT
from shampoo_ref.backend import Shape

KINDS = ("matrix", "convolution", "attention", "stack", "embedding", "output", "vector")

# A role by name pattern: one of KINDS, or the options that lay a matrix out.
Overrides = Mapping[str, str | Mapping[str, Any]] | None

_KERNELS = {"kernel": "last", "w": "last", "weight": "first"}  # The axis that has the outputs.
_BIAS = re.compile(r"(.*_)?bias|b")
_NORM = re.compile(r"scale|offset|gamma|beta")
_TABLE = re.compile(r"emb|w[tp]e$|token|(^|_)pos($|_|ition)")
_STACKED = re.compile(r"expert|scan|vmap")
_INTO_HEADS = re.compile(r"(w?_?([qkv]|qkv|kv)|query|key|value)(_?proj|_?dense)?")
_OUT_OF_HEADS = re.compile(r"w?_?(o|out|output)(_?proj|_?dense)?")


class Leaf(NamedTuple):
    """`layer` is the role that its layer's type implies, where the framework can tell."""

    name: str
    shape: Shape
    layer: str = ""


class Role(NamedTuple):
    kind: str
    merge: int | str | None = None
    batch_axes: tuple[int, ...] | None = None
    given: Mapping[str, Any] | None = None  # The layout that an override gave, or {} for a word.

    @property
    def is_diagonal(self) -> bool:
        return self.kind in ("embedding", "output", "vector")

    @property
    def label(self) -> str:
        return f"{self.kind} stack" if self.batch_axes and not self.is_diagonal else self.kind


def assign(leaves: Sequence[Leaf], overrides: Overrides, in_order: bool) -> dict[str, Role]:
    """Each leaf's role. `in_order` says that the leaves are listed as the model defines them."""
    chosen, depths = _match(leaves, overrides or {}), _stacked_axes(leaves)
    for leaf in leaves:
        if "stack" in str(chosen.get(leaf.name)).split() and len(leaf.shape) > 1 + bool(leaf.layer):
            depths[leaf.name] = max(depths[leaf.name], 1)
    inner = {leaf.name: leaf.shape[depths[leaf.name] :] for leaf in leaves}
    roles, unknown = {}, []
    for leaf in leaves:
        owner = leaf.name.rpartition(".")[0]
        bias = inner.get(f"{owner}.bias".lstrip(".")) or inner.get(f"{owner}.b".lstrip("."))
        role = _by_itself(leaf._replace(shape=inner[leaf.name]), bias)
        role = role and role._replace(batch_axes=tuple(range(depths[leaf.name])) or None)
        if leaf.name in chosen:
            role = _overridden(leaf, depths[leaf.name], role, chosen[leaf.name])
        if role is None:
            unknown.append(leaf)
        else:
            roles[leaf.name] = role
    if unknown:
        (name, shape, _), more = unknown[0], len(unknown) - 1
        raise ValueError(
            f"the layout of parameter {name!r}, shaped {shape}, cannot be known"
            + (f", nor those of {more} more" if more else "")
            + f". Pass roles={{{name!r}: 'stack'}} if its leading axes count layers, or else "
            "'convolution', 'attention', 'embedding', or a dict of batch_axes and merge"
        )
    if not any(role.kind == "output" for role in roles.values()):
        roles |= dict.fromkeys(_outputs(leaves, roles, in_order) - chosen.keys(), Role("output"))
    return roles


def _outputs(leaves: Sequence[Leaf], roles: Mapping[str, Role], in_order: bool) -> set[str]:
    linear, convolutions, tables = {}, [], set()
    for leaf in leaves:
        role, own = roles[leaf.name], leaf.name.rpartition(".")[2]
        is_kernel = not leaf.layer and own in _KERNELS and leaf.name != "w"  # Haiku's has an owner.
        if role.kind == "embedding":
            tables.add(leaf.shape[-1])
        elif role.kind == "convolution" and not role.batch_axes:
            convolutions.append(leaf.name)
        elif (is_kernel or leaf.layer == "matrix") and len(leaf.shape) == 2 and not role.batch_axes:
            linear[leaf.name] = leaf.shape if _outputs_axis(leaf) == "last" else leaf.shape[::-1]
    return output_layers(linear, convolutions, tables, in_order)


def _by_itself(leaf: Leaf, bias: Shape | None) -> Role | None:
    """The role of an array that is not stacked, or None if nothing tells."""
    shape, outputs = leaf.shape, _outputs_axis(leaf)
    *_, owner, own = ["", *leaf.name.lower().split(".")]
    if leaf.layer in ("embedding", "output") and len(shape) > 1:
        return Role(leaf.layer)
    if sum(length > 1 for length in shape) <= 1 or leaf.layer == "vector" or _BIAS.fullmatch(own):
        return Role("vector")
    if leaf.layer:
        return Role(leaf.layer, outputs)
    if own not in _KERNELS:
        if _NORM.fullmatch(own):
            return Role("vector")
        if _TABLE.search(own) or own.endswith("bias_table"):
            return Role("embedding")
        return Role("matrix", outputs) if len(shape) == 2 else None
    if len(shape) == 2:
        is_table = own == "weight" and bias is None and _TABLE.search(owner)
        return Role("embedding") if is_table else Role("matrix", outputs)
    if outputs == "first":  # Equinox's layers, of which only convolutions have more axes.
        return Role("convolution", outputs)
    if bias == shape[1:] or (len(shape) == 3 and _INTO_HEADS.fullmatch(owner)):
        return Role("attention", "first")
    if len(shape) == 3 and _OUT_OF_HEADS.fullmatch(owner):
        return Role("attention", "last")
    is_window = len(shape) > 3 and (shape[0] == shape[1] or shape[0] * shape[1] % 2 == 1)
    if _INTO_HEADS.fullmatch(owner) or _OUT_OF_HEADS.fullmatch(owner):
        is_window = is_window and max(shape[:2]) <= 3
    if is_window or bias == shape[-1:] or "conv" in leaf.name.lower():
        return Role("convolution", "last")
    return None


def _overridden(leaf: Leaf, depth: int, found: Role | None, override: Any) -> Role:
    """`found` is the role that it would have had, with `depth` stacked axes."""
    if found and (
        len(leaf.shape) < 2 or (found.kind == "vector" and not isinstance(override, str))
    ):
        return found  # A pattern for a layer also matches its bias.
    if not isinstance(override, str):
        base = found if found and not found.is_diagonal else Role("matrix")
        layout = {name: override[name] for name in ("merge", "batch_axes") if name in override}
        return base._replace(**layout, given=override)
    if override == "stack":
        return (found or Role("matrix", None, tuple(range(len(leaf.shape) - 2))))._replace(given={})
    kind, shape = override.removesuffix(" stack"), leaf.shape[depth:]
    merge = _outputs_axis(leaf)
    if kind == "attention":  # The model's width is longer than a head's.
        merge = "first" if shape[0] >= shape[-1] else "last"
    return Role(kind, merge, tuple(range(depth * (override != "matrix"))) or None, {})


def _outputs_axis(leaf: Leaf) -> str:
    return "first" if leaf.layer else _KERNELS.get(leaf.name.rpartition(".")[2], "first")


def _stacked_axes(leaves: Sequence[Leaf]) -> dict[str, int]:
    """How many of each leaf's leading axes count layers or experts."""
    depths = {leaf.name: 0 for leaf in leaves}
    below = defaultdict(list)
    for leaf in leaves:
        parts = leaf.name.split(".")
        for length in range(len(parts) + 1):
            below[tuple(parts[:length])].append(leaf)
    for path in sorted(below, key=len):
        inner = {leaf.name: leaf.shape[depths[leaf.name] :] for leaf in below[path]}
        if not any(leaf.layer for leaf in below[path]) and _is_stack(path, inner):
            depths |= {name: depths[name] + 1 for name in inner}
    return depths


def _is_stack(path: tuple[str, ...], shapes: Mapping[str, Shape]) -> bool:
    """Whether these leaves share a first axis, and something shows that it is an extra one."""
    ranks = [len(shape) - (name.rpartition(".")[2] in _KERNELS) for name, shape in shapes.items()]
    if min(ranks) < 2 or len({shape[0] for shape in shapes.values()}) > 1:
        return False
    if path and _STACKED.search(path[-1].lower()) and max(map(len, shapes.values())) > 2:
        return True
    for name, shape in shapes.items():
        owner, _, own = name.rpartition(".")
        if _NORM.fullmatch(own) and len(shapes) > 2:
            return True
        kernel = shapes.get(f"{owner}.kernel".lstrip("."), ())
        # An attention kernel's bias has all of its axes but the first.
        is_of_heads = shape == kernel[1:] and _INTO_HEADS.fullmatch(owner.rpartition(".")[2])
        if own == "bias" and kernel[1 - len(shape) :] == shape[1:] and not is_of_heads:
            return True
    return False


def _match(leaves: Sequence[Leaf], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Each overridden leaf's role. The first pattern that matches decides."""
    if not isinstance(overrides, Mapping):
        raise TypeError(f"roles must be a dict from name patterns to roles; got {overrides!r}")
    chosen: dict[str, Any] = {}
    for pattern, role in overrides.items():
        if str(role).removesuffix(" stack") not in KINDS and not (
            isinstance(role, Mapping) and role.keys() <= set(LAYOUT)
        ):
            raise ValueError(
                f"the role of {pattern!r} must be one of {', '.join(KINDS)}, or a dict of "
                f"{', '.join(LAYOUT)}; got {role!r}"
            )
        chosen = dict.fromkeys(matching(pattern, [leaf.name for leaf in leaves]), role) | chosen
    return chosen


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    found = [name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)]
    if not found:
        raise ValueError(
            f"the pattern {pattern!r} matches no parameter. A pattern covers a whole name, such as "
            f"{names[-1] if names else ''!r}, and * stands for any text"
        )
    return found


# Which of a model's linear layers give its outputs.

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

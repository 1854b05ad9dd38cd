"""The state as a pytree: one stack for each shape of block, and the facts that it was made for."""

import bisect
import contextlib
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Entries, Tree
from shampoo_ref.runtime.checkpoint import CheckpointError, as_json, recorded_options
from shampoo_ref.runtime.layout import Slot, Stack, plan


class ShampooState(NamedTuple):
    """`count` steps were taken, and `skipped_steps` more were not finite.

    `stacks` holds float64 as uint32 pairs if x64 is off. The keys of `made_for` name the format,
    the options and the parameters: as tree structure, they can be checked under `jit`.
    """

    count: Array
    skipped_steps: Array
    stacks: dict[str, Entries]
    made_for: dict[str, Any]


def leaves_by_path(tree: Tree) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each leaf, after its keys. A Flax box adds no key, as only some calls have it."""
    for path, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda x: _is_flax_box(x) or _is_sparse(x)
    ):
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
        for leaf in jax.tree.leaves(node, is_leaf=_is_sparse):
            yield keys, leaf


def dotted(path: tuple[str, ...]) -> str:
    return ".".join(path) or "0"


def named_leaves(tree: Tree) -> dict[str, Any]:
    named = {}
    for path, leaf in leaves_by_path(tree):
        name = dotted(path)
        if name in named:
            raise ValueError(f"two parameters are both named {name!r}")
        named[name] = leaf
    return named


def is_placeholder(params: Tree) -> bool:
    """Whether this is the empty node with which optax probes `init`. It has no public name."""
    return type(params).__name__ == "_ParamsPlaceholder"


def _is_sparse(node: Any) -> bool:
    """A sparse array is a pytree. As one leaf, it can be refused by name."""
    return hasattr(type(node), "todense")


def _is_flax_box(node: Any) -> bool:
    return hasattr(type(node), "get_value") or hasattr(type(node), "unbox")


@functools.lru_cache(maxsize=64)
def stacks_of(slots: tuple[Slot, ...]) -> list[Stack]:
    return plan(dict(enumerate(slots)))


def key_of(stack: Stack) -> str:
    group = f"group{stack.group}" if stack.group else ""
    return "_".join(filter(None, ["x".join(map(str, stack.block)), stack.narrow, group]))


# What a state was made for. The facts are tree structure, so they can be checked under `jit`.
#
# Orbax loads a file only into the same structure, so no release may add a fact to a state that an
# earlier one could make. That is why an option at its default is not among them.

FORMAT_VERSION = 1

# A file may have these where we do not. The second release spelled out Muon's default.
_HARMLESS = {"with metrics=True", "coefficients=[3.4445, -4.775, 2.0315]"}

# The stacks follow the order of the tree, which a file that is read with no target has lost. To
# say what it was without a new fact, these facts hold {} in place of None. Orbax takes either.
_MARKS = {
    "by text": {"format"},
    "by number": {"algorithm"},
    "by fields": {"format", "algorithm"},  # Or in any other way that the names do not show.
}
# An order "by fields" also marks some of the parameters' facts, as the bits of a checksum.
_MOST_CHECK_BITS = 24


@jax.tree_util.register_pytree_with_keys_class
class Facts(dict[str, Any]):
    """Its keys are the facts, such as "eps=0.001". `names` lists the leaves in the tree's order."""

    def __init__(self, facts: Mapping[str, Any], names: tuple[str, ...]) -> None:
        super().__init__(facts)
        self.names = names

    def tree_flatten(self) -> tuple[list[Any], Any]:
        facts = tuple(sorted(self))
        return [self[fact] for fact in facts], (facts, self.names)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        _, (facts, names) = self.tree_flatten()
        return [(jax.tree_util.DictKey(fact), self[fact]) for fact in facts], (facts, names)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        facts, names = static
        return cls(dict(zip(facts, children, strict=True)), names)


def facts_of(methods: Sequence[Method], slots: tuple[Slot, ...]) -> Facts:
    own, declared = recorded_options(methods[0]), methods[0].declarations()
    facts: dict[str, Any] = {"format": FORMAT_VERSION, "algorithm": type(methods[0]).__name__}
    facts |= {n: x for n, x in own.items() if x != as_json(declared[n].recorded_default)}
    for number, method in enumerate(methods):
        options = recorded_options(method).items()
        facts |= {f"group{number} {n}": value for n, value in options if value != own[n]}
    for slot in slots:
        facts[f"parameter {slot.name}"] = slot.tiling.shape
        if slot.group:
            facts[f"group of {slot.name}"] = slot.group
        if methods[slot.group].log_metrics:
            facts["with metrics"] = True
        if slot.narrow:
            facts[f"dtype of {slot.name}"] = slot.narrow
    marks = _marks(slots)
    spelled: dict[str, Any] = {
        f"{name}={value}": {} if name in marks else None for name, value in facts.items()
    }
    return Facts(spelled, tuple(slot.name for slot in slots))


def has_carry(state: ShampooState) -> bool:
    return any(fact.startswith("dtype of ") for fact in state.made_for)


def check_made_for(state: ShampooState, methods: Sequence[Method], slots: tuple[Slot, ...]) -> None:
    found, expected = state.made_for, facts_of(methods, slots)
    if found.keys() != expected.keys():
        had, has = _difference(found, expected), _difference(expected, found)
    elif isinstance(found, Facts) and not _has_order(slots, found.names):
        had, has = "leaves in one order", "them in another"
    else:
        return
    raise ValueError(
        f"the state was made for [{had}], but this step has [{has}]. The transformation's "
        "restore(state, params) converts a state that still fits"
    )


def in_saved_order(facts: Mapping[str, Any], slots: tuple[Slot, ...], params: Tree) -> list[Slot]:
    """The slots, which are in the order of `params`, as the saved stacks hold them."""
    if isinstance(facts, Facts):
        places = {name: place for place, name in enumerate(facts.names)}
        return sorted(slots, key=lambda slot: places[slot.name])
    order = _saved_order(facts)
    if order in _SORTS:
        return sorted(slots, key=lambda slot: _SORTS[order](slot.name))
    # Only `params` can tell, and only if it is the model's own tree.
    if order == "by fields":
        if _marked(facts) != _marks(slots):
            raise CheckpointError(
                "the state was saved from a tree in another order, such as that of a class's "
                "fields. Pass the model's own parameters, with the fields ordered as they were"
            )
        return list(slots)
    nodes = jax.tree.leaves(params, is_leaf=_has_numbers_as_text)
    if any(map(_has_numbers_as_text, nodes)) and not _is_sorted(slots, _by_number):
        raise CheckpointError(
            "the saved state does not say in which order it holds the parameters, and a tree that "
            'is read with no target has lost that order: "10" sorts before "2", and fields sort by '
            "name. Pass the model's own parameters. If its keys really are strings of digits, pass "
            "those as an OrderedDict, with the keys sorted as strings"
        )
    return list(slots)


def _by_text(name: str) -> Any:
    return name.split(".")


def _by_number(name: str) -> Any:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]


_SORTS = {"by text": _by_text, "by number": _by_number}


@functools.lru_cache(maxsize=64)
def _order_of(slots: tuple[Slot, ...]) -> str:
    for order, key in _SORTS.items():
        if _is_sorted(slots, key):
            return order
    return "by fields"


def _saved_order(facts: Mapping[str, Any]) -> str | None:
    """None for a file of the first two releases."""
    marked = _marked(facts) & _MARKS["by fields"]
    return next((order for order, marks in _MARKS.items() if marks == marked), None)


def _marked(facts: Mapping[str, Any]) -> set[str]:
    return {fact.rpartition("=")[0] for fact, value in facts.items() if value is not None}


@functools.lru_cache(maxsize=64)
def _marks(slots: tuple[Slot, ...]) -> set[str]:
    order = _order_of(slots)
    if order in _SORTS:
        return _MARKS[order]
    names = sorted(slot.name for slot in slots)[:_MOST_CHECK_BITS]
    checksum = _rank_of_order(slots) % _largest_prime(2 ** len(names))
    return _MARKS[order] | {f"parameter {x}" for bit, x in enumerate(names) if checksum >> bit & 1}


def _rank_of_order(slots: tuple[Slot, ...]) -> int:
    """The number of this order, among all those that the stacks could hold their members in."""
    rank = 0
    for stack in sorted(stacks_of(slots), key=key_of):
        names = list(dict.fromkeys(slots[piece.member].name for piece in stack.pieces))
        left = sorted(names)
        for name in names:
            place = bisect.bisect_left(left, name)
            rank = rank * len(left) + place
            del left[place]
    return rank


def _largest_prime(limit: int) -> int:
    return next(
        number
        for number in range(limit, 1, -1)
        if all(number % factor for factor in range(2, math.isqrt(number) + 1))
    )


@functools.lru_cache(maxsize=64)
def _has_order(slots: tuple[Slot, ...], names: tuple[str, ...]) -> bool:
    places = {name: place for place, name in enumerate(names)}
    return _is_sorted(slots, places.get)


def _is_sorted(slots: tuple[Slot, ...], key: Callable[[str], Any]) -> bool:
    """Order matters only among the parameters that share a stack."""
    for stack in stacks_of(slots):
        names = [slots[piece.member].name for piece in stack.pieces]
        if names != sorted(names, key=key):
            return False
    return True


def _has_numbers_as_text(node: Any) -> bool:
    """Whether its keys would sort in another order if they were integers, as they may have been."""
    if not isinstance(node, Mapping) or isinstance(node, OrderedDict):
        return False
    digits = [key for key in node if isinstance(key, str) and key.isdecimal()]
    return sorted(digits) != sorted(digits, key=int)


def _difference(facts: Iterable[str], others: Iterable[str]) -> str:
    return "; ".join(sorted(set(facts) - set(others))[:4]) or "nothing else"


def _check_flax_file(ours: Facts, saved: Mapping[str, Any]) -> Facts:
    """For a plain dict, Flax would pass over the facts that only the file has."""
    if saved.keys() - _HARMLESS - ours.keys() or ours.keys() - saved.keys():
        had, has = _difference(saved.keys() - _HARMLESS, ours), _difference(ours, saved)
    elif _saved_order(saved) not in (None, _saved_order(ours)):
        had, has = f"leaves sorted {_saved_order(saved)}", f"them sorted {_saved_order(ours)}"
    elif _marked(saved) and _marked(saved) != _marked(ours):
        had, has = "fields in one order", "them in another"
    else:
        return ours
    raise CheckpointError(
        f"the state was saved for [{had}], but this one has [{has}]. If it still fits, the "
        "transformation's restore(flax.serialization.msgpack_restore(data), params) converts it"
    )


with contextlib.suppress(ImportError):  # Flax is optional.
    from flax import serialization

    serialization.register_serialization_state(Facts, dict, _check_flax_file)

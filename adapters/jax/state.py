"""The state as a pytree: one stack for each shape of block."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Entries, Tree
from shampoo_ref.runtime.checkpoint import recorded_options
from shampoo_ref.runtime.layout import Slot, Stack, plan

FORMAT_VERSION = 1


class ShampooState(NamedTuple):
    """`count` steps were taken, and `skipped_steps` more were not finite.

    `stacks` holds float64 as uint32 pairs if x64 is off. The keys of `made_for` name the format,
    the options and the parameters: as tree structure, they can be checked under `jit`.
    """

    count: Array
    skipped_steps: Array
    stacks: dict[str, Entries]
    made_for: dict[str, None]


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves by their dotted paths. A Flax box adds no name, as only some calls have it."""
    named = {}
    for path, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda x: _is_flax_box(x) or _is_sparse(x)
    ):
        for leaf in jax.tree.leaves(node, is_leaf=_is_sparse):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "0"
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
    group = f"group{stack.group}" * bool(stack.group)
    return "_".join(filter(None, ["x".join(map(str, stack.block)), stack.narrow, group]))


def describe(methods: Sequence[Method], slots: Sequence[Slot]) -> dict[str, None]:
    # Defaults are left out, so that a new option does not change the structure of saved states.
    own, declared = recorded_options(methods[0]), methods[0].declarations()
    facts = {"format": FORMAT_VERSION, "algorithm": type(methods[0]).__name__}
    facts |= {n: value for n, value in own.items() if value != declared[n].recorded_default}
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
    return dict.fromkeys(f"{name}={value}" for name, value in facts.items())


def has_carry(state: ShampooState) -> bool:
    return any(fact.startswith("dtype of ") for fact in state.made_for)


def check_made_for(state: ShampooState, expected: Mapping[str, None]) -> None:
    if state.made_for.keys() != expected.keys():
        had, has = (
            "; ".join(sorted(one.keys() - other.keys())[:4]) or "nothing else"
            for one, other in ((state.made_for, expected), (expected, state.made_for))
        )
        raise ValueError(
            f"the state was made for [{had}], but this step has [{has}]. The transformation's "
            "restore(state, params) converts a state that still fits"
        )

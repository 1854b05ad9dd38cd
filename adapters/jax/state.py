"""The state as a pytree: one stack for each shape of block."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from shampoo_ref.backend import Array, Entries, Tree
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
    group = f"group{stack.group}" * bool(stack.group)
    return "_".join(filter(None, ["x".join(map(str, stack.block)), stack.narrow, group]))

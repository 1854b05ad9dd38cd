"""Nested lists, tuples and dicts of arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

from shampoo_ref.backend import Tree

_LONE_ARRAY = "0"


def named_leaves(tree: Tree) -> dict[str, Any]:
    """The leaves by their dotted paths, such as "layers.0.weight". None is a leaf."""
    leaves: dict[str, Any] = {}
    for name, leaf in _walk(tree, ""):
        if name in leaves:
            raise ValueError(f"two parameters are both named {name!r}")
        leaves[name] = leaf
    return leaves


def replace_leaves(tree: Tree, leaves: Mapping[str, Any], path: str = "") -> Tree:
    """A tree shaped like `tree`, of the `leaves` with the same names."""
    if isinstance(tree, Mapping):
        return {key: replace_leaves(tree[key], leaves, f"{path}{key}.") for key in tree}
    if not isinstance(tree, list | tuple):
        return leaves[path[:-1] or _LONE_ARRAY]
    children = [replace_leaves(child, leaves, f"{path}{key}.") for key, child in _children(tree)]
    return getattr(tree, "_make", type(tree))(children)


def _children(tree: Tree) -> Iterator[tuple[Any, Tree]]:
    if isinstance(tree, Mapping):
        return iter(tree.items())
    return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)


def _walk(tree: Tree, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, list | tuple | Mapping):
        for key, child in _children(tree):
            yield from _walk(child, f"{path}{key}.")
    else:
        yield path[:-1] or _LONE_ARRAY, tree

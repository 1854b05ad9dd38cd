"""Give embeddings, biases and norms a transformation of their own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax.state import ShampooState, named_leaves
from shampoo_ref.aliases import Tree


def is_embedding_or_vector(name: str, param: Any) -> bool:
    return param.ndim < 2 or "embed" in name.lower() or "bias" in name.split(".")


def mixed(
    weights: optax.GradientTransformation,
    others: optax.GradientTransformation,
    is_other: Callable[[str, Any], bool] = is_embedding_or_vector,
) -> optax.GradientTransformationExtraArgs:
    """`optax.partition` by each leaf's dotted name and value, except that both parts skip together.

    For example, `mixed(adamw_shampoo(0.02), adamw_shampoo(0.002, diagonal=True))`.
    """

    def labels(tree: Tree) -> Tree:
        chosen = [is_other(name, leaf) for name, leaf in named_leaves(tree).items()]
        names = ["others" if other else "weights" for other in chosen]
        return jax.tree.unflatten(jax.tree.structure(tree), names)

    parts = optax.partition({"weights": weights, "others": others}, labels)

    def update(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        updates, advanced = parts.update(grads, state, params, **extra)
        skip = _skipped_steps(advanced) > _skipped_steps(state)
        counted = jax.tree.map(_count_skip, state, is_leaf=_is_ours)
        return (
            jax.tree.map(lambda update: jnp.where(skip, 0, update), updates),
            jax.tree.map(lambda old, new: jnp.where(skip, old, new), counted, advanced),
        )

    return optax.GradientTransformationExtraArgs(parts.init, update)


def _is_ours(node: Any) -> bool:
    return isinstance(node, ShampooState)


def _skipped_steps(state: Any) -> Any:
    return sum(node.skipped_steps for node in jax.tree.leaves(state, _is_ours) if _is_ours(node))


def _count_skip(node: Any) -> Any:
    return node._replace(skipped_steps=node.skipped_steps + 1) if _is_ours(node) else node

"""Give embeddings, biases and norms a transformation of their own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax.state import ShampooState, named_leaves
from shampoo_ref.adapters.jax.transformation import Transformation
from shampoo_ref.adapters.jax.update import update
from shampoo_ref.backend import Tree
from shampoo_ref.runtime.checkpoint import Checkpoint, check_names
from shampoo_ref.runtime.summary import Summary


class Mixed(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """If both parts are this library's, it has their summary and portable checkpoints too."""

    parts: Mapping[str, Any]
    labels: Callable[[Tree], Tree]

    def summary(self, params: Tree) -> Summary:
        summaries = [part.summary(self._share(label, params)) for label, part in self.parts.items()]
        return Summary(tuple(row for summary in summaries for row in summary.parameters))

    def checkpoint(self, state: Any, params: Tree) -> Checkpoint:
        weights, others = (
            part.checkpoint(state.inner_states[label].inner_state, self._share(label, params))
            for label, part in self.parts.items()
        )
        return Checkpoint(weights.parameters | others.parameters, weights.skipped_steps)

    def restore(self, saved: Checkpoint, params: Tree) -> Any:
        check_names(list(named_leaves(params)), saved)
        states = {}
        for label, part in self.parts.items():
            share = self._share(label, params)
            its_own = saved.renamed({name: name for name in named_leaves(share)})
            states[label] = optax.MaskedState(part.restore(its_own, share))
        return optax.PartitionState(states)

    def _share(self, label: str, params: Tree) -> Tree:
        return _share(label, self.labels(params), params)


def is_embedding_or_vector(name: str, param: Any) -> bool:
    return param.ndim < 2 or "embed" in name.lower() or "bias" in name.split(".")


def mixed(
    weights: optax.GradientTransformation,
    others: optax.GradientTransformation,
    is_other: Callable[[str, Any], bool] = is_embedding_or_vector,
) -> Mixed:
    """`optax.partition` by each leaf's dotted name and value, except that both parts skip together.

    For example, `mixed(adamw_shampoo(0.02), adamw_shampoo(0.002, diagonal=True))`.
    """

    def labels(tree: Tree) -> Tree:
        chosen = [is_other(name, leaf) for name, leaf in named_leaves(tree).items()]
        names = ["others" if other else "weights" for other in chosen]
        return jax.tree.unflatten(jax.tree.structure(tree), names)

    parts = {"weights": weights, "others": others}
    partition = optax.partition(parts, labels)
    if all(isinstance(part, Transformation) for part in parts.values()):
        created = Mixed(partition.init, functools.partial(_update_as_one, parts, labels))
    else:
        created = Mixed(partition.init, functools.partial(_update_or_skip, partition))
    created.parts, created.labels = parts, labels
    return created


def _share(label: str, labels: Tree, tree: Tree) -> Tree:
    if tree is None:
        return None
    return jax.tree.map(
        lambda of, x: x if of == label else None, labels, tree, is_leaf=lambda of: of is None
    )


def _update_as_one(
    parts: Mapping[str, Transformation],
    label: Callable[[Tree], Tree],
    grads: Tree,
    state: Any,
    params: Tree = None,
    **extra: Any,
) -> tuple[Tree, Any]:
    """One step over both parts, which need not keep their old states until both have passed."""
    labels, calls = label(grads), []
    for name, part in parts.items():
        inner = state.inner_states[name].inner_state
        its_grads, its_params = (_share(name, labels, tree) for tree in (grads, params))
        calls.append((part.method, part.varying, its_grads, inner, its_params))
    results = dict(zip(parts, update(calls), strict=True))
    leaves = {name: iter(jax.tree.leaves(updates)) for name, (updates, _) in results.items()}
    states = {name: optax.MaskedState(inner) for name, (_, inner) in results.items()}
    return jax.tree.map(lambda name: next(leaves[name]), labels), optax.PartitionState(states)


def _update_or_skip(
    partition: Any, grads: Tree, state: Any, params: Tree = None, **extra: Any
) -> tuple[Tree, Any]:
    updates, advanced = partition.update(grads, state, params, **extra)
    skip = _skipped_steps(advanced) > _skipped_steps(state)
    counted = jax.tree.map(_count_skip, state, is_leaf=_is_ours)
    return (
        jax.tree.map(lambda leaf: jnp.where(skip, 0, leaf), updates),
        jax.tree.map(lambda old, new: jnp.where(skip, old, new), counted, advanced),
    )


def _is_ours(node: Any) -> bool:
    return isinstance(node, ShampooState)


def _skipped_steps(state: Any) -> Any:
    return sum(node.skipped_steps for node in jax.tree.leaves(state, _is_ours) if _is_ours(node))


def _count_skip(node: Any) -> Any:
    return node._replace(skipped_steps=node.skipped_steps + 1) if _is_ours(node) else node

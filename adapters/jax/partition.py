"""Give embeddings, the output layer and vectors a transformation of their own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax.groups import arrays_of
from shampoo_ref.adapters.jax.recipe import roles_of
from shampoo_ref.adapters.jax.saving import as_checkpoint
from shampoo_ref.adapters.jax.state import ShampooState, is_placeholder, named_leaves
from shampoo_ref.adapters.jax.transformation import Transformation
from shampoo_ref.adapters.jax.update import update
from shampoo_ref.backend import Tree
from shampoo_ref.recipe.roles import Overrides
from shampoo_ref.recipe.settings import mixed_options
from shampoo_ref.runtime.checkpoint import Checkpoint
from shampoo_ref.runtime.fork import fork
from shampoo_ref.runtime.metrics import OFF
from shampoo_ref.runtime.resume import check_checkpoint
from shampoo_ref.runtime.summary import Summary


class _Split(NamedTuple):
    """The two transformations as one model gets them."""

    parts: Mapping[str, Any]
    others: frozenset[str]
    unplaced: list[str]  # The weights whose layout could not be passed on.

    def labels(self, tree: Tree) -> Tree:
        names = ["others" if name in self.others else "weights" for name in named_leaves(tree)]
        return jax.tree.unflatten(jax.tree.structure(tree), names)

    def shares(self, tree: Tree) -> list[tuple[str, Any, Tree]]:
        labels = self.labels(tree)
        return [(label, part, _share(label, labels, tree)) for label, part in self.parts.items()]


class Mixed(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """If both parts are this library's, it has their summary and portable checkpoints too."""

    split: Callable[[Tree], _Split]

    def summary(self, params: Tree) -> Summary:
        summaries = [part.summary(share) for _, part, share in self.split(params).shares(params)]
        return Summary(tuple(row for summary in summaries for row in summary.parameters))

    def checkpoint(self, state: Any, params: Tree) -> Checkpoint:
        weights, others = (
            part.checkpoint(state.inner_states[label].inner_state, share)
            for label, part, share in self.split(params).shares(params)
        )
        return Checkpoint(weights.parameters | others.parameters, weights.skipped_steps)

    def read(self, state: Any, params: Tree, name: str, entry: str) -> Any:
        split = self.split(params)
        label, part, share = split.shares(params)[name in split.others]
        return part.read(state.inner_states[label].inner_state, share, name, entry)

    def metrics(self, state: Any, params: Tree) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for label, part, share in self.split(params).shares(params):
            if "with metrics=True" in getattr(
                inner := state.inner_states[label].inner_state, "made_for", ()
            ):
                found |= part.metrics(inner, share)
        if not found:
            raise RuntimeError(OFF)
        return found

    def restore(self, saved: Any, params: Tree, strict: bool = True) -> Any:
        shares, slots = self.split(params).shares(params), []
        methods: list[Any] = []
        for _, part, share in shares:
            groups = part.options.resolve(share)
            slots += [slot._replace(group=slot.group + len(methods)) for slot in groups.slots]
            methods += groups.methods
        saved = as_checkpoint(saved, methods[0], params)
        if not strict:
            saved, report = fork(methods, slots, saved)
            return self.restore(saved, params), report
        check_checkpoint(methods, slots, saved)
        states = {}
        for label, part, share in shares:
            its_own = saved.renamed({name: name for name in arrays_of(share)})
            states[label] = optax.MaskedState(part.restore(its_own, share))
        return optax.PartitionState(states)


def mixed(
    weights: optax.GradientTransformation,
    others: optax.GradientTransformation,
    is_other: Callable[[str, Any], bool] | None = None,
    *,
    roles: Overrides = None,
) -> Mixed:
    """`optax.partition` by each leaf's role, except that both parts skip a bad step together.

    For example, `mixed(soap(0.02), soap(0.002, diagonal=True))`. `roles` is as in `recommended`.
    `is_other`, a test of each leaf's dotted name and value, takes the place of the roles.
    """
    if is_other and roles:
        raise TypeError("give either is_other or roles, not both")
    known: dict[Any, _Split] = {}

    def split(tree: Tree) -> _Split:
        key = tuple((name, leaf.shape) for name, leaf in arrays_of(tree).items())
        if key not in known:
            known[key] = _split(weights, others, is_other, roles if key else None, tree)
        return known[key]

    def init(params: Tree) -> Any:
        # For optax's probe of the structure, the parts that have seen real parameters answer.
        found = (
            next(reversed(known.values())) if known and is_placeholder(params) else split(params)
        )
        state = optax.partition(found.parts, found.labels).init(params)
        inner = jax.tree.leaves(state.inner_states["weights"], _is_ours)
        if found.unplaced and any(map(_is_ours, inner)):
            raise ValueError(
                f"parameter {found.unplaced[0]!r} needs a layout of its own, which mixed cannot "
                "pass through a wrapper such as optax.chain. Put the wrapper around mixed"
            )
        return state

    def step(grads: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
        found = split(grads)
        if all(isinstance(part, Transformation) for part in found.parts.values()):
            return _update_as_one(found, grads, state, params)
        partition = optax.partition(found.parts, found.labels)
        return _update_or_skip(partition, grads, state, params, **extra)

    created = Mixed(init, step)
    created.split = split
    return created


def _split(weights: Any, others: Any, is_other: Any, overrides: Overrides, tree: Tree) -> _Split:
    parts = {"weights": weights, "others": others}
    if is_other:
        chosen = (name for name, leaf in arrays_of(tree).items() if is_other(name, leaf))
        return _Split(parts, frozenset(chosen), [])
    roles = roles_of(tree, overrides)
    chosen = (name for name, role in roles.items() if role.is_diagonal)
    merge = weights.options.given["merge"] if isinstance(weights, Transformation) else None
    layouts = {name: {} if x.is_diagonal else mixed_options(x, merge) for name, x in roles.items()}
    rule = {name: layouts[name] | {"role": role.label} for name, role in roles.items()}
    for label, part in parts.items():
        if isinstance(part, Transformation):
            parts[label] = Transformation.create(part.options.under(lambda _: rule))
    unplaced = [] if isinstance(weights, Transformation) else [n for n in layouts if layouts[n]]
    return _Split(parts, frozenset(chosen), unplaced)


def _share(label: str, labels: Tree, tree: Tree) -> Tree:
    if tree is None:
        return None
    return jax.tree.map(
        lambda of, x: x if of == label else None, labels, tree, is_leaf=lambda of: of is None
    )


def _update_as_one(split: _Split, grads: Tree, state: Any, params: Tree) -> tuple[Tree, Any]:
    """One step over both parts, which need not keep their old states until both have passed."""
    parts, labels, calls = split.parts, split.labels(grads), []
    for name, part in parts.items():
        inner = state.inner_states[name].inner_state
        its_grads, its_params = (_share(name, labels, tree) for tree in (grads, params))
        calls.append((part.options, its_grads, inner, its_params))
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

"""Transformations for a whole model, by each leaf's role: `recommended` and `mixed`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shampoo_ref.adapters.jax.groups import arrays_of
from shampoo_ref.adapters.jax.state import ShampooState, is_placeholder, named_leaves
from shampoo_ref.adapters.jax.transformation import (
    Inspectable,
    Share,
    Transformation,
    bind,
    signature_of,
    transformation,
)
from shampoo_ref.adapters.jax.update import update
from shampoo_ref.backend import Tree
from shampoo_ref.methods import AdamWShampoo
from shampoo_ref.recipe import settings
from shampoo_ref.recipe.roles import Leaf, Overrides, Role, assign
from shampoo_ref.recipe.settings import mixed_options

_SIGNATURE = signature_of(AdamWShampoo, settings.RECOMMENDED, "roles")


def recommended(*args: Any, **options: Any) -> Transformation:
    """The transformation to train with, at the `learning_rate` that you would give AdamW.

    It is AdamW-style Shampoo on the matrices, and AdamW on the embeddings, the output layer and
    the vectors. `roles` overrides roles by name pattern, as in `{"*.mixer.kernel": "stack"}`. The
    other arguments are `adamw_shampoo`'s. `summary(params)` shows what each leaf got.
    """
    given = bind(AdamWShampoo, _SIGNATURE, args, options)
    if isinstance(given["block_size"], jax.Array):
        raise TypeError("with optax.inject_hyperparams, list block_size in static_args")
    given = settings.checked(given, options)
    overrides, has_mask = given.pop("roles"), given["mask"] is not None

    def rule(tree: Tree) -> dict[str, dict[str, Any]]:
        leaves, found = arrays_of(tree), {}
        for name, role in roles_of(tree, overrides).items():
            own = settings.recommended_options(name, leaves[name].shape, role, given)
            if has_mask:
                own.pop("weight_decay", None)
            found[name] = own | {"role": role.label}
        return found

    return transformation(AdamWShampoo, given, rule)


vars(recommended)["__signature__"] = _SIGNATURE


def roles_of(tree: Tree, overrides: Overrides) -> dict[str, Role]:
    leaves = [Leaf(name, tuple(leaf.shape)) for name, leaf in arrays_of(tree).items()]
    return assign(leaves, overrides, in_order=False)


# Give embeddings, the output layer and vectors a transformation of their own.


class _Split(NamedTuple):
    """The two transformations as one model gets them."""

    parts: Mapping[str, Any]
    others: frozenset[str]
    unplaced: list[str]  # The weights whose layout could not be passed on.

    def labels(self, tree: Tree) -> Tree:
        names = ["others" if name in self.others else "weights" for name in named_leaves(tree)]
        return jax.tree.unflatten(jax.tree.structure(tree), names)


class Mixed(Inspectable):
    """If both parts are this library's, it has their summary and portable checkpoints too."""

    split: Callable[[Tree], _Split]
    ours: Sequence[str]  # The labels of the parts that are this library's.

    def _shares(self, params: Tree) -> Sequence[Share]:
        split = self.split(params)
        labels = split.labels(params)
        return [Share(split.parts[x].options, _share(x, labels, params)) for x in self.ours]

    def _states_of(self, state: Any) -> Sequence[ShampooState]:
        return [state.inner_states[label].inner_state for label in self.ours]

    def _state_from(self, states: Sequence[ShampooState]) -> Any:
        masked = map(optax.MaskedState, states)
        return optax.PartitionState(dict(zip(self.ours, masked, strict=True)))

    def _require_all_ours(self, params: Tree) -> None:
        for label in self.split(params).parts.keys() - self.ours:
            raise TypeError(
                f"the transformation of the {label} is not directly one of this library's, so "
                "mixed cannot look into its state"
            )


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
            return _update_as_one(found, grads, state, params, extra)
        partition = optax.partition(found.parts, found.labels)
        return _update_or_skip(partition, grads, state, params, **extra)

    created = Mixed(init, step)
    created.split = split
    parts = {"weights": weights, "others": others}
    created.ours = [label for label, part in parts.items() if isinstance(part, Transformation)]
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


def _update_as_one(
    split: _Split, grads: Tree, state: Any, params: Tree, extras: Mapping[str, Any]
) -> tuple[Tree, Any]:
    """One step over both parts, which need not keep their old states until both have passed."""
    parts, labels, calls = split.parts, split.labels(grads), []
    for name, part in parts.items():
        inner = state.inner_states[name].inner_state
        its_grads, its_params = (_share(name, labels, tree) for tree in (grads, params))
        calls.append((part.options, its_grads, inner, its_params))
    results = dict(zip(parts, update(calls, extras), strict=True))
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

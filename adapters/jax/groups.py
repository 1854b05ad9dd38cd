"""Options that differ by leaf. Leaves with the same overrides form a group, as in Torch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from shampoo_ref.adapters.jax.backend import BACKEND
from shampoo_ref.adapters.jax.state import dotted, leaves_by_path, named_leaves
from shampoo_ref.algorithms.declarations import as_builtin, without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Tree
from shampoo_ref.recipe.roles import matching
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot, narrow_name

Settings = Mapping[str, Any]  # Options, as optax spells them.
# From a tree to the overrides of some of its leaves, by name. They may include a "role".
Rule = Callable[[Tree], Mapping[str, Settings]]
PerLeaf = Mapping[str, Settings] | Callable[[str, Any], Settings | None] | None


class Groups(NamedTuple):
    """Group 0 has the transformation's own options."""

    methods: tuple[Method, ...]
    varying: tuple[dict[str, Any], ...]  # Each group's options that are arrays or schedules.
    slots: tuple[Slot, ...]


class Options:
    """A method's options, and the rules that override them. A later rule wins."""

    def __init__(self, method_class: type[Method], given: Settings, *rules: Rule) -> None:
        self.method_class, self.given, self.rules = method_class, given, rules
        self.own = _split(method_class, given)
        self._resolved: dict[Any, Groups] = {}

    def under(self, rule: Rule) -> "Options":
        return Options(self.method_class, self.given, rule, *self.rules)

    def resolve(self, tree: Tree, role: str = "parameter") -> Groups:
        leaves = arrays_of(tree, role)
        key = tuple((name, leaf.shape, leaf.dtype) for name, leaf in leaves.items())
        if key not in self._resolved:
            self._resolved[key] = self._group(leaves, [rule(tree) for rule in self.rules])
        return self._resolved[key]

    def _group(self, leaves: Mapping[str, Any], found: list[Mapping[str, Settings]]) -> Groups:
        groups, slots = [self.own], []
        numbers: dict[Any, int] = {(): 0}
        for name, leaf in leaves.items():
            given = {key: value for each in found for key, value in each.get(name, {}).items()}
            own = without(given, "role")
            key = tuple((option, _identity(own[option])) for option in sorted(own))
            number = numbers.setdefault(key, len(groups))
            if number == len(groups):
                try:
                    groups.append(_split(self.method_class, {**self.given, **own}))
                except (TypeError, ValueError) as error:
                    raise type(error)(f"parameter {name!r}: {error}") from None
            slot = Slot.create(name, leaf, groups[number][0], number)
            slots.append(slot._replace(role=given.get("role", "")))
        methods, varying = zip(*groups, strict=True)
        return Groups(methods, varying, tuple(slots))


def arrays_of(tree: Tree, role: str = "parameter") -> dict[str, Any]:
    """Functions are left out: an Equinox model holds some beside its arrays."""
    leaves = {name: leaf for name, leaf in named_leaves(tree).items() if not callable(leaf)}
    for name, leaf in leaves.items():
        guards.check_array(BACKEND, leaf, name, role)
    return leaves


def by_name(per_leaf: PerLeaf) -> Rule:
    def rule(tree: Tree) -> dict[str, Settings]:
        leaves = arrays_of(tree)
        if callable(per_leaf):
            return {name: per_leaf(name, leaf) or {} for name, leaf in leaves.items()}
        found: dict[str, Settings] = {}
        for pattern, options in (per_leaf or {}).items():
            found |= {n: {**options, **found.get(n, {})} for n in matching(pattern, list(leaves))}
        return found

    return rule


def by_mask(mask: Any) -> Rule:
    """optax's mask: flags in a prefix of the tree, or a function from the tree to those."""

    def rule(tree: Tree) -> dict[str, Settings]:
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        given = mask(tree) if is_function else mask
        flags = dict(leaves_by_path(given))
        found: dict[str, Settings] = {}
        for path, leaf in leaves_by_path(tree):
            # By paths, since the dotted name of one key can look like that of two.
            prefixes = flags.keys() & {path[:end] for end in range(len(path) + 1)}
            if not (prefixes or callable(leaf)):
                raise ValueError(f"mask has no flag for parameter {dotted(path)!r}")
            if prefixes and not flags[prefixes.pop()]:
                found[dotted(path)] = {"weight_decay": 0.0}
        return found

    return rule


def optax_names(method_class: type[Method], name: str) -> tuple[str, ...]:
    """How optax spells an option. It has one argument for each of the betas."""
    default = method_class.declarations()[name].default
    if name == "betas" and isinstance(default, tuple):
        return tuple(f"b{at + 1}" for at in range(len(default)))
    return ("learning_rate",) if name == "lr" else (name,)


def refuse_unknown(method_class: type[Method], names: Any) -> None:
    declared = method_class.declarations()
    known = {spelled for name in declared for spelled in optax_names(method_class, name)}
    for name in set(names) - known:
        if name in declared:
            spelling = " and ".join(optax_names(method_class, name))
            raise TypeError(f"in optax, {name} is spelled {spelling}")
        method_class.create(**{name: None})  # It raises, and lists the options.


def _split(method_class: type[Method], spelled: Settings) -> tuple[Method, dict[str, Any]]:
    """Part the options into the fixed ones, and those that are arrays or schedules."""
    refuse_unknown(method_class, spelled)
    given = dict(spelled)
    if given.get("state_device") is not None:
        raise ValueError("in JAX the compiler places the state, so state_device must be None")
    given["lr"] = given.pop("learning_rate")
    if "betas" in method_class.declarations() and "betas" not in given:
        given["betas"] = tuple(map(given.pop, optax_names(method_class, "betas")))
    varying, checkable = {}, {}
    for name, value in given.items():
        leaves = jax.tree.leaves(value)
        is_schedule = callable(value) and name in ("lr", "weight_decay")
        if is_schedule or any(isinstance(leaf, jax.Array) for leaf in leaves):
            if not method_class.declarations()[name].traceable:
                raise TypeError(
                    f"{name} shapes the computation, so it cannot be a JAX array. With "
                    f"optax.inject_hyperparams, list it in static_args"
                )
            if name == "betas" and any(narrow_name(getattr(x, "dtype", None)) for x in leaves):
                raise TypeError(
                    "16 bits cannot hold b1 and b2. With optax.inject_hyperparams, pass "
                    "hyperparam_dtype=jnp.float32"
                )
            varying[name] = value
        if not is_schedule and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            checkable[name] = value
    method_class.create(**checkable)
    return method_class.create(**without(given, *varying)), varying


def _identity(value: Any) -> Any:
    """An array's value may be unknown, so only the same array counts as equal."""
    is_array = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return id(value) if is_array or callable(value) else repr(as_builtin(value))

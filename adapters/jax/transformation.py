"""The optax transformation behind every algorithm, and the factory that makes it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, cast

import jax
import numpy as np
import optax

from shampoo_ref.adapters.jax.backend import BACKEND, pack, precision, x64_is_off
from shampoo_ref.adapters.jax.groups import (
    Groups,
    Options,
    Rule,
    by_mask,
    by_name,
    optax_names,
    refuse_unknown,
)
from shampoo_ref.adapters.jax.mesh import mesh_of, place
from shampoo_ref.adapters.jax.saving import (
    HOST,
    as_checkpoint,
    no_logs,
    read_stacked,
    stacked_metrics,
    stacks_from,
)
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    facts_of,
    is_placeholder,
    key_of,
    named_leaves,
    stacks_of,
)
from shampoo_ref.adapters.jax.update import update
from shampoo_ref.algorithms.declarations import describe
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Entries, Tree
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError
from shampoo_ref.runtime.fork import fork
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.resume import check_checkpoint, restore
from shampoo_ref.runtime.run import NO_METRICS, Summary, summarize
from shampoo_ref.runtime.screen import check_capacity
from shampoo_ref.runtime.state import initial_entries

Methods = tuple[Method, ...]


class Share(NamedTuple):
    """One of our transformations, with the leaves that it steps."""

    options: Options
    params: Tree


class Inspectable(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """The usual `init` and `update`, with a summary and portable checkpoints beside them."""

    def _shares(self, params: Tree) -> Sequence[Share]:
        raise NotImplementedError

    def _states_of(self, state: Any) -> Sequence[ShampooState]:
        """One for each share."""
        raise NotImplementedError

    def _state_from(self, states: Sequence[ShampooState]) -> Any:
        raise NotImplementedError

    def _require_all_ours(self, params: Tree) -> None:
        """Raise if some leaves are left to another library's transformation."""

    def summary(self, params: Tree) -> Summary:
        """Each parameter's blocks, factor sizes, state memory and flops. It allocates nothing."""
        return summarize(*self._as_one(params))

    def checkpoint(self, state: Any, params: Tree) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        self._require_all_ours(params)
        parts = [
            as_checkpoint(its, groups.methods[0], share.params)
            for share, groups, its in self._checked(state, params)
        ]
        parameters = {name: saved for part in parts for name, saved in part.parameters.items()}
        return Checkpoint(parameters, parts[0].skipped_steps)

    def read(self, state: Any, params: Tree, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        parts = self._checked(state, params)
        owners = [part for part in parts if name in [slot.name for slot in part[1].slots]]
        if not owners:
            self._require_all_ours(params)
        _, groups, its = (owners or parts)[0]
        return read_stacked(groups.methods, groups.slots, its, name, entry)

    def metrics(self, state: Any, params: Tree) -> dict[str, Array]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        found: dict[str, Array] = {}
        for _, groups, its in self._checked(state, params):
            found |= stacked_metrics(groups.slots, its)
        if not found:
            raise RuntimeError(NO_METRICS)
        return found

    def restore(self, saved: Any, params: Tree, strict: bool = True) -> Any:
        """The state, from a `Checkpoint` or from a state that Orbax or Flax read with no target.

        Without `strict`, it forks a run that had other options, and gives the report too.
        """
        methods, slots = self._as_one(params)
        saved = as_checkpoint(saved, methods[0], params)
        if not strict:
            saved, report = fork(methods, slots, saved, one_count=True)
            return self.restore(saved, params), report
        check_checkpoint(methods, slots, saved)
        return self._state_from([_restored(share, saved) for share in self._shares(params)])

    def _as_one(self, params: Tree) -> tuple[list[Method], list[Slot]]:
        """The shares' groups, one after another."""
        self._require_all_ours(params)
        methods: list[Method] = []
        slots: list[Slot] = []
        for share in self._shares(params):
            groups = share.options.resolve(share.params)
            slots += [slot._replace(group=slot.group + len(methods)) for slot in groups.slots]
            methods += groups.methods
        return methods, slots

    def _checked(self, state: Any, params: Tree) -> list[tuple[Share, Groups, ShampooState]]:
        parts = []
        for share, its in zip(self._shares(params), self._states_of(state), strict=True):
            groups = share.options.resolve(share.params)
            check_made_for(its, groups.methods, groups.slots)
            parts.append((share, groups, its))
        return parts


class Transformation(Inspectable):
    """One algorithm, with options that may differ by leaf."""

    options: Options

    @classmethod
    def create(cls, options: Options) -> Self:
        created = cls(functools.partial(_init, options, set()), functools.partial(_update, options))
        created.options = options
        return created

    def _shares(self, params: Tree) -> Sequence[Share]:
        return [Share(self.options, params)]

    def _states_of(self, state: Any) -> Sequence[ShampooState]:
        return [state]

    def _state_from(self, states: Sequence[ShampooState]) -> Any:
        return states[0]


def _restored(share: Share, saved: Checkpoint) -> ShampooState:
    methods, _, slots = share.options.resolve(share.params)
    its_own = saved.renamed({slot.name: slot.name for slot in slots})
    state = restore(HOST, methods, slots, ["cpu"] * len(slots), its_own)
    steps = {state.steps.get(member, 0): slot.name for member, slot in enumerate(slots)}
    if len(steps) > 1:
        taken = ", ".join(f"{name!r} has taken {count}" for count, name in steps.items())
        raise CheckpointError(
            f"a transformation's parameters share one step count, but {taken}. Give them "
            "their own transformations, with optax.partition"
        )
    stacks = stacks_from(state, methods)
    return _new_state(
        methods, slots, share.params, stacks, max(steps, default=0), saved.skipped_steps
    )


def _init(options: Options, structures: set[Any], params: Tree) -> ShampooState:
    """`structures` collects those of the states made so far."""
    if is_placeholder(params):
        # `optax.tree.map_params` asks which parts of a state are shaped like the parameters. None
        # is. If the state's structure is not known, each of its fields counts as one leaf.
        fields = jax.tree.structure(ShampooState._make([0] * len(ShampooState._fields)))
        structure = min(structures) if len(structures) == 1 else fields
        return cast(ShampooState, structure.unflatten([0] * structure.num_leaves))
    methods, _, slots = options.resolve(params)
    leaves = named_leaves(params)
    check_capacity(BACKEND, methods, slots, [leaves[slot.name] for slot in slots])
    state = _new_state(methods, slots, params, None, 0, 0)
    structures.add(jax.tree.structure(state))
    return state


def _new_state(
    methods: Methods, slots: tuple[Slot, ...], params: Tree, saved: Any, count: int, skipped: int
) -> ShampooState:
    on_mesh = [
        leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array) and mesh_of(leaf)
    ]
    packed = x64_is_off()
    with precision(max(method.state_dtype for method in methods)):
        arrays = _new_arrays(
            methods, slots, packed, on_mesh[:1], saved, np.array([count, skipped], np.int32)
        )
    return ShampooState._make((*arrays, facts_of(methods, slots)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def _new_arrays(
    methods: Methods,
    slots: tuple[Slot, ...],
    packed: bool,
    on_mesh: Tree,
    saved: Any,
    counts: Array,
) -> tuple[Array, Array, dict[str, Entries]]:
    """`on_mesh` is there only to bring its devices into the computation."""

    def make() -> Tree:
        stacks = {}
        for stack in stacks_of(slots):
            method, key = methods[stack.group], key_of(stack)
            new = BACKEND, method, stack.blocks, stack.block, stack.narrow, None
            stacks[key] = saved[key] if saved else initial_entries(*new)
            stacks[key] |= no_logs(method, slots, stack, stacks[key])
        return jax.tree.map(pack, stacks) if packed else stacks

    return counts[0], counts[1], place(make, mesh_of(on_mesh))


def _update(
    options: Options,
    updates: Tree,
    state: ShampooState,
    params: Tree = None,
    **extra_args: Any,
) -> tuple[Tree, ShampooState]:
    return update([(options, updates, state, params)], extra_args)[0]


# A method's options as the arguments of an optax factory.

_BY_LEAF = """
    mask: Which leaves have weight decay, as in `optax.adamw`. It wins over `per_leaf`.
    per_leaf: Options that differ by leaf: a dict from name patterns to options, or a function
        from a leaf's dotted name and value to its options."""


class Factory[**P](Protocol):
    """`b1` and `b2` exist only where the method has `betas`. `mask` and `per_leaf` always do."""

    def __call__(
        self,
        learning_rate: optax.ScalarOrSchedule = ...,
        b1: float = ...,
        b2: float = ...,
        *args: P.args,
        **options: P.kwargs,
    ) -> Transformation: ...


@dataclasses.dataclass(frozen=True)
class _Untouched:
    """A default that `optax.inject_hyperparams` leaves alone. It traces every plain number."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


def from_method[**P](method: Callable[P, Method]) -> Factory[P]:
    """A function that takes the method's options, and returns an optax transformation."""
    method_class = cast(type[Method], method)
    signature = signature_of(method_class, {})

    def create(*args: Any, **options: Any) -> Transformation:
        return transformation(method_class, bind(method_class, signature, args, options))

    create.__name__ = create.__qualname__ = method_class.function_name()
    create.__doc__ = (
        describe(method_class, list(inspect.signature(method_class).parameters.values()))
        .replace("    lr: ", "    learning_rate: A schedule, or a number. ")
        .replace("    betas: ", "    b1, b2: ")
        + _BY_LEAF
    )
    vars(create)["__signature__"] = signature
    return create


def bind(
    method_class: type[Method], signature: inspect.Signature, args: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    refuse_unknown(method_class, options.keys() - signature.parameters.keys())
    bound = signature.bind(*args, **options)
    bound.apply_defaults()
    return {n: v.value if isinstance(v, _Untouched) else v for n, v in bound.arguments.items()}


def transformation(
    method_class: type[Method], given: dict[str, Any], *rules: Rule
) -> Transformation:
    per_leaf, mask = given.pop("per_leaf"), given.pop("mask")
    if per_leaf is not None:
        rules += (by_name(per_leaf),)
    if mask is not None:  # Last, so that it wins.
        rules += (by_mask(mask),)
    return Transformation.create(Options(method_class, given, *rules))


def signature_of(
    method_class: type[Method], defaults: Mapping[str, Any], *more: str
) -> inspect.Signature:
    """The options as optax spells them, with some other `defaults`, and `more` keywords."""
    parameters = []
    for name, parameter in inspect.signature(method_class).parameters.items():
        default = defaults.get(name, parameter.default)
        declaration = method_class.declarations()[name]
        if name == "betas" and optax_names(method_class, name) != (name,):
            spelled = zip(optax_names(method_class, name), default, strict=True)
            parameters += [
                parameter.replace(name=n, default=d, annotation=float) for n, d in spelled
            ]
        elif name == "lr":
            parameters.append(
                parameter.replace(name="learning_rate", annotation="ScalarOrSchedule")
            )
        elif (declaration.saved or not declaration.traceable) and type(default) in (int, float):
            parameters.append(parameter.replace(default=_Untouched(default)))
        else:
            parameters.append(parameter.replace(default=default))
    keywords = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ("mask", "per_leaf", *more)
    )
    return inspect.Signature([*parameters, *(each.replace(default=None) for each in keywords)])

"""optax's `update` around the compiled step: check the input, and report a step that failed."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax.backend import BACKEND, precision
from shampoo_ref.adapters.jax.groups import Options, arrays_of
from shampoo_ref.adapters.jax.mesh import refuse_shard
from shampoo_ref.adapters.jax.state import (
    ShampooState,
    check_made_for,
    has_carry,
    named_leaves,
    stacks_of,
)
from shampoo_ref.adapters.jax.step import TOO_LONG, Given, Plan, Taken, step, widest
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Tree
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot

# A transformation's options, and the gradients, state and parameters.
Call = tuple[Options, Tree, ShampooState, Tree]

_CALL = "call update(grads, state, params)"
_NEEDS_PARAMS = f"these options read the parameters: {_CALL}"


def update(calls: Sequence[Call], extras: Mapping[str, Any]) -> list[tuple[Tree, ShampooState]]:
    """Each call's updates and next state. All of them take the step, or all skip it."""
    plans, inputs = zip(*(_prepare(*call, extras) for call in calls), strict=True)
    given = list(inputs)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        given = _without_derivative(given)
    with precision(widest(plans)):
        taken = step(plans, given)
    return [
        (
            jax.tree.unflatten(jax.tree.structure(call[1]), result.updates),
            report(plan, its, result),
        )
        for call, plan, its, result in zip(calls, plans, given, taken, strict=True)
    ]


def _prepare(
    options: Options, updates: Tree, state: ShampooState, params: Tree, extras: Mapping[str, Any]
) -> tuple[Plan, Given]:
    grads = arrays_of(updates, "the gradient of parameter")
    if params is None:
        if has_carry(state):
            raise ValueError(f"16-bit parameters keep what rounding drops, so {_CALL}")
        # The parameters may be wider than their gradients, and rounding could lose an update.
        params_like = jax.tree.map(_at_least_float32, updates)
    else:
        named = named_leaves(params)
        guards.check_names(list(grads), dict.fromkeys(named.keys() & grads), "arrays")
        for name in grads:
            guards.check_array(BACKEND, named[name], name)
        like = [jax.ShapeDtypeStruct(x.shape, named[name].dtype) for name, x in grads.items()]
        params_like = jax.tree.unflatten(jax.tree.structure(updates), like)
    methods, varying, slots = options.resolve(params_like)
    check_made_for(state, methods, slots)
    dtypes = tuple(jax.dtypes.canonicalize_dtype(x.dtype) for x in jax.tree.leaves(params_like))
    values = [
        _values(*pair, state.count, params is not None)
        for pair in zip(methods, varying, strict=True)
    ]
    needed = any(slot.narrow for slot in slots) or any(
        methods[group].with_traced(values[group]).needs_params for group in {s.group for s in slots}
    )
    if params is None and needed:
        raise ValueError(_NEEDS_PARAMS)
    for slot in slots if params is not None else ():
        guards.check_pair(BACKEND, slot, named[slot.name], grads[slot.name])
    for slot in slots:
        if not (methods[slot.group].is_entrywise or methods[slot.group].batch_axes):
            refuse_shard(grads[slot.name], slot.name)
    arrays = [jnp.asarray(named[name]) for name in grads] if needed else None
    given = Given(
        values,
        state,
        arrays,
        list(map(jnp.asarray, grads.values())),
        *_read_extras(methods[0], slots, grads, extras),
    )
    return Plan(methods, slots, dtypes), given


def _read_extras(
    method: Method, slots: Sequence[Slot], grads: Mapping[str, Array], given: Mapping[str, Any]
) -> tuple[dict[str, Array], dict[str, list[Array]]]:
    """The numbers and the arrays. As optax asks, those meant for other transformations pass."""
    guards.check_extras(method, {name: x for name, x in given.items() if name in method.extras})
    numbers, arrays = {}, {}
    for name, kind in method.extras.items():
        if kind == "number":
            guards.check_number(given[name], name)
            numbers[name] = given[name]
            continue
        leaves = named_leaves(given[name])
        for slot in slots:
            leaf = leaves.get(slot.name)
            guards.check_pair(BACKEND, slot, grads[slot.name], leaf, f"extra {name!r}")
        arrays[name] = [jnp.asarray(leaves[slot.name]) for slot in slots]
    return numbers, arrays


def _at_least_float32(grad: Array) -> Any:
    return jax.ShapeDtypeStruct(grad.shape, np.float32 if grad.dtype.itemsize < 4 else grad.dtype)


def _values(
    method: Method, varying: Mapping[str, Any], count: Array, has_params: bool
) -> dict[str, Any]:
    values = {
        name: jax.tree.map(jnp.asarray, value(count)) if callable(value) else value
        for name, value in varying.items()
    }
    if not has_params and isinstance(varying.get("weight_decay"), jax.Array):
        # inject_hyperparams traces even a 0.
        values["lr"] = values.get("lr", method.lr) + _require_zero(values.pop("weight_decay"))
    return values


def _require_zero(decay: Array) -> Array:
    def check(decay: Array) -> Array:
        if decay != 0:
            raise ValueError(_NEEDS_PARAMS)
        return decay

    if not isinstance(decay, jax.core.Tracer):
        return check(decay)
    return call_if(decay != 0, check, decay)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "a shampoo-ref step cannot be differentiated. To treat the update as a constant, apply "
        "jax.lax.stop_gradient to the gradients, parameters and options that you pass to it"
    )


# Tell the user of a step that was skipped: by an error, or under `jit` by a warning.


def report(plan: Plan, given: Given, taken: Taken) -> ShampooState:
    """The next state. It depends on the warning, which XLA would otherwise remove."""
    state = taken.state
    if all(method.on_nonfinite == "skip" for method in plan.methods) or not taken.faults:
        return state
    if not isinstance(state.count, jax.core.Tracer):
        for member, entry in _culprits(plan, *jax.device_get((taken.faults, taken.overflows))):
            name, param = plan.slots[member].name, given.params[member] if given.params else None
            if entry == TOO_LONG:
                raise guards.overflow_error(name, plan.dtypes[member])
            for extra, number in given.numbers.items():
                guards.require_finite(BACKEND, jnp.asarray(number), extra)
            for extra, arrays in given.extras.items():
                guards.require_finite(BACKEND, arrays[member], extra, name)
            raise guards.nonfinite_error(
                BACKEND,
                plan.methods[plan.slots[member].group],
                name,
                param,
                given.grads[member],
                entry,
            )
        return state

    def warn(skipped: Array, count: Array, culprit: Array) -> Array:
        if culprit >= 0:  # Otherwise the fault is in the other part of a `mixed`.
            warnings.warn(
                f"step {int(count) + 1} was skipped, since the gradient or the step of parameter "
                f"{plan.slots[int(culprit)].name!r} is not finite. state.skipped_steps counts "
                'such steps, and on_nonfinite="skip" skips them in silence',
                RuntimeWarning,
                stacklevel=1,
            )
        return skipped

    skipped, arguments = state.skipped_steps, (state.count, taken.culprit)
    warned = call_if(skipped > given.state.skipped_steps, warn, skipped, *arguments)
    return state._replace(skipped_steps=warned)


def call_if(flag: Array, function: Callable[..., Array], value: Array, *more: Any) -> Array:
    """`value`, passed through a function on the host if `flag` holds.

    A callback with effects, such as `jax.debug.callback`, would slow down every call of the `jit`.
    """

    def choose(flag: Array, value: Array, *more: Any) -> Array:
        def call() -> Array:
            result = jax.ShapeDtypeStruct(value.shape, value.dtype)
            return jnp.maximum(value, jax.pure_callback(function, result, value, *more))

        return jax.lax.cond(flag, call, lambda: value)

    return jax.custom_batching.sequential_vmap(choose)(flag, jnp.asarray(value), *more)


def _culprits(plan: Plan, faults: Any, overflows: Any) -> list[tuple[int, str]]:
    """Each fault's parameter and entry. An update that is only too long comes last."""
    found = [(member, TOO_LONG) for member, overflowed in overflows.items() if overflowed]
    for stack, flags in zip(stacks_of(plan.slots), faults, strict=True):
        members = [piece.member for piece in stack.pieces for _ in range(piece.blocks)]
        for entry, padded in flags.items():
            found += [(members[at], entry) for at in np.flatnonzero(padded[: stack.blocks])]
    return sorted(found, key=lambda fault: fault[1] == TOO_LONG)

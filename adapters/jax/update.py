"""optax's `update` around the compiled step: check the input, and report a step that failed."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax import faults
from shampoo_ref.adapters.jax.backend import BACKEND, precision
from shampoo_ref.adapters.jax.facts import check_made_for, has_carry
from shampoo_ref.adapters.jax.groups import Options, arrays_of
from shampoo_ref.adapters.jax.mesh import refuse_shard
from shampoo_ref.adapters.jax.state import ShampooState, named_leaves
from shampoo_ref.adapters.jax.step import Given, Plan, step, widest
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Tree
from shampoo_ref.runtime import guards

# A transformation's options, and the gradients, state and parameters.
Call = tuple[Options, Tree, ShampooState, Tree]

_CALL = "call update(grads, state, params)"
_NEEDS_PARAMS = f"these options read the parameters: {_CALL}"


def update(calls: Sequence[Call]) -> list[tuple[Tree, ShampooState]]:
    """Each call's updates and next state. All of them take the step, or all skip it."""
    plans, inputs = zip(*(_prepare(*call) for call in calls), strict=True)
    given = list(inputs)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        given = _without_derivative(given)
    with precision(widest(plans)):
        taken = step(plans, given)
    return [
        (
            jax.tree.unflatten(jax.tree.structure(call[1]), result.updates),
            faults.report(plan, its, result),
        )
        for call, plan, its, result in zip(calls, plans, given, taken, strict=True)
    ]


def _prepare(
    options: Options, updates: Tree, state: ShampooState, params: Tree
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
    given = Given(values, state, arrays, list(map(jnp.asarray, grads.values())))
    return Plan(methods, slots, dtypes), given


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
    return faults.call_if(decay != 0, check, decay)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "a shampoo-ref step cannot be differentiated. To treat the update as a constant, apply "
        "jax.lax.stop_gradient to the gradients, parameters and options that you pass to it"
    )

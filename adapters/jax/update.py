"""optax's `update` around the compiled step: check the input, and report a step that failed."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax import faults
from shampoo_ref.adapters.jax.backend import BACKEND, precision
from shampoo_ref.adapters.jax.state import ShampooState, check_made_for, describe, named_leaves
from shampoo_ref.adapters.jax.step import Given, Plan, step, widest
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Tree
from shampoo_ref.runtime import guards, screen
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.pure import slots_of

# A method, its options that are arrays or schedules, and the gradients, state and parameters.
Call = tuple[Method, Mapping[str, Any], Tree, ShampooState, Tree]

_NEEDS_PARAMS = "these options read the parameters: call update(grads, state, params)"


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
            jax.tree.unflatten(jax.tree.structure(call[2]), result.updates),
            faults.report(plan, its, result),
        )
        for call, plan, its, result in zip(calls, plans, given, taken, strict=True)
    ]


def checked_slots(method: Method, tree: Tree, role: str = "parameter") -> tuple[Slot, ...]:
    """Functions are left out: an Equinox model holds some beside its arrays."""
    leaves = {name: leaf for name, leaf in named_leaves(tree).items() if not callable(leaf)}
    for name, leaf in leaves.items():
        guards.check_array(BACKEND, leaf, name, role)
    return slots_of(method, leaves)


def _prepare(
    method: Method, varying: Mapping[str, Any], updates: Tree, state: ShampooState, params: Tree
) -> tuple[Plan, Given]:
    slots = checked_slots(method, updates, "the gradient of parameter")
    check_made_for(state, describe(method, slots))
    values = {
        name: jax.tree.map(jnp.asarray, value(state.count)) if callable(value) else value
        for name, value in varying.items()
    }
    grads = [jnp.asarray(grad) for grad in jax.tree.leaves(updates)]
    if params is None:
        if isinstance(varying.get("weight_decay"), jax.Array):  # inject_hyperparams traces a 0.
            values["lr"] = values.get("lr", method.lr) + _require_zero(values.pop("weight_decay"))
        if method.with_traced(values).needs_params:
            raise ValueError(_NEEDS_PARAMS)
        # The parameters may be wider than their gradients, and rounding could lose an update.
        dtypes = tuple(np.dtype(np.float32 if g.itemsize < 4 else g.dtype) for g in grads)
        return Plan(method, slots, dtypes), Given(values, state, None, grads)

    named, names = named_leaves(params), {slot.name for slot in slots}
    arrays = guards.in_order(slots, {name: named[name] for name in named.keys() & names}, "arrays")
    for slot, param, grad in zip(slots, arrays, grads, strict=True):
        guards.check_pair(BACKEND, slot, param, grad)
    dtypes = tuple(jax.dtypes.canonicalize_dtype(param.dtype) for param in arrays)
    needed = method.with_traced(values).needs_params or any(
        screen.is_narrow(jnp, d) for d in dtypes
    )
    given = Given(values, state, list(map(jnp.asarray, arrays)) if needed else None, grads)
    return Plan(method, slots, dtypes), given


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

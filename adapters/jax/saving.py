"""From JAX's own form of the state to a checkpoint, by what the state says of itself.

So it reads a state that was restored with no target, and one whose structure no longer fits.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import array_api_compat.numpy
import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax.backend import BACKEND, precision, unpack
from shampoo_ref.adapters.jax.groups import arrays_of
from shampoo_ref.adapters.jax.state import (
    FORMAT_VERSION,
    ShampooState,
    in_saved_order,
    key_of,
    stacks_of,
)
from shampoo_ref.algorithms.method import LOG, Method, Step
from shampoo_ref.backend import Array, Backend, Entries, Tree
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.checkpoint import (
    Checkpoint,
    CheckpointError,
    SavedParameter,
    as_json,
    check_version,
)
from shampoo_ref.runtime.layout import Slot, Stack, identities
from shampoo_ref.runtime.resume import saved_settings, saved_tiling
from shampoo_ref.runtime.run import (
    Run,
    metrics_of,
    take_logs,
)
from shampoo_ref.runtime.stages import advance_with_carry
from shampoo_ref.runtime.state import State, collect, take_over

HOST = Backend(array_api_compat.numpy)


def as_checkpoint(saved: Any, method: Method, params: Tree) -> Checkpoint:
    """`saved` is a checkpoint, or any nesting of dicts and tuples around our states."""
    if isinstance(saved, Checkpoint):
        return saved
    states = list(_states(saved))
    parameters: dict[str, SavedParameter] = {}
    if not states:
        raise CheckpointError(f"expected a Checkpoint or a saved state; got {type(saved).__name__}")
    try:
        for state in states:
            parameters |= _read(state, method, params)
        return Checkpoint(parameters, int(states[0]["skipped_steps"]))
    except KeyError as error:
        raise CheckpointError(f"the saved state lacks {error}") from None


def _states(node: Any) -> Iterator[Mapping[str, Any]]:
    node = node._asdict() if hasattr(node, "_asdict") else node
    if isinstance(node, Mapping) and "made_for" in node:
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _states(child)


def _read(state: Mapping[str, Any], method: Method, params: Tree) -> dict[str, SavedParameter]:
    names = list(arrays_of(params))
    facts = {key: _value(text) for key, _, text in (x.rpartition("=") for x in state["made_for"])}
    check_version(facts.pop("format"), FORMAT_VERSION)
    algorithm = facts.pop("algorithm")
    for name in {key[10:] for key in facts if key.startswith("parameter ")} - set(names):
        raise CheckpointError(f"the state was saved with a parameter {name!r}, which is not here")
    own = saved_settings(method, {key: value for key, value in facts.items() if " " not in key})
    slots, options = [], {}
    for name in (name for name in names if f"parameter {name}" in facts):
        group = facts.get(f"group of {name}", 0)
        options[name] = {n: as_json(facts.get(f"group{group} {n}", x)) for n, x in own.items()}
        tiling = saved_tiling(method, name, facts[f"parameter {name}"], options[name])
        slots.append(Slot(name, group, tiling, (), facts.get(f"dtype of {name}", "")).whole())
    slots = in_saved_order(state["made_for"], tuple(slots), params)
    stacks = []
    for stack in stacks_of(tuple(slots)):
        stored = state["stacks"][key_of(stack)].items()
        stacks.append((stack, {n: _unpacked(x) for n, x in stored if not n.startswith(LOG)}))
    held, steps, parameters = State(tuple(slots)), int(state["count"]), {}
    take_over(held, HOST, stacks)
    for member, slot in enumerate(slots):
        regions = tuple(
            {name: array.copy() for name, array in held.regions[member, number].items()}
            for number in range(len(slot.share))
        )
        parameters[slot.name] = SavedParameter(
            algorithm, options[slot.name], slot.tiling.shape, steps, regions
        )
    return parameters


def stacks_from(state: State, methods: Sequence[Method]) -> dict[str, Entries]:
    """JAX's form of a state that is on the host. It empties the state, to save memory."""
    for member, slot in enumerate(state.slots):
        collect(state, HOST, methods[slot.group], member, "cpu")
    stacks = {}
    for stack in stacks_of(state.slots):
        parts = [state.regions.pop(key) for key in stack.regions()]
        stacks[key_of(stack)] = {n: concat(np, [part[n] for part in parts]) for n in parts[0]}
    return stacks


def _unpacked(stored: Array) -> Array:
    array = np.ascontiguousarray(stored)
    return array.view(np.float64)[..., 0] if array.dtype == np.uint32 else array


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


# Look into a state, under `jit` too. Metrics are kept among each stack's entries.


def no_logs(method: Method, slots: Sequence[Slot], stack: Stack, entries: Entries) -> Entries:
    """NaN for each metric that a step would log, since a state's structure cannot change."""
    if not method.log_metrics:
        return {}

    def one_step(entries: Entries) -> Entries:
        zeros = jnp.zeros((stack.blocks, *stack.block), method.state_dtype)
        step = Step(
            BACKEND, stack.blocks, stack.block, zeros.dtype, None, jnp.int32(1), zeros, zeros
        )
        step.identities = lambda: jnp.asarray(identities(slots, stack))
        step.extras = {
            name: zeros if kind == "array" else jnp.zeros((), zeros.dtype)
            for name, kind in method.extras.items()
        }
        return advance_with_carry(method, step, entries, stack.narrow, always_refresh=True)[1]

    logs = take_logs(jax.eval_shape(one_step, entries))
    return {name: jnp.full(like.shape, np.nan, like.dtype) for name, like in logs.items()}


def read_stacked(
    methods: Sequence[Method], slots: tuple[Slot, ...], state: ShampooState, name: str, entry: str
) -> Any:
    held = _regions(slots, state, lambda key: key == entry)
    return Run(BACKEND, methods, held, [None] * len(slots)).read(name, entry)


@functools.partial(jax.jit, static_argnums=0)
def stacked_metrics(slots: tuple[Slot, ...], state: ShampooState) -> dict[str, Array]:
    found: dict[str, Array] = {}
    held = _regions(slots, state, lambda key: key.startswith(LOG))
    for member, slot in enumerate(slots):
        blocks = [region.blocks for region in slot.tiling.regions]
        regions = [held.regions[member, number] for number in range(len(blocks))]
        logs = {
            key: jnp.concatenate(
                [of.get(key, jnp.full(n, np.nan)) for of, n in zip(regions, blocks, strict=True)]
            )
            for key in {key for entries in regions for key in entries}
        }
        with jax.numpy_dtype_promotion("standard"):
            found |= metrics_of(jnp, slot, logs, state.count)
    return found


def _regions(slots: tuple[Slot, ...], state: ShampooState, wanted: Any) -> State:
    """With only the `wanted` entries. With x64 off, float64 is rounded to float32."""
    held = State(slots, dict.fromkeys(range(len(slots)), 0))
    stacks = stacks_of(slots)
    entries = [dict(_readable(state.stacks[key_of(stack)], wanted)) for stack in stacks]
    take_over(held, BACKEND, zip(stacks, entries, strict=True))
    return held


def _readable(entries: Entries, wanted: Any) -> Iterator[tuple[str, Array]]:
    for name in filter(wanted, entries):
        array = entries[name]
        if array.dtype == "uint32":
            with precision("float64"):
                array = unpack(jnp.asarray(array)).astype(jnp.float32)
        yield name, array

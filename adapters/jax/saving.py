"""From JAX's own form of the state to a checkpoint, by what the state says of itself.

So it reads a state that was restored with no target, and one whose structure no longer fits.
"""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import array_api_compat.numpy
import numpy as np

from shampoo_ref.adapters.jax.facts import FORMAT_VERSION, in_saved_order
from shampoo_ref.adapters.jax.groups import arrays_of
from shampoo_ref.adapters.jax.state import key_of, stacks_of
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import LOG
from shampoo_ref.backend import Array, Backend, Tree
from shampoo_ref.runtime.checkpoint import (
    Checkpoint,
    CheckpointError,
    SavedParameter,
    as_json,
    check_version,
    saved_regions,
)
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.resume import saved_settings, saved_tiling
from shampoo_ref.runtime.state import StackState, State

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
        tiling = saved_tiling(name, facts[f"parameter {name}"], options[name])
        slots.append(Slot(name, group, tiling, (), facts.get(f"dtype of {name}", "")).whole())
    slots = in_saved_order(state["made_for"], tuple(slots), params)
    held = []
    for stack in stacks_of(tuple(slots)):
        stored = state["stacks"][key_of(stack)].items()
        entries = {name: _unpacked(x) for name, x in stored if not name.startswith(LOG)}
        held.append(StackState(stack, "cpu", entries, {}))
    regions = saved_regions(HOST, State(tuple(slots), stacks=held))
    steps = int(state["count"])
    return {
        slot.name: SavedParameter(algorithm, options[slot.name], slot.tiling.shape, steps, entries)
        for slot, entries in zip(slots, regions, strict=True)
    }


def _unpacked(stored: Array) -> Array:
    array = np.ascontiguousarray(stored)
    return array.view(np.float64)[..., 0] if array.dtype == np.uint32 else array


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text

"""Look into a state, under `jit` too. Metrics are kept among each stack's entries."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shampoo_ref.adapters.jax.backend import BACKEND, precision, unpack
from shampoo_ref.adapters.jax.state import ShampooState, key_of, stacks_of
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import LOG, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime import metrics as logged
from shampoo_ref.runtime import reading
from shampoo_ref.runtime.carry import advance_with_carry
from shampoo_ref.runtime.layout import Slot, Stack, identities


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
        return advance_with_carry(method, step, entries, stack.narrow, always_refresh=True)[1]

    logs = logged.take_logs(jax.eval_shape(one_step, entries))
    return {name: jnp.full(like.shape, np.nan, like.dtype) for name, like in logs.items()}


def read(
    methods: Sequence[Method], slots: tuple[Slot, ...], state: ShampooState, name: str, entry: str
) -> Any:
    member = reading.find(methods, slots, name, entry)
    regions = _by_parameter(slots, state, lambda key: key == entry)[member]
    return reading.put_together(methods[slots[member].group], slots[member], regions, entry)


@functools.partial(jax.jit, static_argnums=0)
def metrics(slots: tuple[Slot, ...], state: ShampooState) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for member, regions in _by_parameter(slots, state, lambda key: key.startswith(LOG)).items():
        blocks = [region.blocks for region in slots[member].tiling.regions]
        logs = {
            key: jnp.concatenate(
                [of.get(key, jnp.full(n, np.nan)) for of, n in zip(regions, blocks, strict=True)]
            )
            for key in {key for entries in regions for key in entries}
        }
        with jax.numpy_dtype_promotion("standard"):
            found |= logged.summarize(jnp, slots[member], logs, state.count)
    if not found:
        raise RuntimeError(logged.OFF)
    return found


def _by_parameter(
    slots: tuple[Slot, ...], state: ShampooState, wanted: Any
) -> dict[int, list[Entries]]:
    """Each parameter's regions. With x64 off, float64 is rounded to float32."""
    found: dict[int, dict[int, Entries]] = defaultdict(dict)
    for stack in stacks_of(slots):
        entries = dict(_readable(state.stacks[key_of(stack)], wanted))
        start = 0
        for piece in stack.pieces:
            end = start + piece.blocks
            found[piece.member][piece.region] = {name: x[start:end] for name, x in entries.items()}
            start = end
    return {member: [of[number] for number in sorted(of)] for member, of in found.items()}


def _readable(entries: Entries, wanted: Any) -> Iterator[tuple[str, Array]]:
    for name in filter(wanted, entries):
        array = entries[name]
        if array.dtype == "uint32":
            with precision("float64"):
                array = unpack(jnp.asarray(array)).astype(jnp.float32)
        yield name, array

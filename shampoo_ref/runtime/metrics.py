"""From the numbers that each block has logged, to one for each parameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import LOG
from shampoo_ref.backend import Array, Backend, Entries
from shampoo_ref.runtime.layout import Slot, Stack, first_block

OFF = "there are no metrics: pass log_metrics=True"

# By parameter and metric, a number for each block. It is NaN where none has been logged.
Logbook = dict[str, Entries]


def take_logs(entries: Entries) -> Entries:
    """Remove them from a stack's entries."""
    return {name: entries.pop(name) for name in list(entries) if name.startswith(LOG)}


def record(
    backend: Backend, book: Logbook, slots: Sequence[Slot], stack: Stack, logs: Entries
) -> None:
    """A block that logged NaN keeps its last number, as between refreshes."""
    table, start = backend.to_numpy(backend.xp.stack(list(logs.values()))), 0
    has_gaps = bool(np.isnan(table).any())
    for piece in stack.pieces:
        slot = slots[piece.member]
        page, first = book.setdefault(slot.name, {}), first_block(slot, piece)
        for name, row in zip(logs, table[:, start : start + piece.blocks], strict=True):
            if name not in page:
                page[name] = np.full(sum(region.blocks for region in slot.tiling.regions), np.nan)
            where = ~np.isnan(row) if has_gaps else True
            np.copyto(page[name][first : first + piece.blocks], row, where=where)
        start += piece.blocks


def read(
    methods: Sequence[Method], book: Logbook, slots: Sequence[Slot], steps: Mapping[int, int]
) -> dict[str, float]:
    if not (book or any(method.log_metrics for method in methods)):
        raise RuntimeError(OFF)
    found: dict[str, Array] = {}
    with np.errstate(all="ignore"):
        for member, slot in enumerate(slots):
            found |= summarize(np, slot, book.get(slot.name, {}), steps.get(member, 0))
    return {key: float(value) for key, value in found.items() if value == value}


def summarize(xp: Any, slot: Slot, logs: Entries, steps: Array) -> dict[str, Array]:
    """Condition numbers and ages are the worst block's. Others are means over the entries."""
    found = {}
    for key, values in logs.items():
        name = key.removeprefix(LOG)
        if name == "refreshed":
            name, values = "root_age", steps - values
        value = values[0] if values.shape == (1,) else _over_blocks(xp, slot, name, values)
        found[f"{name}/{slot.name}"] = value
    return found


def _over_blocks(xp: Any, slot: Slot, name: str, values: Array) -> Array:
    regions, known = slot.tiling.regions, ~xp.isnan(values)
    if name.startswith(("condition", "root_age")):
        return xp.where(known.any(), xp.where(known, values, 0).max(), np.nan)
    sizes = np.array([math.prod(x.block) for x in regions], "f").repeat([x.blocks for x in regions])
    power, weights = 1 + (name == "update_rms"), known * sizes
    return ((xp.where(known, values**power, 0) * weights).sum() / weights.sum()) ** (1 / power)

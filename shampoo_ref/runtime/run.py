"""What can be asked of a run between steps: its summary, entries, metrics and checkpoint."""

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.method import LOG, Method
from shampoo_ref.algorithms.shampoo_options import DEFAULT_MAX_DIM
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.runtime.blocks import as_parameter, shaped_as_blocks
from shampoo_ref.runtime.checkpoint import Checkpoint, SavedParameter
from shampoo_ref.runtime.fork import Fork, fork
from shampoo_ref.runtime.layout import Slot, Stack, arithmetic, first_block
from shampoo_ref.runtime.resume import restore
from shampoo_ref.runtime.state import (
    Logbook,
    ParameterState,
    State,
    collect,
    follows_the_block,
    templates,
)

NO_METRICS = "there are no metrics: pass log_metrics=True"


# What an optimizer will hold for each parameter, worked out without allocating it.


class ParameterSummary(NamedTuple):
    """`blocks` and `factors` count each shape. A diagonal factor's shape has one axis."""

    name: str
    shape: Shape
    blocks: dict[Shape, int]
    factors: dict[Shape, int]
    state_bytes: int
    has_long_axis: bool = False  # If so, the optimizer will refuse it.
    role: str = ""
    flops: float = 0  # Of an average step.


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Each parameter's role, blocks, factor sizes, state memory and flops. It prints as a table."""

    parameters: tuple[ParameterSummary, ...]

    @property
    def state_bytes(self) -> int:
        return sum(parameter.state_bytes for parameter in self.parameters)

    @property
    def flops(self) -> float:
        return sum(parameter.flops for parameter in self.parameters)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("parameter", "role", "shape", "blocks", "factors", "state", "flops")
        ]
        for name, shape, blocks, factors, size, _, role, flops in self.parameters:
            layout = str(shape), _tally(blocks, ""), _tally(factors, "diag ")
            rows.append((name, role, *layout, format_bytes(size), f"{flops:.1e}"))
        rows.append(("total", "", "", "", "", format_bytes(self.state_bytes), f"{self.flops:.1e}"))
        if not any(row.role for row in self.parameters):
            rows = [(row[0], *row[2:]) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [
            f"{row.name!r} has an axis longer than {DEFAULT_MAX_DIM}, so it needs block_size, "
            "max_dim or diagonal=True."
            for row in self.parameters
            if row.has_long_axis
        ]
        return "\n".join(lines)


def summarize(methods: Sequence[Method], slots: Sequence[Slot]) -> Summary:
    return Summary(tuple(_summarize_slot(methods[slot.group], slot) for slot in slots))


def _summarize_slot(given: Method, slot: Slot) -> ParameterSummary:
    method = given.without_limits()
    blocks: Counter[Shape] = Counter()
    factors: Counter[Shape] = Counter()
    size = 0
    regions = zip(slot.tiling.regions, slot.share, templates(method, slot), strict=True)
    for region, held, entries in regions:
        blocks[region.block] += len(held)
        size += len(held) * sum(math.prod(x.shape[1:]) * x.itemsize for x in entries.values())
        for name in method.factors(region.block, entries):
            factors[entries[name].shape[1:]] += len(held)
    refused = method is not given and any(shape[0] > DEFAULT_MAX_DIM for shape in factors)
    flops = sum(count * arithmetic(method, block) for block, count in blocks.items())
    return ParameterSummary(
        slot.name, slot.tiling.shape, dict(+blocks), dict(+factors), size, refused, slot.role, flops
    )


def format_bytes(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _tally(counts: dict[Shape, int], vector_prefix: str) -> str:
    parts = []
    for shape, count in counts.items():
        prefix = vector_prefix if len(shape) == 1 else ""
        parts.append(f"{count} of {prefix}{'x'.join(map(str, shape))}")
    return ", ".join(parts)


@dataclasses.dataclass
class Run:
    """What every interface answers between steps. `devices` are those of the parameters' states."""

    backend: Backend
    methods: Sequence[Method]
    state: State
    devices: Sequence[Any] = ()

    def summary(self) -> Summary:
        return summarize(self.methods, self.state.slots)

    def checkpoint(self) -> Checkpoint:
        self.state.require_whole()
        parameters = {}
        for member, slot in enumerate(self.state.slots):
            held, regions = self.state.held(member), []
            for entries in self.whole(member, held).regions if held else ():
                regions.append({name: self.backend.to_numpy(x) for name, x in entries.items()})
            steps = self.state.steps.get(member, 0)
            parameters[slot.name] = SavedParameter.of(
                self.methods[slot.group], slot, steps, regions
            )
        return Checkpoint(parameters, self.state.skipped_steps)

    def restored(self, saved: Checkpoint, strict: bool) -> tuple[State, Fork | None]:
        """A new state, and without `strict`, the report of the fork."""
        slots, report = self.state.slots, None
        if not strict:
            saved, report = fork(self.methods, slots, saved)
        return restore(self.backend, self.methods, slots, self.devices, saved), report

    def read(self, name: str, entry: str) -> Any:
        """A copy, in the parameter's shape or else by block."""
        self.state.require_whole()
        member = self._find(name, entry)
        slot, device = self.state.slots[member], self.devices[member]
        method = self.methods[slot.group]
        held = self.state.held(member) or collect(
            State(self.state.slots), self.backend, method, member, device
        )
        wanted = held._replace(regions=tuple({entry: of[entry]} for of in held.regions))
        with self.backend.on_device(device):
            regions = self.whole(member, wanted).regions
            copies = [{entry: self.backend.move(of[entry], device)} for of in regions]
            return put_together(method, slot, copies, entry)

    def metrics(self) -> dict[str, float]:
        book = self.logbook()
        if not (book or any(method.log_metrics for method in self.methods)):
            raise RuntimeError(NO_METRICS)
        found: dict[str, Array] = {}
        with np.errstate(all="ignore"):
            for member, slot in enumerate(self.state.slots):
                steps = self.state.steps.get(member, 0)
                found |= metrics_of(np, slot, book.get(slot.name, {}), steps)
        return {key: float(value) for key, value in found.items() if not math.isnan(value)}

    # Over many processes, these two gather what the others hold.

    def whole(self, member: int, held: ParameterState) -> ParameterState:
        return held

    def logbook(self) -> Logbook:
        return self.state.logbook

    def _find(self, name: str, entry: str) -> int:
        """The parameter's place among the slots, if it has this entry."""
        names = [slot.name for slot in self.state.slots]
        if not isinstance(name, str):
            raise TypeError(f"name the parameter, as in {names[0]!r}; got {type(name).__name__}")
        if name not in names:
            raise KeyError(f"there is no parameter {name!r}; the first are {names[:3]}")
        slot = self.state.slots[names.index(name)]
        known = [list(entries) for entries in templates(self.methods[slot.group], slot)]
        if not known or any(entry not in entries for entries in known):
            has = known[0] if known else []
            raise KeyError(f"parameter {name!r} has no entry {entry!r}; it has {has}")
        return names.index(name)


def put_together(method: Method, slot: Slot, regions: Sequence[Entries], entry: str) -> Array:
    """In the parameter's shape if it has that. Otherwise, a list with an array for each block."""
    follows = follows_the_block(method, slot.tiling.regions[0].block, entry)
    if follows and shaped_as_blocks(slot.tiling, regions, entry):
        return as_parameter(slot.tiling, regions, entry)
    corners = {
        next(region.boxes(range(at, at + 1))).start: entries[entry][at, ...]
        for region, entries in zip(slot.tiling.regions, regions, strict=True)
        for at in range(region.blocks)
    }
    return [corners[corner] for corner in sorted(corners)]


# From the numbers that each block has logged, to one for each parameter.


def take_logs(entries: Entries) -> Entries:
    """Remove them from a stack's entries."""
    return {name: entries.pop(name) for name in list(entries) if name.startswith(LOG)}


def record_logs(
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


def metrics_of(xp: Any, slot: Slot, logs: Entries, steps: Array) -> dict[str, Array]:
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
    power = 2 if name == "update_rms" else 1
    weights = known * sizes
    return ((xp.where(known, values**power, 0) * weights).sum() / weights.sum()) ** (1 / power)


class Stateful:
    """The methods of an optimizer that holds its own state. Other threads may call them."""

    def _run(self, call: str) -> AbstractContextManager[Run]:
        """The run as it is between steps. `call` names the caller to any other processes."""
        raise NotImplementedError

    def _replace_state(self, state: State) -> None:
        raise NotImplementedError

    def summary(self) -> Summary:
        """Each trainable parameter's blocks, factor sizes and state memory, in this process."""
        with self._run("") as run:
            return run.summary()

    def checkpoint(self) -> Checkpoint:
        """A copy of the state, which any backend can restore."""
        with self._run("checkpoint or save") as run:
            return run.checkpoint()

    def restore(self, saved: Checkpoint, strict: bool = True) -> Fork | None:
        """Without `strict`, fork a run that had other options, and report what was kept."""
        with self._run("") as run:
            state, report = run.restored(saved, strict)
            self._replace_state(state)
            return report

    def save(self, path: str | os.PathLike[str]) -> None:
        self.checkpoint().save(path)

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> Fork | None:
        return self.restore(Checkpoint.load(path), strict)

    def read(self, name: str, entry: str) -> Any:
        """A copy of an entry of the named parameter's state, in its shape or else by block."""
        with self._run("read") as run:
            return run.read(name, entry)

    def metrics(self) -> dict[str, float]:
        """With `log_metrics=True`, a flat dict that describes each parameter's last step."""
        with self._run("metrics") as run:
            return run.metrics()

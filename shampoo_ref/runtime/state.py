"""An optimizer's state. It stays stacked between steps, and comes apart per parameter on demand.

Arrays move one stack or one region at a time, and the state is whole after each move. So no move
needs much memory, or loses anything if it fails.
"""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Backend, Entries, Shape
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.balance import flops
from shampoo_ref.runtime.carry import CARRY, no_carry
from shampoo_ref.runtime.layout import Slot, Stack, block_entries, plan
from shampoo_ref.runtime.metrics import Logbook
from shampoo_ref.runtime.run_stack import blame, initialize

TORN = (
    "some parameters and their state have taken the step, and others have not. Restore the "
    "parameters and the optimizer from a checkpoint"
)


class ParameterState(NamedTuple):
    """The steps that one parameter has taken, and the entries of each of its regions."""

    steps: int
    regions: tuple[Entries, ...]


class StackState(NamedTuple):
    stack: Stack
    device: Any
    entries: Entries
    norms: Mapping[str, float]  # Of those entries that have been measured.
    flops: tuple[float, float] = (0, 0)  # Of a step that does not refresh, and of one that does.


# Blocks that lie side by side: how many, and their entries.
Run = tuple[int, Entries]


@dataclasses.dataclass
class State:
    """A region's first blocks are in `stacks`, the next are `loose`, and any others are new.

    A parameter is known by its place among the `slots`, and is in `steps` once it has state.
    """

    slots: tuple[Slot, ...]
    steps: dict[int, int] = dataclasses.field(default_factory=dict)
    stacks: list[StackState] = dataclasses.field(default_factory=list)
    loose: dict[tuple[int, int], list[Run]] = dataclasses.field(default_factory=dict)
    devices: Mapping[int, Any] = dataclasses.field(default_factory=dict)  # Of those all stacked.
    skipped_steps: int = 0
    torn: bool = False
    is_large: bool = False  # Whether those stacked are worth screening. Every process agrees.
    logbook: Logbook = dataclasses.field(default_factory=dict)

    def copy(self) -> "State":
        """One that a step can change without changing this. They share their arrays."""
        own = {name: copy.copy(getattr(self, name)) for name in ("steps", "stacks", "loose")}
        return dataclasses.replace(self, **own, logbook=copy.deepcopy(self.logbook))

    def put(self, member: int, held: ParameterState) -> None:
        self.steps[member] = held.steps
        for number, blocks in enumerate(self.slots[member].share):
            self.loose[member, number] = [(len(blocks), held.regions[number])]

    def require_whole(self) -> None:
        if self.torn:
            raise RuntimeError(f"an earlier step failed part of the way through, so {TORN}")


def initial_entries(
    backend: Backend, method: Method, blocks: int, shape: Shape, narrow: str, device: Any
) -> Entries:
    step = Step(backend, blocks, shape, getattr(backend.xp, method.state_dtype), device)
    entries = initialize(method, step)
    if CARRY in entries:
        raise blame(method, "init", f"declares {CARRY!r}, which is kept for 16-bit parameters")
    return entries | no_carry(step) if narrow else entries


def template(method: Method, block: Shape, narrow: str = "") -> Entries:
    """The state of no blocks: NumPy arrays that have its shapes, but take no memory."""
    return initial_entries(Backend(np), method, 0, block, narrow, "cpu")


def templates(method: Method, slot: Slot) -> list[Entries]:
    try:
        return [template(method, region.block, slot.narrow) for region in slot.tiling.regions]
    except ValueError as error:
        raise ValueError(f"parameter {slot.name!r}: {error}") from None


def most_blocks(backend: Backend, method: Method, device: Any, block: Shape, blocks: int) -> float:
    """How many of these equal blocks one stack should hold."""
    each = block_entries(block, template(method, block))
    return backend.stack_entries(device, blocks * each, blocks * flops(method, block)) / each


def unstack(state: State, backend: Backend, kept: Iterable[int] = ()) -> None:
    """Make every parameter but the `kept` ones loose. Its runs are views of the old stacks."""
    devices, loose = {member: state.devices[member] for member in kept}, dict(state.loose)
    for held in reversed(state.stacks):
        pieces = held.stack.pieces
        if pieces[0].member not in devices:
            runs = _split(backend, held.entries, [piece.blocks for piece in pieces])
            for piece, run in zip(reversed(pieces), reversed(runs), strict=True):
                key = piece.member, piece.region
                loose[key] = [run, *loose.get(key, ())]
    stacks = [held for held in state.stacks if held.stack.pieces[0].member in devices]
    state.stacks, state.loose, state.devices = stacks, loose, devices


def collect(
    state: State, backend: Backend, method: Method, member: int, device: Any
) -> ParameterState:
    """A loose parameter's state on `device`, in arrays of its own, which keep no stack alive."""
    slot, regions = state.slots[member], []
    for number, (region, blocks) in enumerate(zip(slot.tiling.regions, slot.share, strict=True)):
        wanted = [((member, number), len(blocks))]
        regions.append(_take(state, backend, method, region.block, slot.narrow, wanted, device))
        state.loose[member, number] = [(len(blocks), regions[-1])]
    return ParameterState(state.steps.setdefault(member, 0), tuple(regions))


def restack(
    state: State, backend: Backend, methods: Sequence[Method], devices: Mapping[int, Any]
) -> None:
    """Stack the parameters in `devices`, and only those, each on its device.

    Those with one group, step count and device share stacks. Nothing else decides, so a resumed
    run forms the same stacks as an unbroken one, and rounds in the same way.
    """
    before = state.devices
    if devices == before:
        return
    entries = sum(_entries(methods[state.slots[m].group], state.slots[m]) for m in devices)
    standing, wanted = _alike(state, before), _alike(state, devices)
    kept = [m for key, alike in wanted.items() if standing.get(key) == alike for m in alike]
    unstack(state, backend, kept)
    for member in before.keys() - devices.keys():
        collect(state, backend, methods[state.slots[member].group], member, before[member])
    try:
        for members in wanted.values():
            if members[0] not in state.devices:
                method = methods[state.slots[members[0]].group]
                _form_stacks(state, backend, method, members, devices[members[0]])
    except BaseException:
        unstack(state, backend, kept)
        raise
    state.devices = devices
    state.is_large = any(entries > backend.small_model(device) for device in devices.values())


def _entries(method: Method, slot: Slot) -> int:
    """Of the whole parameter, which the method may refuse."""
    regions = zip(slot.tiling.regions, templates(method, slot), strict=True)
    return sum(region.blocks * block_entries(region.block, entries) for region, entries in regions)


def _alike(state: State, devices: Mapping[int, Any]) -> dict[Any, list[int]]:
    alike = defaultdict(list)
    for member, device in devices.items():  # repr, since some devices cannot be hashed.
        alike[state.slots[member].group, state.steps.get(member, 0), repr(device)].append(member)
    return alike


def _form_stacks(
    state: State, backend: Backend, method: Method, members: list[int], device: Any
) -> None:
    state.steps = dict.fromkeys(members, 0) | state.steps
    most = functools.partial(most_blocks, backend, method, device)
    for stack in plan({member: state.slots[member] for member in members}, most):
        entries = take_stack(state, backend, method, stack, device)
        plain, refreshing = (stack.blocks * flops(method, stack.block, share) for share in (0, 1))
        state.stacks.append(StackState(stack, device, entries, {}, (plain, refreshing)))


def take_stack(
    state: State, backend: Backend, method: Method, stack: Stack, device: Any
) -> Entries:
    wanted = [((piece.member, piece.region), piece.blocks) for piece in stack.pieces]
    return _take(state, backend, method, stack.block, stack.narrow, wanted, device)


def _take(
    state: State,
    backend: Backend,
    method: Method,
    block: Shape,
    narrow: str,
    wanted: Sequence[tuple[tuple[int, int], int]],
    device: Any,
) -> Entries:
    """Remove the `wanted` number of loose blocks from each region, and return one copy of them."""
    left = {key: list(state.loose.get(key, ())) for key, _ in wanted}
    with backend.on_device(device):
        if not any(left.values()):
            total = sum(count for _, count in wanted)
            return initial_entries(backend, method, total, block, narrow, device)
        parts = []
        for key, count in wanted:
            while left[key] and left[key][0][0] <= count:
                blocks, entries = left[key].pop(0)
                parts.append(entries)
                count -= blocks
            if count and left[key]:
                blocks, entries = left[key][0]
                (_, entries), left[key][0] = _split(backend, entries, [count, blocks - count])
                parts.append(entries)
            elif count:
                parts.append(initial_entries(backend, method, count, block, narrow, device))
        moved = {name: [backend.move(part[name], device) for part in parts] for name in parts[0]}
        joined = {name: backend.contiguous(concat(backend.xp, of)) for name, of in moved.items()}
    state.loose.update(left)
    return joined


def _split(backend: Backend, entries: Entries, counts: Sequence[int]) -> list[Run]:
    parts = {name: backend.split(array, counts) for name, array in entries.items()}
    return [(count, {name: parts[name][at] for name in parts}) for at, count in enumerate(counts)]

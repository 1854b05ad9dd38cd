"""An optimizer's state: each parameter's regions, as a checkpoint has them.

A stack is a view of the regions, so a step writes straight into them. Regions that share a stack
are moved side by side, one stack at a time. The state is whole after each move, so no move needs
much memory, or loses anything if it fails.
"""

import contextlib
import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.layout import Slot, Stack, block_entries, flops, plan
from shampoo_ref.runtime.stages import (
    CARRY,
    StageError,
    blame,
    declared_entries,
    initialize,
    no_carry,
)

# By parameter and metric, a number for each block. It is NaN where none has been logged.
type Logbook = dict[str, Entries]

_UNLIKE_LENGTHS = (2, 3, 5, 7, 11, 13, 17, 19)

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
    entries: Entries  # Views of the regions.
    norms: Mapping[str, float]  # Of those entries that have been measured.
    flops: tuple[float, float]  # Of a step that does not refresh, and of one that does.


@dataclasses.dataclass
class State:
    """A parameter is known by its place among the `slots`, and a region by that and its own.

    A region is allocated when it is first needed. `stacks` covers the parameters in `devices`.
    """

    slots: tuple[Slot, ...]
    steps: dict[int, int] = dataclasses.field(default_factory=dict)
    regions: dict[tuple[int, int], Entries] = dataclasses.field(default_factory=dict)
    stacks: list[StackState] = dataclasses.field(default_factory=list)
    devices: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    skipped_steps: int = 0
    torn: bool = False
    is_stepping: bool = False  # Only a signal handler can find it so.
    is_large: bool = False  # Whether the stacks are worth screening. Every process agrees.
    logbook: Logbook = dataclasses.field(default_factory=dict)

    def copy(self) -> "State":
        """One that a pure step can change without changing this. They share their arrays."""
        return dataclasses.replace(
            self,
            steps=dict(self.steps),
            regions=dict(self.regions),
            stacks=list(self.stacks),
            logbook=copy.deepcopy(self.logbook),
        )

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy of a view is no view, so the copy makes its own stacks."""
        return vars(self) | {"stacks": [], "devices": {}, "is_stepping": False}

    def held(self, member: int) -> ParameterState | None:
        """The parameter's own arrays, or None if it has never had state."""
        keys = [(member, number) for number in range(len(self.slots[member].share))]
        if member not in self.steps or any(key not in self.regions for key in keys):
            return None
        return ParameterState(self.steps[member], tuple(self.regions[key] for key in keys))

    def put(self, member: int, held: ParameterState) -> None:
        self.drop_stacks()
        self.steps[member] = held.steps
        for number, entries in enumerate(held.regions):
            self.regions[member, number] = entries

    def forget(self, member: int) -> None:
        self.drop_stacks()
        self.steps.pop(member, None)
        for number in range(len(self.slots[member].share)):
            self.regions.pop((member, number), None)

    def drop_stacks(self) -> None:
        """The next step then makes new ones, and writes into none of today's arrays."""
        self.stacks, self.devices = [], {}

    def forget_norms(self) -> None:
        """For when the user may have written into the arrays."""
        self.stacks = [held._replace(norms={}) for held in self.stacks]

    def require_idle(self) -> None:
        if self.is_stepping:
            raise RuntimeError(
                "a step is under way, so a signal handler may save the optimizer or raise, but "
                "cannot change it"
            )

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


def follows_the_block(method: Method, block: Shape, name: str) -> bool:
    """Whether an entry has a number for each of the block's, if it has the block's shape."""
    declared = declared_entries(method, block)
    if name in declared:
        return declared[name].axis is None
    # A square block's factor has the block's shape too, so ask about one with unlike sides.
    probe = _UNLIKE_LENGTHS[: len(block)]
    with contextlib.suppress(KeyError, ValueError, StageError):
        return bool(template(method, probe)[name].shape[1:] == probe)
    return not method.factors(block, [name])


def may_be_recut(method: Method, block: Shape, names: Iterable[str]) -> list[str]:
    """Those of these entries that are kept entry by entry, and so can be cut in any way."""
    declared = declared_entries(method, block)
    rotated = [name for name, entry in declared.items() if entry.rotated]
    return [x for x in names if x not in rotated and follows_the_block(method, block, x)]


def most_blocks(backend: Backend, method: Method, device: Any, block: Shape, blocks: int) -> float:
    """How many of these equal blocks one stack should hold."""
    each = block_entries(method, block, template(method, block))
    return backend.stack_entries(device, blocks * each, blocks * flops(method, block)) / each


def collect(
    state: State, backend: Backend, method: Method, member: int, device: Any
) -> ParameterState:
    """A parameter's own arrays. Any that it lacks are allocated on `device`."""
    slot, regions = state.slots[member], []
    for number, (region, held) in enumerate(zip(slot.tiling.regions, slot.share, strict=True)):
        if (member, number) not in state.regions:
            state.regions[member, number] = _new_entries(
                backend, method, len(held), region.block, slot.narrow, device
            )
        regions.append(state.regions[member, number])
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
    size = sum(_entries(methods[state.slots[m].group], state.slots[m]) for m in devices)
    standing, wanted = _alike(state, before), _alike(state, devices)
    kept = {m for key, alike in wanted.items() if standing.get(key) == alike for m in alike}
    stacks = [held for held in state.stacks if held.stack.pieces[0].member in kept]
    state.drop_stacks()
    for member in before.keys() - devices.keys():  # Their views would keep old stacks alive.
        for number in range(len(state.slots[member].share)):
            if (member, number) in state.regions:
                own = _joined(backend, [state.regions[member, number]], before[member])
                state.regions[member, number] = own
    for members in wanted.values():
        if members[0] not in kept:
            method = methods[state.slots[members[0]].group]
            stacks += _form_stacks(state, backend, method, members, devices[members[0]])
    state.is_large = any(size > backend.small_model(device) for device in devices.values())
    state.stacks, state.devices = stacks, devices


def take_over(state: State, backend: Backend, stacks: Iterable[tuple[Stack, Entries]]) -> None:
    """Let these stacks' arrays be the regions. A region that lies in several is joined."""
    parts = defaultdict(list)
    for stack, entries in stacks:
        counts = stack.regions()
        for key, part in zip(counts, _split(backend, entries, list(counts.values())), strict=True):
            parts[key].append(part)
    for key, (first, *others) in parts.items():
        if others:
            first = {n: backend.xp.concat([x, *(of[n] for of in others)]) for n, x in first.items()}
        state.regions[key] = first


def is_part_of_a_region(state: State, stack: Stack) -> bool:
    first = stack.pieces[0]
    return stack.blocks < len(state.slots[first.member].share[first.region])


def view_of_part(state: State, stack: Stack) -> Entries:
    first = stack.pieces[0]
    blocks = slice(first.offset, first.offset + stack.blocks)
    return {name: x[blocks, ...] for name, x in state.regions[first.member, first.region].items()}


def _entries(method: Method, slot: Slot) -> int:
    """Of the whole parameter, which the method may refuse."""
    regions = zip(slot.tiling.regions, templates(method, slot), strict=True)
    return sum(
        region.blocks * block_entries(method, region.block, entries) for region, entries in regions
    )


def _alike(state: State, devices: Mapping[int, Any]) -> dict[Any, list[int]]:
    alike = defaultdict(list)
    for member, device in devices.items():  # repr, since some devices cannot be hashed.
        alike[state.slots[member].group, state.steps.get(member, 0), repr(device)].append(member)
    return alike


def _form_stacks(
    state: State, backend: Backend, method: Method, members: list[int], device: Any
) -> list[StackState]:
    most, formed = functools.partial(most_blocks, backend, method, device), []
    for stack in plan({member: state.slots[member] for member in members}, most):
        if stack.pieces[0].offset == 0:
            entries = _bring_together(state, backend, method, stack, device)
        if is_part_of_a_region(state, stack):
            entries = view_of_part(state, stack)
        plain, refreshing = (stack.blocks * flops(method, stack.block, share) for share in (0, 1))
        formed.append(StackState(stack, device, entries, {}, (plain, refreshing)))
    for member in members:  # A region of which this process holds no block is in no stack.
        collect(state, backend, method, member, device)
    return formed


def _bring_together(
    state: State, backend: Backend, method: Method, stack: Stack, device: Any
) -> Entries:
    """Move the stack's regions, whole, into new arrays on `device`, where they lie side by side."""

    def new(blocks: int) -> Entries:
        return _new_entries(backend, method, blocks, stack.block, stack.narrow, device)

    counts = {key: len(state.slots[key[0]].share[key[1]]) for key in stack.regions()}
    if any(key in state.regions for key in counts):
        parts = [state.regions.get(key) or new(count) for key, count in counts.items()]
        entries = _joined(backend, parts, device)
    else:
        entries = new(sum(counts.values()))
    state.regions.update(zip(counts, _split(backend, entries, list(counts.values())), strict=True))
    return entries


def _new_entries(
    backend: Backend, method: Method, blocks: int, shape: Shape, narrow: str, device: Any
) -> Entries:
    with backend.on_device(device):
        entries = initial_entries(backend, method, blocks, shape, narrow, device)
    # A variant may give one array under two names, or one that cannot be written into.
    return entries if method.is_built_in else _joined(backend, [entries], device)


def _joined(backend: Backend, parts: Sequence[Entries], device: Any) -> Entries:
    """A copy, on `device`."""
    joined = {}
    with backend.on_device(device):
        for name in parts[0]:
            moved = [backend.move(part[name], device) for part in parts]
            joined[name] = backend.contiguous(concat(backend.xp, moved))
    return joined


def _split(backend: Backend, entries: Entries, counts: Sequence[int]) -> list[Entries]:
    """Any blocks after these, as a mesh's padding, are left out."""
    parts = {name: backend.split(array, counts) for name, array in entries.items()}
    return [{name: parts[name][at] for name in parts} for at in range(len(counts))]


# Where a parameter's state is kept.


def state_device(backend: Backend, method: Method, device: Any) -> Any:
    """`device` is the parameter's."""
    wanted, dtype = method.state_device, method.state_dtype
    if wanted is None and backend.has_dtype(dtype, device):
        return device
    try:
        found = backend.find_device(wanted)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"state_device={wanted!r} cannot be used: {error}") from None
    if not backend.has_dtype(dtype, found):
        raise TypeError(
            f"device {found} has no {dtype}, which exact state needs. Pass another state_device, "
            'or state_dtype="float32" to trade exactness for speed'
        )
    return found


def state_devices(
    backend: Backend, methods: Sequence[Method], slots: Iterable[Slot], params: Iterable[Array]
) -> list[Any]:
    pairs = zip(slots, params, strict=True)
    return [state_device(backend, methods[slot.group], backend.device(x)) for slot, x in pairs]

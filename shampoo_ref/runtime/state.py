"""An optimizer's state. It stays stacked between steps, and comes apart per parameter on demand."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array, Entries, Shape
from shampoo_ref.runtime.balance import flops
from shampoo_ref.runtime.blocks import concat
from shampoo_ref.runtime.layout import Layout, Share, Tiling, block_entries, plan, tile, whole_share
from shampoo_ref.runtime.run_stack import initialize


class Slot(NamedTuple):
    """What is fixed about a parameter. `group` picks its method."""

    name: str
    group: int
    tiling: Tiling
    share: Share

    @classmethod
    def create(cls, name: str, shape: Shape, method: Method, group: int = 0) -> "Slot":
        tiling = tile(tuple(shape), method.merge, method.block_size)
        return cls(name, group, tiling, whole_share(tiling))

    def whole(self) -> "Slot":
        """The slot of a process that holds every block."""
        return self._replace(share=whole_share(self.tiling))


class ParameterState(NamedTuple):
    """The steps that one parameter has taken, and the entries of each of its regions."""

    steps: int
    regions: tuple[Entries, ...]


class Cohort(NamedTuple):
    """Parameters that share stacks, since they share a group, a device and a step count."""

    members: tuple[int, ...]
    steps: int
    device: Any
    layout: Layout
    stacks: tuple[Entries, ...]


@dataclasses.dataclass(frozen=True)
class State:
    """A parameter is in one cohort, or in `loose`, or else has no state yet."""

    slots: tuple[Slot, ...]
    cohorts: tuple[Cohort, ...] = ()
    loose: Mapping[int, ParameterState] = dataclasses.field(default_factory=dict)
    skipped_steps: int = 0


def initial_entries(
    backend: Backend, method: Method, blocks: int, shape: Shape, device: Any
) -> Entries:
    dtype = getattr(backend.xp, method.state_dtype)
    return initialize(method, Step(backend, blocks, shape, dtype, device))


def templates(method: Method, slot: Slot) -> list[Entries]:
    """Each region's state for no blocks: NumPy arrays that have its shapes but take no memory."""
    backend = Backend(np)
    try:
        return [initial_entries(backend, method, 0, r.block, "cpu") for r in slot.tiling.regions]
    except ValueError as error:
        raise ValueError(f"parameter {slot.name!r}: {error}") from None


def initial_state(backend: Backend, method: Method, slot: Slot, device: Any) -> ParameterState:
    templates(method, slot)  # The method may refuse the parameter.
    regions = zip(slot.tiling.regions, slot.share, strict=True)
    return ParameterState(
        0,
        tuple(initial_entries(backend, method, len(held), r.block, device) for r, held in regions),
    )


def unstack(backend: Backend, state: State) -> dict[int, ParameterState]:
    """The state of each parameter that has any."""
    found = dict(state.loose)
    for cohort in state.cohorts:
        found.update(unstack_cohort(backend, cohort))
    return found


def unstack_cohort(backend: Backend, cohort: Cohort) -> dict[int, ParameterState]:
    parts: list[list[dict[str, list[Array]]]] = [
        [defaultdict(list) for _ in tiling.regions] for tiling in cohort.layout.tilings
    ]
    for stack, entries in zip(cohort.layout.stacks, cohort.stacks, strict=True):
        for name, array in entries.items():
            split = backend.split(array, [piece.blocks for piece in stack.pieces])
            for piece, part in zip(stack.pieces, split, strict=True):
                parts[piece.member][piece.region][name].append(part)
    # concat copies even a lone part, so no parameter keeps its old stack alive.
    return {
        member: ParameterState(
            cohort.steps,
            tuple({name: backend.xp.concat(p) for name, p in region.items()} for region in regions),
        )
        for member, regions in zip(cohort.members, parts, strict=True)
    }


def stack_states(
    backend: Backend, layout: Layout, states: Sequence[ParameterState], device: Any
) -> tuple[Entries, ...]:
    """The entries of the layout's stacks: fresh copies, on `device`."""
    stacks = []
    for stack in layout.stacks:
        parts: dict[str, list[Array]] = defaultdict(list)
        for piece in stack.pieces:
            held = slice(piece.offset, piece.offset + piece.blocks)
            for name, array in states[piece.member].regions[piece.region].items():
                parts[name].append(backend.move(array[held, ...], device))
        stacks.append({n: backend.contiguous(concat(backend.xp, p)) for n, p in parts.items()})
    return tuple(stacks)


def regroup(
    backend: Backend, methods: Sequence[Method], state: State, devices: Mapping[int, Any]
) -> State:
    """Stack the parameters in `devices`, and only those, each on its device.

    The cohorts depend on nothing but the arguments' values, so a resumed run forms the same
    stacks as an unbroken one, and rounds in the same way.
    """
    if _is_grouped(state, devices):
        return state
    steps = {member: saved.steps for member, saved in state.loose.items()}
    for cohort in state.cohorts:
        steps.update(dict.fromkeys(cohort.members, cohort.steps))
    wanted = defaultdict(list)
    for member, device in devices.items():  # repr, since some devices cannot be hashed.
        wanted[state.slots[member].group, steps.get(member, 0), repr(device)].append(member)
    cohorts: dict[tuple[int, ...], Cohort | None] = dict.fromkeys(map(tuple, wanted.values()))

    loose = dict(state.loose)
    for cohort in state.cohorts:
        if cohort.members in cohorts and cohort.device == devices[cohort.members[0]]:
            cohorts[cohort.members] = cohort
        else:
            loose.update(unstack_cohort(backend, cohort))

    def form(members: tuple[int, ...]) -> Cohort:
        slots, device = [state.slots[member] for member in members], devices[members[0]]
        tilings, shares = [slot.tiling for slot in slots], [slot.share for slot in slots]
        method = methods[slots[0].group]

        def stack_entries(block: Shape, blocks: int) -> float:
            work = blocks * flops(method, block)
            return backend.stack_entries(device, blocks * block_entries(block), work)

        layout = plan(tilings, shares, stack_entries)
        states = [
            loose.pop(member) if member in loose else initial_state(backend, method, slot, device)
            for member, slot in zip(members, slots, strict=True)
        ]
        stacks = stack_states(backend, layout, states, device)
        return Cohort(members, states[0].steps, device, layout, stacks)

    formed = tuple(cohort or form(members) for members, cohort in cohorts.items())
    return State(state.slots, formed, loose, state.skipped_steps)


def _is_grouped(state: State, devices: Mapping[int, Any]) -> bool:
    """Whether the last step's cohorts still stand, as they do on nearly every step."""
    return devices == {
        member: cohort.device for cohort in state.cohorts for member in cohort.members
    }

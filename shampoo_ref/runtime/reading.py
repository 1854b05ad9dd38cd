"""One entry of one parameter's state, put back together."""

import contextlib
from collections.abc import Sequence
from typing import Any

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Backend, Entries
from shampoo_ref.linalg.factors import concat
from shampoo_ref.runtime.blocks import as_parameter, shaped_as_blocks
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.run_stack import StageError
from shampoo_ref.runtime.state import State, initial_entries, template, templates

_UNLIKE_LENGTHS = (2, 3, 5, 7, 11, 13, 17, 19)


def find(methods: Sequence[Method], slots: Sequence[Slot], name: str, entry: str) -> int:
    """The parameter's place among the slots, if it has this entry."""
    names = [slot.name for slot in slots]
    if not isinstance(name, str):
        raise TypeError(f"name the parameter, as in {names[0]!r}; got {type(name).__name__}")
    if name not in names:
        raise KeyError(f"there is no parameter {name!r}; the first are {names[:3]}")
    slot = slots[names.index(name)]
    known = [list(entries) for entries in templates(methods[slot.group], slot)]
    if not known or any(entry not in entries for entries in known):
        raise KeyError(f"parameter {name!r} has no entry {entry!r}; it has {[*known, []][0]}")
    return names.index(name)


def read(
    backend: Backend, methods: Sequence[Method], state: State, name: str, entry: str, device: Any
) -> Array:
    """A copy. The state stays as it is stacked."""
    member = find(methods, state.slots, name, entry)
    slot = state.slots[member]
    method = methods[slot.group]
    with backend.on_device(device):
        regions = [{entry: x} for x in held_blocks(backend, method, state, member, entry, device)]
        return put_together(method, slot, regions, entry)


def held_blocks(
    backend: Backend, method: Method, state: State, member: int, entry: str, device: Any
) -> list[Array]:
    """For each region, a copy of the blocks that this process holds."""
    state.require_whole()
    slot, found = state.slots[member], []
    parts: list[list[Array]] = [[] for _ in slot.share]
    for stack, _, entries, *_ in state.stacks:
        start = 0
        for piece in stack.pieces:
            if piece.member == member:
                parts[piece.region].append(entries[entry][start : start + piece.blocks, ...])
            start += piece.blocks
    for number, (region, held) in enumerate(zip(slot.tiling.regions, slot.share, strict=True)):
        parts[number] += [entries[entry] for _, entries in state.loose.get((member, number), ())]
        if not parts[number]:
            new = initial_entries(backend, method, len(held), region.block, slot.narrow, device)
            parts[number].append(new[entry])
        found.append(concat(backend.xp, [backend.move(part, device) for part in parts[number]]))
    return found


def put_together(method: Method, slot: Slot, regions: Sequence[Entries], entry: str) -> Array:
    """In the parameter's shape if it has that. Otherwise, a list with an array for each block."""
    if _follows_the_blocks(method, slot, entry) and shaped_as_blocks(slot.tiling, regions, entry):
        return as_parameter(slot.tiling, regions, entry)
    corners = {
        next(region.boxes(range(at, at + 1))).start: entries[entry][at, ...]
        for region, entries in zip(slot.tiling.regions, regions, strict=True)
        for at in range(region.blocks)
    }
    return [corners[corner] for corner in sorted(corners)]


def _follows_the_blocks(method: Method, slot: Slot, entry: str) -> bool:
    """A square block's factor has the block's shape too, so ask about one with unlike sides."""
    probe = _UNLIKE_LENGTHS[: len(slot.tiling.regions[0].block)]
    with contextlib.suppress(KeyError, ValueError, StageError):
        return bool(template(method, probe, slot.narrow)[entry].shape[1:] == probe)
    return True

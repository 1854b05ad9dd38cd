"""Shapes only: how the blocks of many parameters are grouped into stacks."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shampoo_ref.algorithms.method import LAYOUT, Method
from shampoo_ref.backend import Entries, Shape, dtype_name
from shampoo_ref.linalg.draws import fingerprint
from shampoo_ref.runtime.tiling import Region, Tiling, tile


class Slot(NamedTuple):
    """What is fixed about a parameter. `group` picks its method."""

    name: str
    group: int
    tiling: Tiling
    share: tuple[range, ...]  # For each region, the blocks that this process holds.
    narrow: str = ""  # Its dtype, if that has 16 bits. It then has a carry.
    role: str = ""

    @classmethod
    def create(cls, name: str, param: Any, method: Method, group: int = 0) -> "Slot":
        """`param` has a shape and a dtype."""
        try:
            tiling = tiling_for(tuple(param.shape), vars(method), method.is_entrywise)
        except ValueError as error:
            raise ValueError(f"parameter {name!r}: {error}") from None
        return cls(name, group, tiling, (), narrow_name(param.dtype)).whole()

    def whole(self) -> "Slot":
        """The slot of a process that holds every block."""
        return self._replace(share=tuple(range(region.blocks) for region in self.tiling.regions))

    def only(self, number: int) -> "Slot":
        """The slot of a process that holds only this region."""
        return self._replace(
            share=tuple(x if at == number else range(0) for at, x in enumerate(self.share))
        )


def tiling_for(shape: Shape, options: Mapping[str, Any], is_entrywise: bool) -> Tiling:
    try:
        return tile(shape, *map(options.get, LAYOUT))
    except ValueError:
        if is_entrywise:  # A bias may inherit its matrix's layout, which could not affect it.
            return tile(shape, None, None, None)
        raise


def narrow_name(dtype: Any) -> str:
    return name if (name := dtype_name(dtype)) in ("bfloat16", "float16") else ""


class Piece(NamedTuple):
    """The box of one region's blocks that lies in one stack."""

    member: int  # The parameter's place among the slots.
    tiling: Tiling
    region: int
    offset: int  # Of its first block, among those of the region that this process holds.
    blocks: int
    box: Region
    slices: tuple[slice, ...] | None  # None if the box is the whole parameter.
    is_verbatim: bool  # Whether the blocks, end to end, are the parameter as it stands.


class Stack(NamedTuple):
    """Equal blocks, of one parameter or of several, that take their step together."""

    block: Shape
    blocks: int
    pieces: tuple[Piece, ...]
    group: int
    narrow: str


def block_entries(block: Shape, entries: Entries) -> int:
    """Roughly how many numbers a block's step works on, given any stack of its state."""
    return max(math.prod(block) * (1 + len(block)), factor_entries(entries))


def factor_entries(entries: Entries) -> int:
    return sum(math.prod(x.shape[1:]) for name, x in entries.items() if name.startswith("factor"))


def plan(
    slots: Mapping[int, Slot],
    most_blocks: Callable[[Shape, int], float] = lambda block, blocks: math.inf,
) -> list[Stack]:
    """Group equal blocks into even stacks, of up to about `most_blocks(block, blocks)` each.

    By default, each shape of block has one stack for each group and narrow dtype.
    """
    alike: dict[tuple[Shape, int, str], list[tuple[int, int, range]]] = defaultdict(list)
    for member, slot in slots.items():
        for number, (region, held) in enumerate(zip(slot.tiling.regions, slot.share, strict=True)):
            if held:
                alike[region.block, slot.group, slot.narrow].append((member, number, held))
    stacks = []
    for (block, group, narrow), holdings in alike.items():
        total = sum(len(held) for _, _, held in holdings)
        # A power of two, so that the stacks share out evenly among threads.
        count = 2 ** math.ceil(math.log2(max(1, total / most_blocks(block, total))))
        for pieces in _fill_stacks(slots, holdings, math.ceil(total / count)):
            blocks = sum(piece.blocks for piece in pieces)
            stacks.append(Stack(block, blocks, tuple(pieces), group, narrow))
    return stacks


def _fill_stacks(
    slots: Mapping[int, Slot], holdings: Sequence[tuple[int, int, range]], per_stack: int
) -> list[list[Piece]]:
    stacks: list[list[Piece]] = []
    room = 0
    for member, number, held in holdings:
        offset, tiling = 0, slots[member].tiling
        while offset < len(held):
            if room == 0:
                stacks.append([])
                room = per_stack
            taken = held[offset : offset + room]
            for box in tiling.regions[number].boxes(taken):
                slices = None if box.extent == tiling.merged else box.slices
                rows = (box.blocks * box.block[0], *box.block[1:])
                verbatim = box.extent == rows == tiling.shape and not (slices or tiling.order)
                piece = Piece(member, tiling, number, offset, box.blocks, box, slices, verbatim)
                stacks[-1].append(piece)
                offset += box.blocks
            room -= len(taken)
    return stacks


def identities(slots: Sequence[Slot], stack: Stack) -> NDArray[np.int32]:
    """For each block, a number for its parameter's name, and its own place in that parameter."""
    found = []
    for piece in stack.pieces:
        slot = slots[piece.member]
        name, first = fingerprint(unwrapped(slot.name)), first_block(slot, piece)
        found += [(name, first + at) for at in range(piece.blocks)]
    return np.array(found, np.int32)


def first_block(slot: Slot, piece: Piece) -> int:
    """Blocks count through each region in turn, as in a checkpoint."""
    before = sum(region.blocks for region in slot.tiling.regions[: piece.region])
    return before + slot.share[piece.region].start + piece.offset


def unwrapped(name: str) -> str:
    """Without what DDP and `torch.compile` put in a parameter's name."""
    return re.sub(r"\b(module|_orig_mod)\.", "", name)

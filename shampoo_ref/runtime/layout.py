"""Shapes only: how blocks are grouped into stacks, and shared among threads and processes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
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
    name = dtype_name(dtype)
    return name if name in ("bfloat16", "float16") else ""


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

    def regions(self) -> dict[tuple[int, int], int]:
        """How many of its blocks are in each region, by the parameter's place and the region's."""
        counts: dict[tuple[int, int], int] = defaultdict(int)
        for piece in self.pieces:
            counts[piece.member, piece.region] += piece.blocks
        return counts


def block_entries(method: Method, block: Shape, entries: Entries) -> int:
    """Roughly how many numbers a block's step works on, given any stack of its state."""
    return max(math.prod(block) * (1 + len(block)), factor_entries(method, block, entries))


def factor_entries(method: Method, block: Shape, entries: Entries) -> int:
    return sum(math.prod(entries[name].shape[1:]) for name in method.factors(block, entries))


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
    slots: Mapping[int, Slot], holdings: Sequence[tuple[int, int, range]], size: int
) -> list[list[Piece]]:
    """A stack is several whole regions, or a part of one. Either can be a view of the state."""
    stacks: list[list[Piece]] = []
    shared: list[Piece] = []
    room = 0
    for member, number, held in holdings:
        tiling = slots[member].tiling
        if len(held) > size:
            for offset in range(0, len(held), size):
                stacks.append(_pieces(member, tiling, number, held[offset : offset + size], offset))
            continue
        if 2 * room < len(held):  # Most of the region would not fit.
            shared, room = [], size
            stacks.append(shared)
        shared += _pieces(member, tiling, number, held, 0)
        room -= len(held)
    return stacks


def _pieces(member: int, tiling: Tiling, number: int, taken: range, offset: int) -> list[Piece]:
    """A run of one region's blocks, as boxes."""
    pieces = []
    for box in tiling.regions[number].boxes(taken):
        slices = None if box.extent == tiling.merged else box.slices
        rows = (box.blocks * box.block[0], *box.block[1:])
        is_verbatim = box.extent == rows == tiling.shape and not (slices or tiling.order)
        pieces.append(Piece(member, tiling, number, offset, box.blocks, box, slices, is_verbatim))
        offset += box.blocks
    return pieces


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


# Share work among threads and processes, by a rough cost of each block's step.

# An eigendecomposition, and a pass through memory, in the flops of a product that takes as long.
_EIGH_CUBIC, _EIGH_QUADRATIC = 10, 2000
_FLOPS_PER_PASS = 50
_PASSES = 4


def flops(method: Method, block: Shape, refresh: float | None = None) -> float:
    """`refresh` is 1 on a step that refreshes and 0 on another. By default, it is the average."""
    products, sizes, every = method.cost(block)
    share = 1 / every if refresh is None else refresh
    roots = sum(_EIGH_CUBIC * n**3 + _EIGH_QUADRATIC * n**2 for n in sizes)
    return products + math.prod(block) * _PASSES * _FLOPS_PER_PASS + share * roots


def arithmetic(method: Method, block: Shape) -> float:
    """The flops of an average step, with no allowance for what else takes time."""
    products, sizes, every = method.cost(block)
    return products + sum(_EIGH_CUBIC * n**3 for n in sizes) / every


def divide(
    methods: Sequence[Method], slots: Sequence[Slot], loads: list[float]
) -> list[tuple[tuple[range, ...], ...]]:
    """Each slot's share for each process. `loads` has one cost per process, and is added to.

    Every process takes an equal run of a region's blocks. What is left over goes to the least
    loaded, and the costliest blocks are dealt first.
    """
    regions = [
        (flops(methods[slot.group], region.block), member, number, region.blocks)
        for member, slot in enumerate(slots)
        for number, region in enumerate(slot.tiling.regions)
    ]
    ranks = range(len(loads))
    runs = {}
    for cost, member, number, blocks in sorted(regions, key=lambda region: -region[0]):
        each, left_over = divmod(blocks, len(loads))
        idle = set(sorted(ranks, key=loads.__getitem__)[:left_over])
        counts = [each + (rank in idle) for rank in ranks]
        loads[:] = [load + count * cost for load, count in zip(loads, counts, strict=True)]
        runs[member, number] = [range(*run) for run in pairwise(accumulate(counts, initial=0))]
    return [
        tuple(tuple(runs[member, n][rank] for n in range(len(slot.share))) for rank in ranks)
        for member, slot in enumerate(slots)
    ]

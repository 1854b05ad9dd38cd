"""What an optimizer will hold for each parameter, worked out without allocating it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.shampoo_options import DEFAULT_MAX_DIM
from shampoo_ref.backend import Shape
from shampoo_ref.runtime.balance import arithmetic
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import templates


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


def _summarize_slot(method: Method, slot: Slot) -> ParameterSummary:
    if may_refuse := getattr(method, "max_dim", 0) is None:
        method = method.with_traced({"max_dim": math.inf})
    blocks: Counter[Shape] = Counter()
    factors: Counter[Shape] = Counter()
    size = 0
    regions = zip(slot.tiling.regions, slot.share, templates(method, slot), strict=True)
    for region, held, entries in regions:
        blocks[region.block] += len(held)
        for name, array in entries.items():
            size += len(held) * math.prod(array.shape[1:]) * array.itemsize
            if name.startswith("factor"):
                factors[array.shape[1:]] += len(held)
    refused = may_refuse and any(shape[0] > DEFAULT_MAX_DIM for shape in factors)
    flops = sum(count * arithmetic(method, block) for block, count in blocks.items())
    return ParameterSummary(
        slot.name, slot.tiling.shape, dict(+blocks), dict(+factors), size, refused, slot.role, flops
    )


def format_bytes(size: float) -> str:
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    return f"{size / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _tally(counts: dict[Shape, int], vector_prefix: str) -> str:
    return ", ".join(
        f"{count} of {vector_prefix * (len(shape) == 1)}{'x'.join(map(str, shape))}"
        for shape, count in counts.items()
    )

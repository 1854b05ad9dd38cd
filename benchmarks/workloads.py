"""The shapes that the benchmarks time, and gradients for them."""

from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Workload(NamedTuple):
    name: str
    shapes: list[Shape]
    block_size: int

    def gradients(self, count: int = 4) -> list[list[np.ndarray]]:
        """`count` sets of seeded float32 gradients, for a run to cycle through."""
        rng = np.random.default_rng(0)
        return [
            [rng.standard_normal(shape, dtype=np.float32) for shape in self.shapes]
            for _ in range(count)
        ]


def transformer(width: int, layers: int) -> Workload:
    layer = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return Workload(f"{width}x{layers}", layer * layers, width)


def conv_net() -> Workload:
    """Three convolutions, each with a bias and a norm's scale and shift, then a linear layer."""
    shapes: list[Shape] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        shapes += [(outputs, inputs, 3, 3), (outputs,), (outputs,), (outputs,)]
    return Workload("conv", [*shapes, (10, 64), (10,)], 64)


WORKLOADS = [
    Workload("matrix", [(32, 32)], 32),
    transformer(32, 8),
    conv_net(),
    transformer(128, 4),
    transformer(256, 2),
    transformer(512, 1),
]


def by_name(name: str) -> Workload:
    """One of WORKLOADS, or any transformer, written as WIDTHxLAYERS."""
    known = {workload.name: workload for workload in WORKLOADS}
    return known.get(name) or transformer(*map(int, name.split("x")))

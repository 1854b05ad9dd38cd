"""The shapes that the benchmarks time, and gradients for them."""

from typing import NamedTuple

import numpy as np
import scipy.fft

Shape = tuple[int, ...]


class Workload(NamedTuple):
    name: str
    shapes: list[Shape]
    block_size: int
    decay: float = 0.0

    def gradients(self, count: int = 4) -> list[list[np.ndarray]]:
        """`count` sets of seeded float32 gradients, for a run to cycle through.

        They are Gaussian. Along each axis, their covariance's i-th eigenvalue is i^(−decay).
        """
        rng = np.random.default_rng(0)
        sets = [
            [rng.standard_normal(shape, dtype=np.float32) for shape in self.shapes]
            for _ in range(count)
        ]
        return [[_correlate(grad, self.decay) for grad in grads] for grads in sets]


def _correlate(noise: np.ndarray, decay: float) -> np.ndarray:
    """Scale each frequency, so that the covariance is dense. The mean square stays 1."""
    for axis, size in enumerate(noise.shape if decay else ()):
        scales = np.arange(1, size + 1, dtype=np.float32) ** (-decay / 2)
        scaled = np.moveaxis(noise, axis, -1) * (scales / np.sqrt(np.mean(scales**2)))
        noise = np.moveaxis(scipy.fft.idct(scaled, norm="ortho"), -1, axis)
    return np.ascontiguousarray(noise)


def transformer(width: int, layers: int) -> Workload:
    layer = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return Workload(f"{width}x{layers}", layer * layers, width)


def conv_net() -> Workload:
    """Three convolutions, each with a bias and a norm's scale and shift, then a linear layer."""
    shapes: list[Shape] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        shapes += [(outputs, inputs, 3, 3), (outputs,), (outputs,), (outputs,)]
    return Workload("conv", [*shapes, (10, 64), (10,)], 64)


def gpt2_small() -> Workload:
    width = 768
    layer: list[Shape] = [(width,)] * 4
    for outputs, inputs in ((3, 1), (1, 1), (4, 1), (1, 4)):
        layer += [(outputs * width, inputs * width), (outputs * width,)]
    return Workload("gpt2", [(50257, width), (1024, width), *layer * 12, (width,), (width,)], 1024)


def resnet50() -> Workload:
    """Its kernels are folded to matrices, so that every contender cuts the same blocks."""
    convolutions, inputs = [(64, 3 * 7 * 7)], 64
    for width, repeats in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs))
        for _ in range(repeats):
            convolutions += [(width, inputs), (width, 9 * width), (4 * width, width)]
            inputs = 4 * width
    norms = [shape[:1] for shape in convolutions] * 2
    return Workload("resnet50", [*convolutions, *norms, (1000, 2048), (1000,)], 1024)


GPU_WORKLOADS = [gpt2_small(), resnet50()]
WORKLOADS = [
    Workload("matrix", [(32, 32)], 32),
    transformer(32, 8),
    conv_net(),
    transformer(128, 4),
    transformer(256, 2),
    transformer(512, 1),
]


def by_name(name: str) -> Workload:
    """A named workload, or any transformer, written as WIDTHxLAYERS."""
    known = {workload.name: workload for workload in WORKLOADS + GPU_WORKLOADS}
    return known.get(name) or transformer(*map(int, name.split("x")))

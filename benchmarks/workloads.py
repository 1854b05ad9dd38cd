"""The models that the benchmarks time, and their gradients.

A CPU workload records a real model's gradients as AdamW trains it. Those of the GPU's workloads
are drawn, with a decaying spectrum.
"""

import functools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import torch
from torch import nn

from benchmarks.training.tasks import CHARACTERS, CONTEXT, Transformer

Shape = tuple[int, ...]
Gradients = list[list[np.ndarray]]  # Sets of them, which a run cycles through.

_WARM_UP, _RECORDED = 20, 12


class Workload(NamedTuple):
    name: str
    shapes: list[Shape]
    block_size: int
    model: Callable[[], nn.Module] | None = None
    batches: Callable[[], Iterator[Any]] | None = None

    def gradients(self, count: int | None = None) -> Gradients:
        """Seeded, in float32. Each parameter's are scaled to a mean norm of 1."""
        sets = self._record(count or _RECORDED) if self.model else self._draw(count or 4)
        norms = [np.mean(list(map(np.linalg.norm, of))) or 1 for of in zip(*sets, strict=True)]
        return [[x / np.float32(n) for x, n in zip(of, norms, strict=True)] for of in sets]

    def _record(self, count: int) -> Gradients:
        torch.manual_seed(0)
        model, sets = self.model(), []
        optimizer = torch.optim.AdamW(model.parameters())
        for _, (inputs, labels) in zip(range(_WARM_UP + count), self.batches(), strict=False):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
            sets = [*sets, [param.grad.numpy() for param in model.parameters()]][-count:]
            optimizer.step()
        return sets

    def _draw(self, count: int) -> Gradients:
        rng = np.random.default_rng(0)
        return [[_correlated(rng, shape) for shape in self.shapes] for _ in range(count)]


def _correlated(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Along each axis, the covariance is dense, and its i-th eigenvalue is 1/i."""
    noise = rng.standard_normal(shape, dtype=np.float32)
    for axis, size in enumerate(shape):
        scaled = np.moveaxis(noise, axis, -1) * np.arange(1, size + 1, dtype=np.float32) ** -0.5
        noise = np.moveaxis(scipy.fft.idct(scaled, norm="ortho", workers=-1), -1, axis)
    return np.ascontiguousarray(noise)


def _text() -> Iterator[Any]:
    """Python's language reference."""
    codes = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    windows = (codes - 31).clamp(0, CHARACTERS - 1).unfold(0, CONTEXT + 1, 1)
    while True:
        batch = windows[torch.randint(len(windows), (16,))]
        yield batch[:, :-1], batch[:, 1:]


def _digits() -> Iterator[Any]:
    from sklearn.datasets import load_digits

    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    while True:
        batch = torch.randint(len(digits), (32,))
        yield pixels[batch].float().view(-1, 1, 8, 8) / 16, digits[batch]


def _mlp(width: int) -> nn.Module:
    hidden = nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def _conv_net(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, width // 4), (width // 4, width // 2), (width // 2, width)):
        layers += [nn.Conv2d(inputs, outputs, 3), nn.GroupNorm(1, outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def transformer(width: int, layers: int) -> Workload:
    """Only its matrices, with drawn gradients."""
    layer = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return Workload(f"{width}x{layers}", layer * layers, width)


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


USUAL = ["mlp-100", "conv-48", "text-28x6", "text-80x4", "text-144x2", "text-320x1"]
NAMES = "mlp-WIDTH, conv-WIDTH, text-WIDTHxLAYERS, gpt2 or resnet50"


def by_name(name: str) -> Workload:
    if drawn := {"gpt2": gpt2_small, "resnet50": resnet50}.get(name):
        return drawn()
    kind, _, sizes = name.partition("-")
    width, *layers = map(int, sizes.split("x"))
    build = {"mlp": _mlp, "conv": _conv_net, "text": functools.partial(Transformer, heads=2)}[kind]
    model = functools.partial(build, width, **({"depth": layers[0]} if layers else {}))
    with torch.device("meta"):
        shapes = [tuple(param.shape) for param in model().parameters()]
    return Workload(name, shapes, width, model, _text if kind == "text" else _digits)

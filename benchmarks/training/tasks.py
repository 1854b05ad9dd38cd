"""Small tasks on real data, each split three ways."""

import functools
import gzip
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
CONTEXT = 32
_MLP_CONTEXT = 8
CHARACTERS = 96  # Printable ASCII, and the newline.

Examples = tuple[Tensor, Tensor]


class Task(NamedTuple):
    """`splits` gives the inputs and labels of "train", "tune" and "test". `steps` is AdamW's."""

    model: Callable[[], nn.Module]
    splits: Callable[[], dict[str, Examples]]
    batch_size: int
    steps: int
    output: str = ""  # The name of the output layer's weight.


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 64, heads: int = 2, depth: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=width**-0.5)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(text) + self.positions.weight))


def gpt2(width: int) -> nn.Module:
    """With GPT-2's small initial weights."""
    model = Transformer(width, heads=width // 64, depth=1)
    for param in model.parameters():
        if param.ndim > 1:
            nn.init.normal_(param, std=0.02)
    return model


def text_mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Embedding(CHARACTERS, 16), nn.Flatten(), nn.Linear(16 * _MLP_CONTEXT, width)),
        *(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, CHARACTERS)),
    )


def image_mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(28 * 28, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)),
    )


def conv_net() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2), nn.GELU()),
        *(nn.Conv2d(16, 24, 3, stride=2), nn.GELU()),
        *(nn.Conv2d(24, 24, 2, stride=2), nn.GELU()),
        *(nn.Flatten(), nn.Linear(216, 64), nn.GELU(), nn.Linear(64, 10)),
    )


@functools.cache
def king_james_bible() -> dict[str, Examples]:
    """Windows that do not overlap, dealt out at random."""
    if not shutil.which("bible"):
        raise SystemExit("The text task needs Debian's package: apt install bible-kjv")
    verses = subprocess.check_output(["bible", "-f", "gen1:1-rev22:21"]).splitlines()
    text = b"\n".join(verse.partition(b" ")[2] for verse in verses)
    codes = torch.tensor(np.frombuffer(text, np.uint8)).long().sub(31).clamp(min=0)
    windows = codes.unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    parts = {"tune": windows[:1000], "test": windows[1000:2000], "train": windows[2000:]}
    return {name: (part[:, :-1], part[:, 1:]) for name, part in parts.items()}


@functools.cache
def next_characters() -> dict[str, Examples]:
    """A few characters, and the one that follows them."""
    return {
        name: (
            text.reshape(-1, _MLP_CONTEXT),
            following[:, _MLP_CONTEXT - 1 :: _MLP_CONTEXT].flatten(),
        )
        for name, (text, following) in king_james_bible().items()
    }


@functools.cache
def fashion_mnist() -> dict[str, Examples]:
    """The last 10,000 training images are held out for tuning."""
    if not FASHION_MNIST.is_dir():
        raise SystemExit("The image task needs Debian's package: apt install dataset-fashion-mnist")
    images, labels = _labelled_images("train")
    return {
        "train": (images[:50_000], labels[:50_000]),
        "tune": (images[50_000:], labels[50_000:]),
        "test": _labelled_images("t10k"),
    }


def _labelled_images(prefix: str) -> Examples:
    def read(name: str, header: int) -> Tensor:
        packed = (FASHION_MNIST / f"{prefix}-{name}-ubyte.gz").read_bytes()
        return torch.tensor(np.frombuffer(gzip.decompress(packed), np.uint8, offset=header))

    pixels = read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255
    return (pixels - 0.286) / 0.353, read("labels-idx1", 8).long()  # The training set's moments.


# The tasks on which every optimizer is tuned, and one for `recommended` and AdamW alone.
TUNED = {
    "text": Task(Transformer, king_james_bible, 32, 500, "head.1.weight"),
    "images": Task(conv_net, fashion_mnist, 128, 500, "9.weight"),
    "wide text": Task(lambda: Transformer(128, 2, 1), king_james_bible, 256, 300, "head.1.weight"),
}
# Those on which `recommended` takes AdamW's place, with nothing tuned.
SWAPPED = {
    "text MLP 64, batch 256": Task(lambda: text_mlp(64), next_characters, 256, 200),
    "text MLP 384, batch 32": Task(lambda: text_mlp(384), next_characters, 32, 200),
    "text MLP 512, batch 16": Task(lambda: text_mlp(512), next_characters, 16, 200),
    "image MLP 256, batch 64": Task(lambda: image_mlp(256), fashion_mnist, 64, 200),
    "conv net, batch 16": Task(conv_net, fashion_mnist, 16, 200),
    "conv net, batch 256": Task(conv_net, fashion_mnist, 256, 200),
    "transformer 64, batch 256": Task(lambda: gpt2(64), king_james_bible, 256, 100),
    "transformer 192, batch 16": Task(lambda: gpt2(192), king_james_bible, 16, 200),
    "transformer 512, batch 16": Task(lambda: gpt2(512), king_james_bible, 16, 100),
}
TASKS = TUNED | SWAPPED

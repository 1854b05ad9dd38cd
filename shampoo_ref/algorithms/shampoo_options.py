"""Shampoo's options, and what follows from them alone: the exponents and the refreshes."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np

from shampoo_ref.algorithms.declarations import (
    COUNT,
    DECAY,
    FLAG,
    NONE,
    POSITIVE,
    Rule,
    one_of,
    option,
    sequence_of,
    without,
)
from shampoo_ref.algorithms.method import Cost, Method
from shampoo_ref.backend import Array, Shape

# `refresh_every` as one number, or as a schedule of (from step, every) pairs.

type Interval = int | tuple[tuple[int, int], ...]

INTERVAL = COUNT | Rule(
    "a schedule of (from step, every) pairs, whose steps rise from 1",
    lambda value: (
        sequence_of(sequence_of(COUNT, 2)).accepts(value)
        and value[0][0] == 1
        and all(one[0] < other[0] for one, other in itertools.pairwise(value))
    ),
)


def interval_at(every: Interval, k: Array) -> Array:
    """F on step `k`, which may be an array."""
    if isinstance(every, int):
        return every
    changes = ((k >= start) * (new - old) for (_, old), (start, new) in itertools.pairwise(every))
    return every[0][1] + sum(changes)


def longest_interval(every: Interval) -> int:
    return every if isinstance(every, int) else max(interval for _, interval in every)


DEFAULT_MAX_DIM = 4096
_ONLY_FOR_FACTORS = (
    *("eps", "relative_ridge", "exponents", "p", "max_dim"),
    *("refresh_every", "start_step", "graft", "bias_correction"),
)


def check_normal(method: Method, *names: str) -> None:
    """A ridge that the state's dtype rounds to zero, or flushes, would be no ridge."""
    limits = np.finfo(method.state_dtype)
    low, high = float(limits.smallest_normal), float(limits.max)
    for name in names:
        if not low <= getattr(method, name) <= high:
            raise ValueError(
                f"{name} must be in [{low:.3g}, {high:.3g}] with {method.state_dtype} state; "
                f"got {getattr(method, name)!r}"
            )


def has_full_factor(length: int, max_dim: int | None) -> bool:
    """Another treatment of a long axis is another algorithm, so it must be asked for."""
    if max_dim is None and length > DEFAULT_MAX_DIM:
        raise ValueError(
            f"an axis of length {length:,} needs a {length:,}×{length:,} factor. Cut it with "
            f"block_size, set max_dim={DEFAULT_MAX_DIM} to do without a full factor there (or "
            f"max_dim={length} to keep one), or put it in a group with diagonal=True"
        )
    return max_dim is None or length <= max_dim


@dataclasses.dataclass(frozen=True)
class KroneckerOptions(Method):
    """The options of every method that keeps one factor per axis."""

    eps: float = option(1e-12, POSITIVE, "The ridge ε, inside the root.", traceable=True)
    _: dataclasses.KW_ONLY
    relative_ridge: float = option(
        0.0,
        DECAY,
        "ρ: raise each factor's ridge to at least ρ‖A‖_F. It keeps the step out of directions "
        "that the gradients have hardly visited.",
    )
    exponents: float | tuple[float, ...] | None = option(
        None,
        POSITIVE | sequence_of(POSITIVE) | NONE,
        "Raise the factors to minus these powers: one for every axis, or one each. By default, "
        "1/(2r) for r axes.",
    )
    max_dim: int | None = option(
        None,
        COUNT | NONE,
        "An axis longer than this after blocking keeps only its factor's diagonal. By default, "
        f"one longer than {DEFAULT_MAX_DIM} is refused.",
        unset=DEFAULT_MAX_DIM,
    )
    refresh_every: Interval = option(
        1, INTERVAL, "F: recompute the roots on steps 1 to F, then on multiples of F."
    )
    graft: Literal["adam", "rmsprop", "adagrad", "sgd"] | None = option(
        None,
        one_of("adam", "rmsprop", "adagrad", "sgd", None),
        "Give each block's direction the norm of this method's direction.",
    )
    graft_beta: float | None = option(
        None,
        DECAY | NONE,
        "The decay of the grafted method's squared gradients. By default the factors' β, or "
        "0.999 where the factors are sums.",
        traceable=True,
    )
    graft_eps: float = option(
        1e-8, POSITIVE, "The grafted method's ε, outside its root.", traceable=True
    )
    graft_gain: float = option(
        1.0, POSITIVE, "Multiply the grafted method's direction by this.", traceable=True
    )
    start_step: int | None = option(
        None,
        COUNT | NONE,
        "S: follow the grafted method alone before step S. Roots are computed at S, then on "
        "multiples of refresh_every.",
    )
    diagonal: bool = option(
        False,
        FLAG,
        "Keep no factors, and take AdamW's step, with graft_beta, graft_eps and both of its bias "
        "corrections. For embeddings, biases and norms.",
    )
    solver: Literal["auto", "eigh", "newton_schulz"] = option(
        "auto",
        one_of("auto", "eigh", "newton_schulz"),
        "How roots are computed; the result is the same. By default, the device and the size "
        "decide. Newton–Schulz serves exponents 1/2, 1/4, 1/8, ..., and leaves the rest to eigh.",
        saved=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_step is not None and self.graft is None:
            raise ValueError("start_step needs graft, whose direction the earlier steps follow")
        check_normal(self, "eps", "graft_eps")

    @property
    def graft_kind(self) -> str | None:
        return "adam" if self.diagonal else self.graft

    @property
    def keeps_roots(self) -> bool:
        """Whether some steps do not refresh. Otherwise the roots are scratch."""
        return self.has_stale_roots or self.start_step is not None

    @property
    def has_stale_roots(self) -> bool:
        return longest_interval(self.refresh_every) > 1 or self.chooses_blocks

    @property
    def caps_stale_directions(self) -> bool:
        return self.has_stale_roots and not self.graft_kind

    @property
    def first_refresh(self) -> int:
        return self.start_step or 1

    @property
    def is_entrywise(self) -> bool:
        return self.diagonal

    def without_limits(self) -> Self:
        return self.with_traced({"max_dim": math.inf}) if self.max_dim is None else self

    @classmethod
    def transposed(cls, settings: dict[str, Any], order: Shape) -> dict[str, Any]:
        exponents = settings.get("exponents")
        if not isinstance(exponents, tuple):
            return settings
        return settings | {"exponents": tuple(exponents[axis] for axis in order)}

    def refreshes(self, k: Array) -> Array:
        every, start = interval_at(self.refresh_every, k), self.start_step
        if start is not None:
            return (k == start) | ((k > start) & (k % every == 0))
        first = interval_at(self.refresh_every, 1)
        return longest_interval(self.refresh_every) == 1 or (k <= first) | (k % every == 0)

    def effective(self, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        if settings["diagonal"]:
            return without(settings, *_ONLY_FOR_FACTORS)
        if settings["graft"] is None:
            settings = without(settings, "graft_gain")
        if settings["graft"] in (None, "sgd"):
            settings = without(settings, "graft_beta", "graft_eps")
        exponents = settings["exponents"]
        if isinstance(exponents, tuple) and len(set(exponents)) == 1:
            settings = settings | {"exponents": exponents[0]}
        settings = settings | {"max_dim": min(settings["max_dim"], max(shape))}
        return settings if len(shape) == 2 else without(settings, "p")

    def cost(self, shape: Shape) -> Cost:
        sizes = [shape[axis] for axis in self.axis_exponents(shape)]
        full = tuple(size for size in sizes if size <= (self.max_dim or math.inf))
        return Cost(
            math.prod(shape) * (4 * sum(full) + 10), full, longest_interval(self.refresh_every)
        )

    def default_exponents(self, order: int) -> tuple[float, ...]:
        return (1 / (2 * order),) * order

    def axis_exponents(self, shape: Shape) -> dict[int, float]:
        """The exponent of each axis that has a factor."""
        if self.diagonal:
            return {}
        exponents = self.exponents or self.default_exponents(len(shape))
        if not isinstance(exponents, tuple):
            exponents = (exponents,) * len(shape)
        if len(exponents) != len(shape):
            raise ValueError(
                f"exponents has {len(exponents)} values, but its blocks are shaped {shape}. Give "
                "one exponent for all axes, or give this parameter options of its own"
            )
        return {axis: exponent for axis, exponent in enumerate(exponents) if exponent}


@dataclasses.dataclass(frozen=True)
class MomentumOptions(Method):
    """The options of a method that averages its gradients and its factors."""

    betas: tuple[float, float] = option(
        (0.95, 0.95),
        sequence_of(DECAY, 2),
        "(θ, β): the decay of the momentum, and of the factors.",
        traceable=True,
        saved=False,
    )
    _: dataclasses.KW_ONLY
    bias_correction: bool = option(
        False, FLAG, "Divide the momentum by 1−θᵏ, and the factors by 1−βᵏ."
    )
    nesterov: bool = option(False, FLAG, "Precondition θM + (1−θ)G in place of M.")


# The usual setting of the AlgoPerf winner: AdamWShampoo(params, lr, betas, **ALGOPERF).
ALGOPERF: Mapping[str, Any] = MappingProxyType(
    {
        "block_size": 1024,
        "merge": 1024,
        "refresh_every": 100,
        "start_step": 100,
        "eps": 1e-8,
        "bias_correction": True,
        "graft": "adam",
    }
)

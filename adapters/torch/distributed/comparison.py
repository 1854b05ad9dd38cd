"""What the ranks must have in common, and the words for how they differ."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.algorithms.declarations import without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot

_SAMPLE = 4096
_ROUNDING = 1e-3  # Ranks with other processors may clip a gradient a little differently.


def describe(
    methods: Sequence[Method], slots: Mapping[Tensor, Slot], steps: Sequence[int]
) -> dict[str, Any]:
    groups = sorted({slot.group for slot in slots.values()})
    return {
        "parameters": [f"{x.name!r}, {param.dtype} {x.tiling.shape}" for param, x in slots.items()],
        "groups": [slot.group for slot in slots.values()],
        "steps": list(steps),
        "options": {str(n): without(vars(methods[n]), "state_device") for n in groups},
        "missing": [slot.name for param, slot in slots.items() if param.grad is None],
    }


def digest(description: Mapping[str, Any]) -> int:
    return zlib.crc32(repr(description).encode())


def difference(described: Mapping[int, Mapping[str, Any]]) -> Exception:
    """The error for descriptions whose digests differ."""
    (first, ours), *others = described.items()
    for rank, theirs in others:
        facts = itertools.zip_longest(_facts(ours), _facts(theirs), fillvalue=("", "missing"))
        for (what, one), (same, other) in facts:
            if repr(one) != repr(other):
                return _error(what or same, (first, one), (rank, other))
    missing = [set(each["missing"]) for each in described.values()]
    name = min(set.union(*missing) - set.intersection(*missing), default="")
    return guards.BadStepError(
        f"the gradient of parameter {name!r} is None on some ranks only. Nothing has changed"
    )


def fingerprints(slots: Mapping[Tensor, Slot]) -> dict[str, list[float]]:
    """A few sums over each replica and its gradient, which tell unnamed parameters apart."""
    return {
        slot.name: [*_sums(param), *(() if param.grad is None else _sums(param.grad))]
        for param, slot in slots.items()
        if not tensors.is_sharded(param)
    }


def require_equal_replicas(found: Mapping[int, Mapping[str, list[float]]]) -> None:
    (first, ours), *others = found.items()
    for (rank, theirs), name in itertools.product(others, ours):
        for at, (one, other) in enumerate(zip(ours[name], theirs[name], strict=True)):
            if math.isfinite(one) and not math.isclose(one, other, rel_tol=_ROUNDING):
                raise ValueError(
                    f"{'the gradient of ' * (at >= 2)}parameter {name!r} differs between ranks "
                    f"{first} and {rank}. Every rank must list the same parameters in the same "
                    "order, and average their gradients, as DDP does. Nothing has changed"
                )


def _facts(described: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for place, name in enumerate(described["parameters"]):
        yield f"parameter number {place}", name
        for option, value in described["options"][str(described["groups"][place])].items():
            yield f"the {option} of parameter number {place}", value
        yield f"the step count of parameter number {place}", described["steps"][place]
        yield f"the group of parameter number {place}", described["groups"][place]


def _sums(array: Tensor) -> list[float]:
    flat = array.detach().flatten()
    sample = flat[:: len(flat) // _SAMPLE + 1].cpu().double()
    ramp = torch.linspace(1, 2, len(sample), dtype=sample.dtype, device="cpu") ** 4
    return [float(part.clamp(min=0) @ ramp) for part in (sample, -sample)]


def _error(what: str, *values: tuple[int, Any]) -> ValueError:
    found = " but ".join(f"{value} on rank {rank}" for rank, value in values)
    return ValueError(f"the ranks' optimizers differ: {what} is {found}. Nothing has changed")

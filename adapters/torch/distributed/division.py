"""Which process holds which of a parameter's blocks, and whether all agree on the model."""

import bisect
import functools
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shampoo_ref.adapters.torch.distributed.ranks import (
    PATIENCE,
    Indices,
    Meeting,
    Team,
    compact,
    is_sharded,
    layout,
    local,
    placements,
    shard_evenly,
    shard_indices,
    whole,
)
from shampoo_ref.algorithms.declarations import without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Shape
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.layout import Slot, divide, flops
from shampoo_ref.runtime.state import ParameterState
from shampoo_ref.runtime.tiling import Region, Tiling

# Indices only: which entries of a parameter go between a shard's holder and a block's owner.
#
# Both see the parameter with its axes merged. A shard then holds a rising list of indices along
# each axis, so what a box of blocks takes from it is a plain slice.

Shard = tuple[Indices, ...]
Share = tuple[range, ...]


class Part(NamedTuple):
    """The entries that one of an owner's boxes has in common with one shard."""

    box: int
    in_box: tuple[Any, ...]
    in_shard: tuple[slice, ...]
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def merged_shard(tiling: Tiling, held: Sequence[Indices]) -> Shard:
    """From the indices along each of the parameter's own axes."""
    axes = [(tiling.shape[axis], held[axis]) for axis in tiling.order or range(len(held))]
    if any(len(indices) == 0 for _, indices in axes):
        return (range(0),) * len(tiling.merged)
    shard: list[Indices] = []
    for merged in tiling.merged:
        indices: Indices = range(1)
        covered = 1
        while covered < merged:
            length, more = axes.pop(0)
            indices = compact(np.add.outer(np.multiply(indices, length), more).ravel())
            covered *= length
        shard.append(indices)
    return tuple(shard)


def boxes_of(tiling: Tiling, share: Share) -> list[tuple[int, Region]]:
    """The boxes that cover an owner's blocks, each with its region's number."""
    return [(n, box) for n, held in enumerate(share) for box in tiling.regions[n].boxes(held)]


def parts_between(boxes: Sequence[tuple[int, Region]], shard: Shard) -> list[Part]:
    parts = []
    for number, (_, box) in enumerate(boxes):
        cuts = [
            slice(bisect.bisect_left(held, cut.start), bisect.bisect_left(held, cut.stop))
            for held, cut in zip(shard, box.slices, strict=True)
        ]
        if all(cut.start < cut.stop for cut in cuts):
            within = [
                compact(np.subtract(held[cut], start))
                for held, cut, start in zip(shard, cuts, box.start, strict=True)
            ]
            runs = [slice(each.start, each.stop) for each in within if isinstance(each, range)]
            in_box = tuple(runs) if len(runs) == len(within) else np.ix_(*within)
            parts.append(Part(number, in_box, tuple(cuts), tuple(map(len, within))))
    return parts


def shares_by_shard(tiling: Tiling, shards: Sequence[Shard]) -> tuple[Share, ...] | None:
    """If only a batch axis is sharded, each rank can own blocks that it holds already."""
    if not tiling.regions or len(tiling.regions[0].block) == len(tiling.merged):
        return None
    arrays = [shard[0] for shard in shards if isinstance(shard[0], range)]
    whole = all(tuple(map(len, x[1:])) == tiling.merged[1:] for x in shards if len(x[0]))
    if not whole or len(arrays) < len(shards) or len(set(arrays)) == 1:
        return None
    shares = []
    for rank, held in enumerate(arrays):
        replicas, at = arrays.count(held), arrays[:rank].count(held)
        each = [region.blocks // tiling.merged[0] for region in tiling.regions]
        blocks = [range(held.start * count, held.stop * count) for count in each]
        shares.append(
            tuple(x[len(x) * at // replicas : len(x) * (at + 1) // replicas] for x in blocks)
        )
    return tuple(shares)


class Division:
    """One parameter's shard, and its share of the blocks, for each rank of a team."""

    def __init__(self, team: Team, param: Any, tiling: Tiling) -> None:
        self.team, self.tiling = team, tiling
        self.shards: list[Shard] = [tuple(map(range, tiling.merged))] * team.size
        self.replicas: list[Any] = list(range(team.size))  # Equal ones make one whole parameter.
        if is_sharded(param):
            grid, where = np.asarray(param.device_mesh.mesh), placements(param)
            places = {int(rank): place for place, rank in np.ndenumerate(grid)}
            for at, rank in enumerate(team.ranks):
                held = shard_indices(tiling.shape, where, grid.shape, places[rank])
                if at == team.rank and tuple(map(len, held)) != local(param).shape:
                    raise TypeError(f"its shard is not the one that {where} should give")
                self.shards[at] = merged_shard(tiling, held)
                self.replicas[at] = tuple(
                    x for x, p in zip(places[rank], where, strict=True) if p.is_replicate()
                )
        self.is_replicated = len(set(self.replicas)) == team.size
        self.shares: tuple[Share, ...] = shares_by_shard(tiling, self.shards) or ()
        self.gradients_stay = self.is_replicated or bool(self.shares)
        self.results_stay = self.gradients_stay and len(set(self.replicas)) == 1

    @functools.cached_property
    def boxes(self) -> list[Any]:
        return boxes_of(self.tiling, self.shares[self.team.rank])

    @functools.cached_property
    def owned(self) -> list[list[Part]]:
        """For each rank, what its shard has of this process's blocks."""
        return [parts_between(self.boxes, shard) for shard in self.shards]

    @functools.cached_property
    def held(self) -> list[list[Part]]:
        """For each rank, what this process's shard has of its blocks."""
        mine = self.shards[self.team.rank]
        return [parts_between(boxes_of(self.tiling, x), mine) for x in self.shares]

    def in_my_replica(self, parts: list[list[Part]]) -> list[list[Part]]:
        mine = self.replicas[self.team.rank]
        return [
            of if replica == mine else [] for of, replica in zip(parts, self.replicas, strict=True)
        ]


class Divisions:
    """A DTensor is divided over its mesh, and any other parameter over `process_group`, if set."""

    def __init__(self, process_group: Any = None) -> None:
        self.process_group, self.patience = process_group, PATIENCE
        self.by_param: dict[Tensor, Division] = {}
        self.compared = False  # Whether the ranks have compared their replicas.

    def meeting(self) -> Meeting:
        teams = dict.fromkeys(division.team.ranks for division in self.by_param.values())
        return Meeting(list(teams), self.patience)

    def meet(self, call: str) -> None:
        if self.by_param:
            self.meeting().open(call)

    def is_resharding(self, old: Any, new: Any) -> bool:
        """Whether `new` is `old`'s weights, laid out anew. All ranks give the same answer."""
        if layout(old) == layout(new):  # Only the very same memory is no new layer.
            return not is_sharded(new) and old.device == new.device and new.is_set_to(old)
        teams = [Team.of_mesh(x.device_mesh).ranks for x in (old, new) if is_sharded(x)]
        meeting = Meeting(teams, self.patience)
        meeting.open("the optimizer with resharded parameters")
        before, after = (whole(x.detach()) for x in (old, new))
        # One rank's word is enough, since accelerate may have loaded the weights on that one only.
        is_same = not before.is_meta and torch.equal(before.to(after), after)
        return bool(meeting.maximum([is_same])[0])

    def assign(
        self, methods: Sequence[Method], slots: Mapping[Tensor, Slot]
    ) -> dict[Tensor, Division]:
        """The next `by_param`. A parameter that has been divided stays so."""
        found = {param: self.by_param[param] for param in slots if param in self.by_param}
        for param, slot in slots.items():
            team = Team() if param in found else self._team(param)
            if team.ranks:
                try:
                    found[param] = Division(team, param, slot.tiling)
                except TypeError as error:
                    raise TypeError(f"parameter {slot.name!r}: {error}") from None
        # Frozen parameters are dealt apart, so as not to count as anyone's load.
        alike = defaultdict(list)
        for param, division in found.items():
            alike[division.team, param.requires_grad].append((slots[param], division))
        for (team, _), pairs in alike.items():
            loads = [0.0] * team.size
            for slot, division in pairs:
                costs = [flops(methods[slot.group], region.block) for region in slot.tiling.regions]
                for rank, share in enumerate(division.shares):
                    loads[rank] += sum(
                        cost * len(held) for cost, held in zip(costs, share, strict=True)
                    )
            new = [pair for pair in pairs if not pair[1].shares]
            for (_, division), shares in zip(
                new, divide(methods, [s for s, _ in new], loads), strict=True
            ):
                division.shares = shares
        return found

    def gather_state(self, param: Tensor, held: ParameterState, to: str) -> ParameterState:
        """All of a parameter's state, `to` every "host", to the "first" rank's, or to "shards"."""
        if param not in self.by_param:
            return held
        team, shares = self.by_param[param].team, self.by_param[param].shares
        receivers = range(1 if to == "first" else team.size)
        regions: tuple[dict[str, Tensor], ...] = tuple({} for _ in held.regions)
        for number, entries in enumerate(held.regions):
            for name in sorted(entries):
                mine, shape = entries[name].to(param.device), entries[name].shape[1:]
                parts = [[mine] * (rank in receivers) for rank in range(team.size)]
                each = math.prod(shape) * (team.rank in receivers)
                sizes = [len(share[number]) * each for share in shares]
                by_rank = team.exchange(parts, sizes, mine, is_local=False)().split(sizes)
                order = np.argsort([share[number].start for share in shares])
                full = torch.cat([by_rank[rank] for rank in order]).view(-1, *shape)
                regions[number][name] = shard_evenly(full, param) if to == "shards" else full.cpu()
        return ParameterState(held.steps, regions)

    def _team(self, param: Any) -> Team:
        if is_sharded(param):
            return Team.of_mesh(param.device_mesh)
        return Team() if self.process_group is None else Team.of_group(self.process_group)


def alone(param: Tensor, slot: Slot) -> Division:
    """For a parameter that is not divided."""
    division = Division(Team(), param, slot.tiling)
    division.shares = (slot.share,)
    return division


# What the ranks must have in common, and the words for how they differ.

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
        if not is_sharded(param)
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

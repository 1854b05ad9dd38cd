"""Which process holds which of a parameter's blocks."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shampoo_ref.adapters.torch.distributed import routes, tensors
from shampoo_ref.adapters.torch.distributed.meeting import PATIENCE, Meeting
from shampoo_ref.adapters.torch.distributed.routes import Part, Share
from shampoo_ref.adapters.torch.distributed.team import Team
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.balance import divide, flops
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import ParameterState
from shampoo_ref.runtime.tiling import Tiling


class Division:
    """One parameter's shard, and its share of the blocks, for each rank of a team."""

    def __init__(self, team: Team, param: Any, tiling: Tiling) -> None:
        self.team, self.tiling = team, tiling
        self.shards: list[routes.Shard] = [tuple(map(range, tiling.merged))] * team.size
        self.replicas: list[Any] = list(range(team.size))  # Equal ones make one whole parameter.
        if tensors.is_sharded(param):
            grid, where = np.asarray(param.device_mesh.mesh), tensors.placements(param)
            places = {int(rank): place for place, rank in np.ndenumerate(grid)}
            for at, rank in enumerate(team.ranks):
                held = tensors.shard_indices(tiling.shape, where, grid.shape, places[rank])
                if at == team.rank and tuple(map(len, held)) != tensors.local(param).shape:
                    raise TypeError(f"its shard is not the one that {where} should give")
                self.shards[at] = routes.merged_shard(tiling, held)
                self.replicas[at] = tuple(
                    x for x, p in zip(places[rank], where, strict=True) if p.is_replicate()
                )
        self.is_replicated = len(set(self.replicas)) == team.size
        self.shares: tuple[Share, ...] = routes.shares_by_shard(tiling, self.shards) or ()
        self.gradients_stay = self.is_replicated or bool(self.shares)
        self.results_stay = self.gradients_stay and len(set(self.replicas)) == 1

    @functools.cached_property
    def boxes(self) -> list[Any]:
        return routes.boxes_of(self.tiling, self.shares[self.team.rank])

    @functools.cached_property
    def owned(self) -> list[list[Part]]:
        """For each rank, what its shard has of this process's blocks."""
        return [routes.parts_between(self.boxes, shard) for shard in self.shards]

    @functools.cached_property
    def held(self) -> list[list[Part]]:
        """For each rank, what this process's shard has of its blocks."""
        mine = self.shards[self.team.rank]
        return [routes.parts_between(routes.boxes_of(self.tiling, x), mine) for x in self.shares]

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
        if tensors.layout(old) == tensors.layout(new):  # Only the very same memory is no new layer.
            return not tensors.is_sharded(new) and old.device == new.device and new.is_set_to(old)
        teams = [Team.of_mesh(x.device_mesh).ranks for x in (old, new) if tensors.is_sharded(x)]
        meeting = Meeting(teams, self.patience)
        meeting.open("the optimizer with resharded parameters")
        before, after = (tensors.whole(x.detach()) for x in (old, new))
        # One rank's word is enough, since accelerate may have loaded the weights on that one only.
        is_same = not before.is_meta and torch.equal(before.to(after), after)
        return bool(meeting.maximum([is_same])[0])

    def assign(
        self, methods: Sequence[Method], slots: Mapping[Tensor, Slot]
    ) -> dict[Tensor, Division]:
        """The next `by_param`. A parameter that has been divided stays so."""
        found = {param: self.by_param[param] for param in slots if param in self.by_param}
        for param, slot in slots.items():
            if param not in found and (team := self._team(param)).ranks:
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
                regions[number][name] = (
                    tensors.shard_evenly(full, param) if to == "shards" else full.cpu()
                )
        return ParameterState(held.steps, regions)

    def _team(self, param: Any) -> Team:
        if tensors.is_sharded(param):
            return Team.of_mesh(param.device_mesh)
        return Team() if self.process_group is None else Team.of_group(self.process_group)


def alone(param: Tensor, slot: Slot) -> Division:
    """For a parameter that is not divided."""
    division = Division(Team(), param, slot.tiling)
    division.shares = (slot.share,)
    return division

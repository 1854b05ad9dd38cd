"""Which process holds which of a parameter's blocks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.distributed.team import Team
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime.balance import divide
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.state import ParameterState, templates


class Division(NamedTuple):
    team: Team
    shares: tuple[tuple[range, ...], ...]  # Each rank's `Slot.share`.


class Divisions:
    """A DTensor is divided over its mesh, and any other parameter over `process_group`, if set."""

    def __init__(self, process_group: Any = None) -> None:
        self.process_group = process_group
        self.by_param: dict[Tensor, Division] = {}
        self._loads: dict[Team, list[float]] = {}

    @property
    def everyone(self) -> Team:
        """All the processes that must agree on a step."""
        groups = [group for team in self._loads for group in team.groups]
        return Team(tuple(dict.fromkeys(groups)))

    def assign(self, methods: Sequence[Method], slots: Mapping[Tensor, Slot]) -> dict[Tensor, Slot]:
        """The slots with this process's shares. A parameter that has been divided stays so."""
        new = defaultdict(list)
        for param in slots:
            if param not in self.by_param and (team := self._team(param)).groups:
                # Frozen parameters are dealt apart, so as not to count as anyone's load.
                new[team, param.requires_grad].append(param)
        for (team, trainable), params in new.items():
            loads = self._loads.setdefault(team, [0.0] * team.size)
            shares = divide(methods, [slots[p] for p in params], loads if trainable else loads[:])
            for param, by_rank in zip(params, shares, strict=True):
                self.by_param[param] = Division(team, by_rank)
        return {
            param: slot._replace(share=found.shares[found.team.rank])
            if (found := self.by_param.get(param))
            else slot
            for param, slot in slots.items()
        }

    def gather_state(
        self, param: Tensor, method: Method, slot: Slot, held: ParameterState, cut: bool
    ) -> ParameterState:
        """The state of all of a parameter's blocks: on the host, or `cut` if it is a DTensor."""
        if param not in self.by_param:
            return held
        team, shares = self.by_param[param]
        regions: tuple[dict[str, Tensor], ...] = tuple({} for _ in held.regions)
        for number, entries in enumerate(templates(method, slot)):
            for name, template in entries.items():
                mine, shape = held.regions[number][name].to(param.device), template.shape[1:]
                sizes = [[len(share[number]) * math.prod(shape)] for share in shares]
                full = team.gather([mine], sizes, mine)[0].view(-1, *shape)
                regions[number][name] = tensors.shard_evenly(full, param) if cut else full.cpu()
        return ParameterState(held.steps, regions)

    def _team(self, param: Any) -> Team:
        if tensors.is_sharded(param):
            return Team(tuple(param.device_mesh.get_all_groups()))
        return Team(() if self.process_group is None else (self.process_group,))

"""A step in which each process computes its own blocks, and all take it or all refuse it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.distributed.division import Divisions
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import guards
from shampoo_ref.runtime import run_step as engine
from shampoo_ref.runtime.blocks import assemble, cut_share
from shampoo_ref.runtime.state import Slot, State, regroup

# Updates travel in buckets of about this many entries, so no process holds them all at once.
_BUCKET_ENTRIES = 2**24


class DistributedStep:
    def __init__(
        self, methods: Sequence[Method], state: State, params: list[Tensor], divisions: Divisions
    ) -> None:
        self.methods, self.state, self.params, self.divisions = methods, state, params, divisions
        self.slots = state.slots

    def take(self, advance: engine.Advance) -> State:
        """Update the parameters, and return the next state."""
        error = self._agree_on_gradients()
        if error is None:
            staged, error = self._stage(advance)
        if error is not None:
            return engine.refuse(self.methods, self.state, error)
        for members in self._buckets(staged.regions):
            self._add_updates(members, staged.regions)
        state: State = staged.state
        return state

    def _agree_on_gradients(self) -> Exception | None:
        """Before any gradient travels: every process must have the same ones, all finite."""
        failure = None
        grads, nonfinite = {}, set()
        try:
            for member, (slot, param) in enumerate(zip(self.slots, self.params, strict=True)):
                if param.grad is not None:
                    guards.check_pair(BACKEND, slot, param, param.grad)
                    grads[member] = tensors.local(param.grad)
            if grads and not math.isfinite(BACKEND.read(BACKEND.checksum([*grads.values()]))):
                nonfinite = {m for m, grad in grads.items() if not guards.is_finite(BACKEND, grad)}
        except (TypeError, ValueError) as error:
            failure = error
        mine = [(m in grads, m not in grads, m in nonfinite) for m in range(len(self.slots))]
        flags = self._agree(failure, [flag for three in mine for flag in three])
        for member, slot in enumerate(self.slots):
            somewhere, missing, bad = flags[3 * member : 3 * member + 3]
            if somewhere and missing:
                return ValueError(
                    f"the gradient of parameter {slot.name!r} is None on some ranks only. "
                    "Nothing has changed"
                )
            if bad:
                return guards.nonfinite_gradient(slot.name)
        return None

    def _stage(self, advance: engine.Advance) -> tuple[Any, Exception | None]:
        grads, params, devices = [], [], {}
        for member, (slot, param) in enumerate(zip(self.slots, self.params, strict=True)):
            moves = param.grad is not None
            reads_param = moves and self.methods[slot.group].needs_params
            grads.append(_own_blocks(slot, param.grad) if moves else None)
            params.append(_own_blocks(slot, param) if reads_param else None)
            if moves:
                devices[member] = param.device
        staged, failure = None, None
        try:
            state = regroup(BACKEND, self.methods, self.state, devices)
            staged = engine.stage(BACKEND, self.methods, state, params, grads, advance)
        except Exception as error:  # Whatever it is, the others must not be left waiting.
            failure = error
        at_fault = staged.fault.member + 1 if staged and staged.fault else 0
        (at_fault,) = self._agree(failure, [at_fault])
        if not at_fault:
            return staged, None
        slot = self.slots[at_fault - 1]
        return staged, guards.nonfinite_result(self.methods[slot.group], slot.name, "step")

    def _agree(self, failure: Exception | None, values: list[int]) -> list[int]:
        """The largest `values` on any process. If one process has failed, all raise."""
        mine = torch.tensor([int(failure is not None), *values], device=self.params[0].device)
        any_failed, *largest = self.divisions.everyone.maximum(mine)
        if failure is not None:
            raise failure
        if any_failed:
            raise RuntimeError(
                "the step failed on another rank, which says why. Nothing has changed"
            )
        return largest

    def _buckets(self, regions: Mapping[int, Any]) -> Iterator[list[int]]:
        alike = defaultdict(list)
        for member in sorted(regions):
            division = self.divisions.by_param.get(self.params[member])
            dtype = self.methods[self.slots[member].group].state_dtype
            alike[division and division.team, dtype, self.params[member].device].append(member)
        for members in alike.values():
            first, entries = 0, 0
            for count, member in enumerate(members, start=1):
                entries += self.params[member].numel()
                if entries >= _BUCKET_ENTRIES or count == len(members):
                    yield members[first:count]
                    first, entries = count, 0

    def _add_updates(self, members: list[int], regions: Mapping[int, list[Any]]) -> None:
        if self.params[members[0]] in self.divisions.by_param:
            regions = self._gather(members, regions)
        for member in members:
            param = self.params[member]
            update = assemble(BACKEND.xp, self.slots[member].tiling, regions[member])
            param.add_(tensors.shard_as(update, param))

    def _gather(self, members: list[int], mine: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
        first, by_param = self.params[members[0]], self.divisions.by_param
        team = by_param[first].team
        items = [
            (member, number, region.block)
            for member in members
            for number, region in enumerate(self.slots[member].tiling.regions)
        ]
        sizes = [
            [len(by_param[self.params[m]].shares[rank][n]) * math.prod(b) for m, n, b in items]
            for rank in range(team.size)
        ]
        dtype = getattr(torch, self.methods[self.slots[members[0]].group].state_dtype)
        like = torch.empty(0, dtype=dtype, device=first.device)
        gathered = team.gather([mine[member][number] for member, number, _ in items], sizes, like)
        regions = defaultdict(list)
        for (member, _, block), flat in zip(items, gathered, strict=True):
            regions[member].append(flat.view(-1, *block[1:]))
        return regions


def _own_blocks(slot: Slot, tensor: Any) -> Any:
    """Only one DTensor is whole at a time: this process keeps a copy of its own blocks alone."""
    if not tensors.is_sharded(tensor):
        return tensor
    return cut_share(BACKEND, slot.tiling, slot.share, tensors.whole(tensor))

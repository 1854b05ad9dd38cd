"""A model over many processes: each computes its own blocks, and all take the step or refuse it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import comparison, tensors, traffic
from shampoo_ref.adapters.torch.distributed.division import Divisions, alone
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import by_region
from shampoo_ref.runtime.layout import Slot
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.state import State

_SKIPPABLE = {kind.__name__: kind for kind in (guards.BadStepError, guards.NonFiniteError)}


class DistributedModel(Model):
    """`check` leaves only this process's blocks of each DTensor in `params` and `grads`.

    The step must use `methods`, which leave weight decay to the shards where they can.
    """

    in_place = True

    def __init__(
        self, methods: Sequence[Method], state: State, params: list[Tensor], divisions: Divisions
    ) -> None:
        super().__init__(BACKEND, state, params, [param.grad for param in params])
        self.tensors, self.all_divisions, self.meeting = params, divisions, divisions.meeting()
        pairs = list(zip(params, self.slots, strict=True))
        self.divisions = [divisions.by_param.get(x) or alone(x, slot) for x, slot in pairs]
        self.divided = {param: slot for param, slot in pairs if param in divisions.by_param}
        steps = [state.steps.get(m, 0) for m, param in enumerate(params) if param in self.divided]
        self.description = comparison.describe(methods, self.divided, steps)
        self.methods, self.shrinks = list(methods), [0.0] * len(methods)
        sharded = {slot.group for param, slot in pairs if tensors.is_sharded(param)}
        for group in sharded - {slot.group for slot in self.slots if slot.narrow}:
            if plain := _without_decay(method := methods[group]):
                self.methods[group], self.shrinks[group] = plain, method.lr * method.weight_decay
        self._unsent: list[list[int]] = []
        self._land: Callable[[], None] = lambda: None

    def check(self) -> dict[int, Any]:
        """Before any gradient travels: every process must have the same ones, all finite."""
        failure, digest = None, comparison.digest(self.description)
        try:
            devices = self._check_here()
        except Exception as error:  # Whatever it is, the others must not be left waiting.
            failure = error
        mine = failure is not None, not self.all_divisions.compared, digest, -digest
        failed, compare, highest, lowest = self.meeting.open("step", mine)
        if failed:
            raise self._shared(failure)
        if highest != -lowest:
            raise comparison.difference(self.meeting.share(self.description))
        if compare:
            comparison.require_equal_replicas(
                self.meeting.share(comparison.fingerprints(self.divided))
            )
            self.all_divisions.compared = True
        self._fetch_own_blocks([m for m in devices if tensors.is_sharded(self.tensors[m])])
        return devices

    @contextlib.contextmanager
    def together(self, needed: bool = True) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:
            failure, self.shrinks = error, [0.0] * len(self.shrinks)
            self.waiting.clear()
            while self._unsent:  # The others are waiting for these, so they get updates of zero.
                self._send_next()
            self.finish()
        if needed:
            failed, torn = self.meeting.maximum([failure is not None, self.state.torn])
            self.state.torn = bool(torn)
            failure = self._shared(failure) if failed else None
        if failure is not None:
            raise failure

    def waves(self) -> Iterator[list[int]]:
        """One for each bucket, whose results then travel while the next wave is computed."""
        members = [m for m in self.state.devices if self.slots[m].tiling.regions]
        self._unsent = traffic.buckets(members, self.divisions, self._kind_of_result)
        left = {n: held.stack.pieces[0].member for n, held in enumerate(self.state.stacks)}
        while self._unsent:
            wave = [number for number, first in left.items() if first <= self._unsent[0][-1]]
            yield wave
            for number in wave:
                del left[number]
            self.state.torn = True
            self._send_next()

    def copy_to(self, member: int, device: Any) -> None:
        """The results are written into the shards, so nothing is brought back."""
        for arrays in (self.params, self.grads):
            held = arrays[member]
            if isinstance(held, list):
                arrays[member] = [None if rows is None else rows.to(device) for rows in held]
            elif held is not None:
                arrays[member] = held.to(device)

    def waits(self, member: int) -> bool:
        return False  # Only until its bucket is whole.

    def finish(self) -> None:
        land, self._land = self._land, lambda: None
        land()

    def _check_here(self) -> dict[int, Any]:
        devices = super().check()
        grads = [tensors.local(self.grads[member]) for member in devices]
        norms = BACKEND.read(list(map(BACKEND.magnitude, grads)))
        for member, grad, norm in zip(devices, grads, norms, strict=True):
            name = self.slots[member].name
            guards.check_writable(BACKEND, tensors.local(self.tensors[member]), name)
            if not (math.isfinite(norm) or guards.is_finite(BACKEND, grad)):
                raise guards.nonfinite_gradient(name)
        return {m: tensors.local(self.tensors[m]).device for m in devices}

    def _shared(self, failure: Exception | None) -> Exception:
        """The processes tell each other why they failed, and whether that step may be skipped."""
        told = self.meeting.share(failure and (type(failure).__name__, str(failure)))
        failures = {rank: each for rank, each in told.items() if each}
        fatal = [rank for rank, (kind, _) in failures.items() if kind not in _SKIPPABLE]
        if failure is not None and dist.get_rank() in fatal:
            return failure
        kind, message = failures[min(fatal or failures)]
        if fatal:
            return RuntimeError(f"the step failed on another rank, {fatal[0]}. {kind}: {message}")
        return _SKIPPABLE[kind](message)

    def _fetch_own_blocks(self, members: list[int]) -> None:
        needed = [m for m in members if self._returns_values(m)]
        for member in members:
            self.params[member] = None
        self._fetch(self.grads, {m: tensors.local_gradient(self.tensors[m]) for m in members})
        self._fetch(self.params, {m: tensors.local(self.tensors[m]) for m in needed})

    def _fetch(self, arrays: list[Any], shards: dict[int, Tensor]) -> None:
        def kind(member: int) -> Any:
            return (
                shards[member].dtype,
                shards[member].device,
                self.divisions[member].gradients_stay,
            )

        for bucket in traffic.buckets(list(shards), self.divisions, kind):
            arrival = traffic.to_owners(
                [self.divisions[m] for m in bucket], [shards[m] for m in bucket]
            )
            for member, rows in zip(bucket, arrival(), strict=True):
                arrays[member] = rows

    def _returns_values(self, member: int) -> bool:
        """Whether a block's owner has the parameter. New values are then narrower than updates."""
        slot, division = self.slots[member], self.divisions[member]
        if division.team.size == 1 and not tensors.is_sharded(self.tensors[member]):
            return False  # Nothing travels, and adding also serves parameters that share memory.
        return division.is_replicated or bool(slot.narrow) or self.methods[slot.group].needs_params

    def _kind_of_result(self, member: int) -> tuple[Any, Any, bool]:
        dtype = getattr(torch, self.methods[self.slots[member].group].state_dtype)
        dtype = self.dtypes[member] if self._returns_values(member) else dtype
        return (
            dtype,
            tensors.local(self.tensors[member]).device,
            self.divisions[member].results_stay,
        )

    def _send_next(self) -> None:
        dtype, device, _ = self._kind_of_result(self._unsent[0][0])
        like, results = torch.empty(0, dtype=dtype, device=device), []
        for member in self._unsent[0]:
            slot, pieces = self.slots[member], self.waiting.pop(member, ())
            updates = by_region(BACKEND.xp, slot.tiling, pieces) if pieces else _zeros(slot, like)
            before = self.params[member] if self._returns_values(member) else None
            param, shrink = self.tensors[member], self.shrinks[slot.group]
            results.append(traffic.Result(self.divisions[member], param, updates, before, shrink))
        earlier, self._land = self._land, traffic.to_holders(results, like)
        del self._unsent[0]
        earlier()


def _zeros(slot: Slot, like: Tensor) -> traffic.Rows:
    return [
        like.new_zeros(()).expand(len(held) * region.block[0], *region.block[1:])
        for region, held in zip(slot.tiling.regions, slot.share, strict=True)
    ]


def _without_decay(method: Method) -> Method | None:
    """If only its weight decay reads the parameters. Of a variant, that cannot be known."""
    plain = method.with_traced({"weight_decay": 0.0})
    only_shrinks = method.lr * method.weight_decay <= 1  # So it cannot overflow.
    is_read = plain.needs_params or method.log_metrics  # The update's metric includes the decay.
    return plain if method.is_built_in and only_shrinks and not is_read else None

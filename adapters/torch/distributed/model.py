"""A model over many processes: each computes its own blocks, and all take the step or refuse it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND
from shampoo_ref.adapters.torch.distributed import tensors
from shampoo_ref.adapters.torch.distributed.division import Divisions
from shampoo_ref.algorithms.method import Method
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import assemble, by_region, cut_share
from shampoo_ref.runtime.model import Model
from shampoo_ref.runtime.state import State

# Updates travel in buckets of about this many entries, so no process holds them all at once.
_BUCKET_ENTRIES = 2**24
_MESSAGE_BYTES = 1024


class DistributedModel(Model):
    """`check` leaves only this process's blocks of each DTensor in `params` and `grads`."""

    in_place = True

    def __init__(
        self, methods: Sequence[Method], state: State, params: list[Tensor], divisions: Divisions
    ) -> None:
        super().__init__(BACKEND, state, params, [param.grad for param in params])
        self.methods, self.tensors, self.divisions = methods, params, divisions

    def check(self) -> dict[int, Any]:
        """Before any gradient travels: every process must have the same ones, all finite."""
        flags = [flag for grad in self.grads for flag in (grad is None, grad is not None)]
        with self.together(flags=flags):
            devices = super().check()
            grads = [tensors.local(self.grads[member]) for member in devices]
            norms = BACKEND.read(list(map(BACKEND.magnitude, grads)))
            for member, grad, norm in zip(devices, grads, norms, strict=True):
                name = self.slots[member].name
                guards.check_writable(BACKEND, tensors.local(self.tensors[member]), name)
                if not (math.isfinite(norm) or guards.is_finite(BACKEND, grad)):
                    raise guards.nonfinite_gradient(name)
        for slot, missing, present in zip(self.slots, flags[::2], flags[1::2], strict=True):
            if missing and present:
                raise guards.BadStepError(
                    f"the gradient of parameter {slot.name!r} is None on some ranks only. "
                    "Nothing has changed"
                )
        for member in devices:
            self._keep_own_blocks(member)
        return devices

    @contextlib.contextmanager
    def together(self, needed: bool = True, flags: list[bool] | None = None) -> Iterator[None]:
        """On the way out, each of `flags` becomes true if it is true on any process."""
        failure, team, flags = None, self.divisions.everyone, flags or []
        try:
            yield
        except Exception as error:  # Whatever it is, the others must not be left waiting.
            failure = error
        if needed:
            mine = [team.rank + 1 if failure else 0, self.state.torn, *flags]
            failed, torn, *anywhere = self._maximum(mine)
            self.state.torn, flags[:] = bool(torn), map(bool, anywhere)
            if failed:
                failure = self._share(failure, failure is not None and failed == team.rank + 1)
        if failure is not None:
            raise failure

    def finish(self) -> None:
        for members in self._buckets():
            tilings = [self.slots[member].tiling for member in members]
            regions = [
                by_region(BACKEND.xp, tiling, self.waiting.pop(member, ()))
                for member, tiling in zip(members, tilings, strict=True)
            ]
            if self.tensors[members[0]] in self.divisions.by_param:
                regions = self._gather(members, regions)
            for member, tiling, rows in zip(members, tilings, regions, strict=True):
                tensors.add_whole(self.tensors[member], assemble(BACKEND.xp, tiling, rows))

    def _maximum(self, values: Sequence[int]) -> list[int]:
        return self.divisions.everyone.maximum(torch.tensor(values, device=self.tensors[0].device))

    def _share(self, failure: Exception | None, speaks: bool) -> Exception:
        """One process tells the others why it failed, and whether that step may be skipped."""
        kinds = (RuntimeError, guards.BadStepError, guards.NonFiniteError)
        kind = kinds.index(type(failure)) if type(failure) in kinds and failure else 0
        text = f"{type(failure).__name__}: {failure}" if kind == 0 else str(failure)
        sent = text.encode(errors="replace")[:_MESSAGE_BYTES] if speaks else b""
        fatal = failure is not None and kind == 0
        fatal_somewhere, told, *received = self._maximum(
            [fatal, kind * speaks, *sent.ljust(_MESSAGE_BYTES, b"\0")]
        )
        if fatal and failure is not None:
            return failure
        message = bytes(received).rstrip(b"\0").decode(errors="replace")
        if fatal_somewhere:
            return RuntimeError(f"the step failed on another rank. {message}")
        return kinds[told](message)

    def _keep_own_blocks(self, member: int) -> None:
        """Only one DTensor is whole at a time."""
        slot, param = self.slots[member], self.tensors[member]
        if tensors.is_sharded(param):
            self.grads[member] = cut_share(BACKEND.xp, slot, tensors.whole(param.grad))
            self.params[member] = None
            if self.methods[slot.group].needs_params or slot.narrow:
                self.params[member] = cut_share(BACKEND.xp, slot, tensors.whole(param))

    def _buckets(self) -> Iterator[list[int]]:
        alike = defaultdict(list)
        for member, device in self.state.devices.items():
            if self.slots[member].tiling.regions:
                division = self.divisions.by_param.get(self.tensors[member])
                dtype = self.methods[self.slots[member].group].state_dtype
                alike[division and division.team, dtype, device].append(member)
        for members in alike.values():
            first, entries = 0, 0
            for count, member in enumerate(members, start=1):
                entries += self.tensors[member].numel()
                if entries >= _BUCKET_ENTRIES or count == len(members):
                    yield members[first:count]
                    first, entries = count, 0

    def _gather(self, members: list[int], mine: list[list[Any]]) -> list[list[Any]]:
        """Every process's rows of each region of each member."""
        divisions = [self.divisions.by_param[self.tensors[member]] for member in members]
        regions = [self.slots[member].tiling.regions for member in members]
        sizes = [
            [
                len(held) * math.prod(region.block)
                for division, of_member in zip(divisions, regions, strict=True)
                for held, region in zip(division.shares[rank], of_member, strict=True)
            ]
            for rank in range(divisions[0].team.size)
        ]
        dtype = getattr(torch, self.methods[self.slots[members[0]].group].state_dtype)
        like = torch.empty(0, dtype=dtype, device=self.tensors[members[0]].device)
        flat = iter(divisions[0].team.gather([rows for of in mine for rows in of], sizes, like))
        return [[next(flat).view(-1, *region.block[1:]) for region in of] for of in regions]

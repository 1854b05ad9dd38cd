"""The Torch adapter over several processes, as a port."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shampoo_ref.adapters.torch.distributed.tensors import whole
from shampoo_ref.conformance.model import Case, Floats, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port, PortError
from shampoo_ref.conformance.ports.backends.torch import TorchPort
from shampoo_ref.conformance.ports.ranks import ranks


@contextlib.contextmanager
def sharded_port(world_size: int) -> Iterator[Port]:
    with ranks(world_size) as run:
        yield _AllRanks(run, world_size)


class _AllRanks(Port):
    def __init__(self, run: Callable[..., list[Any]], world_size: int) -> None:
        self.run, self.name = run, f"torch, {world_size} processes"

    def capabilities(self) -> Capabilities:
        # A primitive has no parameter to shard.
        claims = TorchPort().capabilities()
        return msgspec.structs.replace(claims, name=self.name, tiers=["step", "trajectory"])

    def answer(self, case: Case, profile: Profile) -> Outputs:
        answers: list[Outputs] = self.run(_answer_on_this_rank, case, profile)
        for rank, answer in enumerate(answers):
            for ours, theirs in zip(answers[0], answer, strict=True):
                if not all(np.array_equal(ours[name], theirs[name]) for name in ours):
                    raise PortError(f"ranks 0 and {rank} give different answers")
        return answers[0]


class _OneRank(TorchPort):
    """Each parameter is a DTensor, cut along its first axis as FSDP2 cuts it."""

    def tensor(self, array: Floats) -> Any:
        placement = Shard(0) if array.ndim else Replicate()
        return distribute_tensor(super().tensor(array), _mesh(), [placement], src_data_rank=None)

    def numpy(self, tensor: Any) -> Floats:
        return super().numpy(whole(tensor))


@functools.cache
def _mesh() -> Any:
    return init_device_mesh("cpu", (torch.distributed.get_world_size(),))


def _answer_on_this_rank(case: Case, profile: Profile) -> Outputs:
    return _OneRank().answer(case, profile)

"""The Torch adapter over several processes, as a port."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from shampoo_ref.adapters.torch.distributed.ranks import whole
from shampoo_ref.conformance.model import Case, Floats, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, Port, PortError
from shampoo_ref.conformance.ports.backends.torch import TorchPort

# A few Torch processes, joined by Gloo on loopback, that run functions together.

# After this, a collective raises instead of waiting for a rank that has gone.
_COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=120)


@contextmanager
def ranks(world_size: int) -> Iterator[Callable[..., list[Any]]]:
    """Gives `run(function, *args)`, which returns what the function returned on each rank."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        meeting_place = Path(folder, "rendezvous").as_uri()
        pools = [
            stack.enter_context(
                ProcessPoolExecutor(1, spawn, _join, (meeting_place, rank, world_size))
            )
            for rank in range(world_size)
        ]

        def run(function: Callable[..., Any], *args: Any) -> list[Any]:
            futures = [pool.submit(function, *args) for pool in pools]
            return [future.result() for future in futures]

        run(os.getpid)
        yield run
        run(_leave)


def _join(meeting_place: str, rank: int, world_size: int) -> None:
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", meeting_place, _COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank
    )


def _leave() -> None:
    import torch

    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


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

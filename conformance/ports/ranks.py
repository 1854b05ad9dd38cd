"""A few Torch processes, joined by Gloo on loopback, that run functions together."""

import datetime
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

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

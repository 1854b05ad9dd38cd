"""The processes of a run: what each holds of a DTensor, and how they meet and exchange numbers."""

import datetime
import functools
import json
import math
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from shampoo_ref.backend import Shape

# Sharded tensors: which kinds can be treated exactly, and moving between shards and wholes.

type Indices = range | NDArray[np.int64]

# The attribute that marks a parameter which no longer knows its place in the whole tensor.
_REFUSED = {
    "_is_flat_param": "one of FSDP1's flattened shards",
    "_fsdp_flattened": "a view into one of FSDP1's flattened shards",
    "ds_id": "one of DeepSpeed ZeRO's flattened shards",
    "tensor_model_parallel": "one of Megatron's local shards",
    "_sharding_spec": "a ShardedTensor",
}


def check_layout(param: Tensor, name: str) -> None:
    kinds = [kind for mark, kind in _REFUSED.items() if getattr(param, mark, False) is not False]
    if is_sharded(param) and any(where.is_partial() for where in placements(param)):
        kinds.append("a DTensor of partial sums")
    if kinds:
        raise TypeError(
            f"parameter {name!r} is {kinds[0]}. Preconditioning it would make the algorithm "
            "depend on the number of devices. Use DDP, or DTensors, as fully_shard (FSDP2) does"
        )


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def placements(tensor: Any) -> tuple[Any, ...]:
    return tuple(tensor.placements)


def layout(tensor: Any) -> Any:
    """What a resharding changes."""
    return (tensor.device_mesh, placements(tensor)) if is_sharded(tensor) else None


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """For a DTensor, this is a collective."""
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def local_gradient(param: Any) -> Tensor:
    """Sharded as its parameter is. That takes a collective for a gradient of partial sums."""
    grad = param.grad
    return local(
        grad
        if grad.placements == param.placements
        else grad.redistribute(placements=param.placements)
    )


def shard_indices(shape: Shape, where: Sequence[Any], grid: Shape, place: Shape) -> list[Indices]:
    """The indices along each axis that the process at this `place` in a mesh's `grid` holds."""
    held: list[Indices] = [range(length) for length in shape]
    for placement, count, at in zip(where, grid, place, strict=True):
        if not placement.is_replicate():
            # FSDP2 over tensor parallelism cuts each of the other's shards, and so is strided.
            strides = _chunks(held[placement.dim], getattr(placement, "split_factor", 1))
            held[placement.dim] = compact(np.concatenate([_chunks(x, count)[at] for x in strides]))
    return held


def compact(indices: NDArray[Any]) -> Indices:
    """Rising indices, as a range if they have no gaps."""
    run = range(int(indices[0]), int(indices[-1]) + 1) if len(indices) else range(0)
    return run if len(run) == len(indices) else indices.astype(np.int64)


def _chunks(indices: Indices, count: int) -> list[Indices]:
    """As `torch.chunk`, and then empty ones up to `count`."""
    size = math.ceil(len(indices) / count)
    return [indices[at * size : (at + 1) * size] for at in range(count)]


def shard_evenly(full: Tensor, param: Any) -> Tensor:
    """This process's part of `full`, cut along its longest axis over all of `param`'s mesh."""
    if not is_sharded(param):
        return full.cpu()
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, longest = param.device_mesh, max(range(full.ndim), key=full.size)
    return distribute_tensor(full, mesh, (Shard(longest),) * mesh.ndim, src_data_rank=None)


# How the processes agree. They do so on the host, in Gloo groups that nothing else uses.
#
# So a process that comes alone gets an error. In the model's own group, its call would be paired
# with some other collective, and hang or abort.

PATIENCE = 120.0  # Seconds.
_DURING_WORK = 24 * 3600.0  # Once all have come, one may take long over a large block.
_POLL_INTERVAL = 0.02

_CALLS = (
    "step",
    "state_dict",
    "load_state_dict",
    "checkpoint or save",
    "consolidate_state_dict",
    "read",
    "metrics",
    "the optimizer with resharded parameters",
)
_ADVICE = {
    "step": " So DDP.join() with uneven inputs cannot work.",
    "state_dict": " For rank 0 to call it alone, and for no other rank to, every rank must first "
    "call consolidate_state_dict(). Hugging Face's Trainer does so if its callbacks have "
    "ConsolidateState(), from shampoo_ref.adapters.torch.trainer.",
}
# Both by the default group and the team.
_groups: dict[Any, Any] = {}
_attempts: Counter[Any] = Counter()


class Meeting:
    """Of this process's teams, each given by its ranks. Together they form a grid."""

    def __init__(self, teams: Sequence[tuple[int, ...]], patience: float) -> None:
        teams = list(dict.fromkeys(tuple(sorted(team)) for team in teams))
        self.teams = [team for team in teams if not any(set(team) < set(x) for x in teams)]
        self.patience = patience

    def open(self, call: str, values: Sequence[int] = (0, 0, 0, 0)) -> list[int]:
        """Wait until all have made this call. Gives the largest of each of their four `values`."""
        code, start = _CALLS.index(call), time.monotonic()
        while True:
            try:
                highest, lowest, *found = self.maximum([code, -code, *values], self.patience)
                break
            except RuntimeError as error:
                # Gloo closes a group that has timed out. The others find that out at once.
                had_groups = [_groups.pop((dist.group.WORLD, team), None) for team in self.teams]
                if not any(had_groups) or time.monotonic() - start > self.patience / 2:
                    raise RuntimeError(
                        f"rank {dist.get_rank()} called {call}, but not every other rank did "
                        f"within optimizer.patience, {self.patience:g} s. {_advice(call)}"
                    ) from error
        if highest != -lowest:
            raise RuntimeError(
                f"one rank called {_CALLS[-lowest]} while another called {_CALLS[highest]}. "
                + _advice(_CALLS[highest])
            )
        return found

    def maximum(self, values: Sequence[int], seconds: float = _DURING_WORK) -> list[int]:
        return self._reduce(torch.tensor(values, device="cpu"), seconds).tolist()

    def share(self, mine: Any) -> dict[int, Any]:
        """What each process gave, by rank, as JSON carries it."""
        known = {str(dist.get_rank()): mine}
        for team in self.teams:
            text = json.dumps(known, default=repr).encode()
            longest = self.maximum([len(text)])[0]
            rows = torch.zeros(len(team), longest, dtype=torch.uint8, device="cpu")
            padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
            self._group(team).allgather([list(rows)], [padded]).wait()
            known = {k: v for row in rows for k, v in json.loads(row.numpy().tobytes()).items()}
        return {int(rank): known[rank] for rank in sorted(known, key=int)}

    def _reduce(self, values: torch.Tensor, seconds: float) -> torch.Tensor:
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        options.timeout = datetime.timedelta(seconds=seconds)
        for team in self.teams:
            self._group(team).allreduce([values], options).wait()
        return values

    def _group(self, team: tuple[int, ...]) -> Any:
        key = dist.group.WORLD, team
        if key not in _groups:
            _groups[key] = _connect(team, self.patience)
        return _groups[key]


def _connect(team: tuple[int, ...], seconds: float) -> Any:
    """A new Gloo group, once all of the team have come.

    `dist.new_group` would name it by how many groups each rank has, which may differ. It would also
    leave the address of a rank that has given up, for a late one to find.
    """
    world: Any = dist.group.WORLD
    deadline = time.monotonic() + seconds
    while True:  # A late rank passes through the attempts that the others have given up.
        _attempts[world, team] += 1
        name = f"shampoo_ref/{zlib.crc32(repr(team).encode())}/{_attempts[world, team]}"
        store = dist.PrefixStore(name, world.get_group_store())  # type: ignore[attr-defined]
        if _all_come(store, len(team), deadline):
            timeout = datetime.timedelta(seconds=seconds)
            return dist.ProcessGroupGloo(store, team.index(dist.get_rank()), len(team), timeout)
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all of the ranks {list(team)} came")


def _all_come(store: Any, size: int, deadline: float) -> bool:
    """The last rank to come, or the first to give up, decides for all."""
    arrivals = store.add("arrivals", 1)
    if arrivals > size:  # This attempt was an earlier job's, in the same store.
        return False
    while arrivals < size and time.monotonic() <= deadline and not store.check(["verdict"]):
        time.sleep(_POLL_INTERVAL)
    verdict = store.compare_set("verdict", "", "all came" if arrivals == size else "given up")
    return bool(verdict == b"all came")


def _advice(call: str) -> str:
    hint = _ADVICE.get(call, "")
    return f"Once blocks are divided, every rank must call {call}.{hint} Nothing has changed"


# The processes that share a parameter's blocks, and the one collective that moves its numbers.


class Team(NamedTuple):
    """Processes by their global ranks. With none, this process is alone."""

    ranks: tuple[int, ...] = ()
    group: Any = None  # None until it is needed, for a mesh of several axes.
    device_type: str = ""  # Where numbers must be to travel, if not with their parameter.

    @classmethod
    def of_group(cls, group: Any, device_type: str = "") -> "Team":
        return cls(tuple(dist.get_process_group_ranks(group)), group, device_type)

    @classmethod
    def of_mesh(cls, mesh: Any) -> "Team":
        if mesh.ndim == 1:
            return cls.of_group(mesh.get_group(), mesh.device_type)
        if mesh.size() == dist.get_world_size():
            return cls.of_group(dist.group.WORLD, mesh.device_type)
        return cls(tuple(sorted(mesh.mesh.flatten().tolist())), None, mesh.device_type)

    @property
    def size(self) -> int:
        return max(len(self.ranks), 1)

    @property
    def rank(self) -> int:
        return self.ranks.index(dist.get_rank()) if self.ranks else 0

    def exchange(
        self, parts: Sequence[Sequence[Tensor]], sizes: Sequence[int], like: Tensor, is_local: bool
    ) -> Callable[[], Tensor]:
        """Start to send each rank its `parts`, and to get `sizes` entries from each.

        The result waits, and gives all that has arrived, flat, in `like`'s dtype and on its
        device. If every rank knows that the exchange `is_local`, there is no collective.
        """
        stays = is_local or self.device_type in ("", like.device.type)
        device = like.device if stays else self.device_type  # FSDP2 may offload its parameters.
        counts = [sum(part.numel() for part in of_rank) for of_rank in parts]
        sent, flat = like.new_empty(sum(counts), device=device), [x for of in parts for x in of]
        for place, part in zip(sent.split_with_sizes([x.numel() for x in flat]), flat, strict=True):
            place.view(part.shape).copy_(part)
        if is_local:
            return lambda: sent
        arrived, group = (
            sent.new_empty(sum(sizes)),
            self.group or _new_group(self.ranks, dist.group.WORLD),
        )
        work = dist.all_to_all_single(arrived, sent, list(sizes), counts, group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arrived.to(like.device)

        return wait


@functools.cache
def _new_group(ranks: tuple[int, ...], world: Any) -> Any:
    """Torch names it by how many groups each rank has, so those with fewer catch up first."""
    count = len(dist.distributed_c10d._world.pg_names)
    (most,) = Meeting([ranks], PATIENCE).maximum([count])
    for _ in range(most - count):
        dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    return dist.new_group(list(ranks), use_local_synchronization=True)

"""Sharded tensors: which kinds can be treated exactly, and moving between shards and wholes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shampoo_ref.backend import Shape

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

"""Sharded tensors: which kinds can be treated exactly, and moving between shards and wholes."""

from typing import Any

import torch
from torch import Tensor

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


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> Tensor:
    """For a DTensor, this is a collective."""
    full: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return full


def add_whole(param: Any, update: Tensor) -> None:
    """Add this process's part of a whole update."""
    if is_sharded(param):
        update = local(_shard(update, param.device_mesh, placements(param)))
        torch.autograd.graph.increment_version(param)
    local(param).add_(update)


def shard_evenly(full: Tensor, param: Any) -> Tensor:
    """This process's part of `full`, cut along its longest axis over all of `param`'s mesh."""
    if not is_sharded(param):
        return full.cpu()
    from torch.distributed.tensor import Shard

    longest = max(range(full.ndim), key=full.size)
    return _shard(full, param.device_mesh, (Shard(longest),) * param.device_mesh.ndim)


def _shard(full: Tensor, mesh: Any, where: tuple[Any, ...]) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, mesh, where, src_data_rank=None)

"""The processes that share a parameter's blocks, and the one collective that moves its numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from shampoo_ref.adapters.torch.distributed.meeting import PATIENCE, Meeting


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

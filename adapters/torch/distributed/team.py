"""The processes that share a parameter's blocks, and the two collectives between them."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shampoo_ref.linalg.factors import concat


class Team(NamedTuple):
    """A grid of processes, given by this one's group along each axis. With no axis, it is alone."""

    groups: tuple[Any, ...]

    @property
    def size(self) -> int:
        return math.prod(group.size() for group in self.groups)

    @property
    def rank(self) -> int:
        rank = 0
        for group in self.groups:
            rank = rank * group.size() + group.rank()
        return rank

    def maximum(self, values: Tensor) -> list[int]:
        for group in self.groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        return values.tolist()

    def gather(
        self, mine: Sequence[Tensor | None], sizes: Sequence[Sequence[int]], like: Tensor
    ) -> list[Tensor]:
        """For each item, all ranks' parts end to end, flat. `sizes[rank][item]` counts entries."""
        starts = list(accumulate(map(sum, sizes), initial=0))
        buffer = like.new_empty(starts[-1])
        if parts := [part.reshape(-1) for part in mine if part is not None]:
            torch.cat(parts, out=buffer[starts[self.rank] : starts[self.rank + 1]])
        # Broadcasts, since Gloo cannot all-gather unequal sizes. Each axis widens the run of
        # ranks whose parts this process has.
        span = 1
        for group in reversed(self.groups):
            first = self.rank - self.rank % (span * group.size())
            bounds = starts[first : first + span * group.size() + 1 : span]
            sent = [
                dist.broadcast(run, group=group, group_src=source, async_op=True)
                for source in range(group.size())
                if (run := buffer[bounds[source] : bounds[source + 1]]).numel()
            ]
            for work in sent:
                work.wait()
            span *= group.size()
        flat = buffer.split_with_sizes([size for of_rank in sizes for size in of_rank])
        items = ([part for part in flat[at :: len(mine)] if len(part)] for at in range(len(mine)))
        return [concat(torch, parts) for parts in items]

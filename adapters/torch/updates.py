"""Add a step's updates into the parameters."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from shampoo_ref.adapters.torch.backend import BACKEND, spread
from shampoo_ref.adapters.tuning import threads
from shampoo_ref.runtime.blocks import assemble
from shampoo_ref.runtime.state import Slot

# About as many as make a step large enough for threads of our own.
_MIN_ENTRIES_PER_WORKER = 2**18


def add_updates(
    slots: Sequence[Slot], params: Sequence[Tensor], regions: Mapping[int, Sequence[Tensor]]
) -> None:
    """Each sum is taken in the wider dtype, and rounded once.

    After a large step, our threads do this: Torch's would go on spinning, and slow the next one.
    """

    def add(members: Iterable[int]) -> None:
        for member in members:
            params[member].add_(assemble(BACKEND.xp, slots[member].tiling, regions[member]))

    sizes = [params[member].numel() if params[member].is_cpu else 0 for member in regions]
    workers = threads.count_workers(sizes, _MIN_ENTRIES_PER_WORKER, torch.get_num_threads)
    if workers == 1 or not all(sizes):
        add(regions)
        return
    # Parameters that share memory must not be written at the same time.
    by_storage = defaultdict(list)
    for member in regions:
        by_storage[params[member].untyped_storage().data_ptr()].append(member)
    batches = list(by_storage.values())
    spread(add, batches, [params[batch[0]].numel() for batch in batches], workers)

"""Add a step's updates into the parameters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from shampoo_ref.backend import Backend
from shampoo_ref.blocks import assemble
from shampoo_ref.cost import FLOPS_PER_PASS
from shampoo_ref.state import Slot


def add_updates(
    backend: Backend,
    slots: Sequence[Slot],
    params: Sequence[Tensor],
    regions: Mapping[int, Sequence[Tensor]],
) -> None:
    """Each sum is taken in the wider dtype, and rounded once.

    The step's own threads do this: Torch's would go on spinning, and slow the next step.
    """

    def add(members: list[int]) -> None:
        for member in members:
            params[member].add_(assemble(backend.xp, slots[member].tiling, regions[member]))

    # Parameters that share memory must not be written at the same time.
    by_storage = defaultdict(list)
    for member in regions:
        by_storage[params[member].untyped_storage().data_ptr()].append(member)
    batches = list(by_storage.values())
    if batches:
        costs = [FLOPS_PER_PASS * len(batch) * params[batch[0]].numel() for batch in batches]
        backend.map(add, batches, costs, params[batches[0][0]].device)

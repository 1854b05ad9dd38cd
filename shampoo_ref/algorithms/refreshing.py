"""`refresh_every` as one number, or as a schedule of (from step, every) pairs."""

import itertools

from shampoo_ref.algorithms.declarations import COUNT, Rule, sequence_of
from shampoo_ref.backend import Array

type Interval = int | tuple[tuple[int, int], ...]

INTERVAL = COUNT | Rule(
    "a schedule of (from step, every) pairs, whose steps rise from 1",
    lambda value: (
        sequence_of(sequence_of(COUNT, 2)).accepts(value)
        and value[0][0] == 1
        and all(one[0] < other[0] for one, other in itertools.pairwise(value))
    ),
)


def interval_at(every: Interval, k: Array) -> Array:
    """F on step `k`, which may be an array."""
    if isinstance(every, int):
        return every
    changes = ((k >= start) * (new - old) for (_, old), (start, new) in itertools.pairwise(every))
    return every[0][1] + sum(changes)


def longest_interval(every: Interval) -> int:
    return every if isinstance(every, int) else max(interval for _, interval in every)

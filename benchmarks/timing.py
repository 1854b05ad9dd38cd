"""Time contenders in turn, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

# A library's idle threads spin for a while, and would take cores from the next contender.
_SETTLE_SECONDS = 0.12
_MIN_SAMPLE_SECONDS = 0.1


class Timing(NamedTuple):
    """Milliseconds per step. `spread` is half the range of the samples, over their median."""

    median: float
    spread: float

    def __str__(self) -> str:
        return (
            f"{self.median:.3g} ±{self.spread:.0%}" if self.median < 999 else f"{self.median:.0f}"
        )


def interleave(
    steps: Mapping[str, Callable[[], object]], cycle: int = 1, rounds: int = 3
) -> dict[str, Timing]:
    """Each sample is a whole number of cycles of `cycle` steps. Warm the contenders up first."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(_SETTLE_SECONDS)
            samples[name].append(_sample(step, cycle))
    return {name: _summarize(found) for name, found in samples.items()}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _sample(step: Callable[[], object], cycle: int) -> float:
    start, taken = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _MIN_SAMPLE_SECONDS or not taken:
        for _ in range(cycle):
            step()
        taken += cycle
    return 1e3 * elapsed / taken


def _summarize(samples: Sequence[float]) -> Timing:
    median = statistics.median(samples)
    return Timing(median, (max(samples) - min(samples)) / 2 / median)

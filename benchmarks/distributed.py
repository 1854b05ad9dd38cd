"""Two ranks of one thread each, against one, and against Meta's DDP mode.

python -m benchmarks.distributed [--workloads 128x4 ...]
"""

import argparse
import functools
import statistics
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import runners
from benchmarks.contenders import EPS, LR, Cell, is_importable, meta_optimizer
from benchmarks.timing import Timing, interleave, table
from benchmarks.workloads import by_name
from shampoo_ref.adapters.torch import AdamWShampoo
from shampoo_ref.conformance.ports.ranks import ranks

_STEPS_PER_SAMPLE = 2
_runners: dict[str, runners.Runner] = {}  # In each rank's process.


def _prepare(workload: str) -> dict[str, Any]:
    """Start every contender. Returns each one's distance from one process, and our state's size."""
    cell = Cell(by_name(workload), every=1)
    ours = functools.partial(AdamWShampoo, lr=LR, eps=EPS, block_size=cell.workload.block_size)
    builds = {"1 rank": ours, "2 ranks": lambda params: ours(params).distribute()}
    if is_importable("Meta"):
        from distributed_shampoo import DDPDistributedConfig

        builds["Meta, 2 ranks"] = functools.partial(
            meta_optimizer, cell, "roots", "float64", distributed=DDPDistributedConfig
        )
    for name, build in builds.items():
        _runners[name] = cell.warmed(runners.on_torch(build, cell.gradients))
    updates = {name: runners.next_update(_runners[name]) for name in builds}
    errors = {name: runners.distance(update, updates["1 rank"]) for name, update in updates.items()}
    sizes = [_runners[name].optimizer.summary().state_bytes for name in ("1 rank", "2 ranks")]
    return {"errors": errors, "share": sizes[1] / sizes[0]}


def _steps(name: str) -> None:
    if name != "1 rank" or dist.get_rank() == 0:
        for _ in range(_STEPS_PER_SAMPLE):
            _runners[name].step()


def _exchange(entries: int) -> None:
    """Only the communication of a step: each rank sends half of the float64 updates."""
    halves = torch.zeros(2, entries // 2, dtype=torch.float64)
    for _ in range(_STEPS_PER_SAMPLE):
        for work in [dist.broadcast(half, rank, async_op=True) for rank, half in enumerate(halves)]:
            work.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["32x8", "128x4", "256x2", "512x1"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not is_importable("Meta"):
        print("Meta's distributed_shampoo is not importable, so it is left out.")
    rows, speedups = [], []
    with ranks(2) as run:
        for workload in args.workloads:
            prepared = run(_prepare, workload)
            errors = prepared[0]["errors"]
            if not max(errors.values()) < 1e-4:
                raise SystemExit(f"the contenders disagree on {workload}: {errors}")
            entries = sum(grad.size for grad in by_name(workload).gradients(1)[0])
            steps = {name: functools.partial(run, _steps, name) for name in errors}
            steps["exchange alone"] = functools.partial(run, _exchange, entries)
            times = {
                name: Timing(timing.median / _STEPS_PER_SAMPLE, timing.spread)
                for name, timing in interleave(steps, rounds=args.rounds).items()
            }
            predicted = times["1 rank"].median / 2 + times["exchange alone"].median
            speedups.append(times["1 rank"].median / times["2 ranks"].median)
            share = max(rank["share"] for rank in prepared)
            figures = f"{predicted:.3g}", f"{speedups[-1]:.2f}", f"{share:.2f}"
            rows.append([workload, *times.values(), *figures])
    print(table(["ms per step", *times, "model", "speed-up", "state per rank"], rows))
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speedups):.2f}")


if __name__ == "__main__":
    main()

"""Ranks of one thread each: their speed, traffic and memory. python -m benchmarks.distributed"""

import argparse
import functools
import math
import statistics
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks import runners
from benchmarks.contenders import EPS, LR, Cell, is_importable, meta_optimizer
from benchmarks.memory import peak_megabytes
from benchmarks.timing import Timing, interleave, table
from benchmarks.workloads import by_name, transformer
from shampoo_ref.adapters.torch import AdamWShampoo
from shampoo_ref.conformance.ports.sharded import ranks
from shampoo_ref.recipe.settings import RECOMMENDED

_STEPS_PER_SAMPLE = 2
_SHARDED = transformer(512, 4)
_runners: dict[str, runners.Runner] = {}  # In each rank's process.


def _on_shards(build: Any, gradients: runners.Gradients) -> runners.Runner:
    """Parameters and gradients are cut by rows, as FSDP2 cuts them."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(array: Any) -> torch.Tensor:
        return distribute_tensor(torch.tensor(array), mesh, [Shard(0)], src_data_rank=None)

    return runners.on_torch(build, gradients, place=shard)


def _uneven_all_to_all(received: Any, sent: Any, group: Any = None) -> None:
    """Meta's FSDP2 mode exchanges lists of unequal tensors, which Gloo takes only when joined."""
    sizes = [[part.numel() for part in parts] for parts in (received, sent)]
    joined = received[0].new_empty(sum(sizes[0]))
    dist.all_to_all_single(joined, torch.cat([part.flatten() for part in sent]), *sizes, group)
    for part, values in zip(received, joined.split(sizes[0]), strict=True):
        part.copy_(values.view_as(part))


def _prepare(workload: str) -> dict[str, float]:
    """Start every contender. Returns each one's distance from one process."""
    cell = Cell(by_name(workload), every=1)
    ours = functools.partial(AdamWShampoo, lr=LR, eps=EPS, block_size=cell.workload.block_size)
    builds = {"1 rank": ours, "DDP": lambda params: ours(params).distribute(), "FSDP2": ours}
    if is_importable("Meta"):
        import distributed_shampoo as meta

        dist.all_to_all = _uneven_all_to_all
        peer = functools.partial(meta_optimizer, cell, "roots", "float64")
        # Its default for FSDP2 treats each shard as a matrix, which is another algorithm.
        strategy = meta.shampoo_types.FSDPParamAssignmentStrategy.ROUND_ROBIN
        lossless = functools.partial(
            meta.FullyShardDistributedConfig, param_assignment_strategy=strategy
        )
        builds["Meta, DDP"] = functools.partial(peer, distributed=meta.DDPDistributedConfig)
        builds["Meta, FSDP2"] = functools.partial(peer, distributed=lossless)
    for name, build in builds.items():
        start = _on_shards if "FSDP2" in name else runners.on_torch
        _runners[name] = cell.warmed(start(build, cell.gradients))
    updates = {name: runners.next_update(_runners[name]) for name in builds}
    return {name: runners.distance(update, updates["1 rank"]) for name, update in updates.items()}


def _steps(name: str) -> None:
    if name != "1 rank" or dist.get_rank() == 0:
        for _ in range(_STEPS_PER_SAMPLE):
            _runners[name].step()


def speed(args: argparse.Namespace) -> str:
    rows, speedups = [], []
    with ranks(2) as run:
        for workload in args.workloads:
            errors = run(_prepare, workload)[0]
            if not max(errors.values()) < 1e-4:
                raise SystemExit(f"the contenders disagree on {workload}: {errors}")
            steps = {name: functools.partial(run, _steps, name) for name in errors}
            times = {
                name: Timing(timing.median / _STEPS_PER_SAMPLE, timing.spread)
                for name, timing in interleave(steps, rounds=args.rounds).items()
            }
            speedups.append([times["1 rank"].median / times[x].median for x in ("DDP", "FSDP2")])
            rows.append([workload, *times.values(), *(f"{x:.2f}" for x in speedups[-1])])
    means = [f"**{statistics.geometric_mean(of):.2f}**" for of in zip(*speedups, strict=True)]
    rows.append(["geometric mean", *[""] * len(times), *means])
    return table(["ms per step", *times, "speed-up, DDP", "speed-up, FSDP2"], rows)


def _costs() -> tuple[float, float, float]:
    """This rank's bytes sent in a step for each of the model's weights, its state and its peak."""
    options = RECOMMENDED | {"block_size": 512, "refresh_every": 2, "start_step": 1}
    runner = _on_shards(functools.partial(AdamWShampoo, **options), _SHARDED.gradients(1))
    torch.optim.SGD([torch.zeros(1)]).step()  # Torch's first step of any kind imports much.
    peak = peak_megabytes(lambda: [runner.step() for _ in range(2)])
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        runner.step()
    calls = [call.args for call in exchange.call_args_list]
    sent = [x.itemsize * (x.numel() - counts[dist.get_rank()]) for _, x, _, counts, _ in calls]
    weights = sum(map(math.prod, _SHARDED.shapes))
    return sum(sent) / weights, runner.optimizer.summary().state_bytes / 1e6, peak


def _predicted_bytes(count: int) -> float:
    """A parameter whose shards hold whole blocks stays put. Of another, all but 1/N travels."""
    shapes, side = _SHARDED.shapes, _SHARDED.block_size
    travels = [rows % (count * side) > 0 for rows, _ in shapes]
    return 12 * (1 - 1 / count) * statistics.fmean(travels, list(map(math.prod, shapes)))


def costs(args: argparse.Namespace) -> str:
    rows = []
    for count in args.ranks:
        with ranks(count) as run:
            sent, state, peak = zip(*run(_costs), strict=True)
        figures = f"{sum(sent):.2f}", f"{_predicted_bytes(count):.2f}"
        rows.append([count, *figures, f"{max(state):.0f}", f"{max(peak):.0f}"])
    return table(["ranks", "bytes for each weight", "predicted", "state, MB", "peak, MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "costs"])
    parser.add_argument(
        "--workloads", nargs="+", default=["text-128x4", "text-256x2", "text-512x1"]
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    args = parser.parse_args()
    print({"speed": speed, "costs": costs}[args.measure](args))


if __name__ == "__main__":
    main()

"""Ours against Meta's and Google's Shampoo, interleaved in one process: python -m benchmarks.speed

A peer is used where it is importable. Each contender's update is first compared with the exact one.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners, speed_report
from benchmarks.contenders import DTYPES, PEERS, Cell, is_importable
from benchmarks.machine import describe_machine
from benchmarks.memory import peak_megabytes
from benchmarks.timing import interleave
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS, by_name
from shampoo_ref.adapters.torch.backend import BACKEND, spread

# A wrong exponent, side or schedule is off by far more. float32 alone can cost a percent.
_SAME_COMPUTATION = 0.05
_LARGE_BLOCK = 128


def measure(cell: Cell, skip: list[str], rounds: int) -> dict[str, Any]:
    results: dict[str, dict[str, float]] = {}
    for algorithm, peer, peers in (
        ("AdamWShampoo", "Meta", cell.meta),
        ("Shampoo", "Google", cell.google),
    ):
        exact, starts = cell.ours(algorithm)
        starts |= peers() if is_importable(peer) else {}
        started = {
            name: start() for name, start in starts.items() if not set(name.split()) & set(skip)
        }
        errors = {
            name: runners.distance(runners.next_update(r), exact) for name, r in started.items()
        }
        steps = {name: runner.step for name, runner in started.items()}
        for name, error in errors.items():
            if not error < _SAME_COMPUTATION:
                if not name.startswith(peer):
                    sys.exit(f"{name} is {error:.1e} from the exact step on {cell.workload.name}")
                print(f"{name} is {error:.1e} from the exact step: left out", file=sys.stderr)
                del steps[name]
        peaks = {name: _first_cycle(name, step, cell) for name, step in steps.items()}
        if algorithm == "AdamWShampoo" and cell.device == "cpu" and "floor" not in skip:
            steps |= _floors(cell)
        for name, timing in interleave(steps, cell.every, rounds).items():
            results[name] = {"ms": timing.median, "spread": timing.spread}
            if name in started:
                results[name] |= {"error": errors[name], "compile_s": started[name].compile_seconds}
                results[name] |= peaks[name]
    state = speed_report.state_megabytes(cell)
    return {"workload": cell.workload.name, "every": cell.every, "state_mb": state, "of": results}


def _first_cycle(name: str, step: Callable[[], object], cell: Cell) -> dict[str, float]:
    """An untimed cycle, which shows the peak memory."""

    def cycle() -> None:
        for _ in range(cell.every):
            step()

    if cell.device == "cpu" and "float64" in name:
        return {"peak_mb": peak_megabytes(cycle)}
    if cell.device != "cpu" and name.startswith(("Torch", "Meta")):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        cycle()
        return {"peak_mb": (torch.cuda.max_memory_allocated() - held) / 1e6}
    return {}


def _floors(cell: Cell) -> dict[str, Callable[[], object]]:
    """Only the `eigh` calls and products that a transformer's step needs, on our threads."""
    size = cell.workload.block_size
    if size < _LARGE_BLOCK:
        return {}
    blocks = sum(rows * columns for rows, columns in cell.workload.shapes) // size**2

    def floor(dtype: str) -> Callable[[], object]:
        grad = torch.randn(1, size, size, dtype=getattr(torch, dtype))
        factor, taken = grad @ grad.mT, [0]

        def side(refresh: bool) -> None:
            BACKEND.gram(grad), BACKEND.matmul(factor, grad)
            if refresh:
                BACKEND.gram(torch.linalg.eigh(factor)[1])

        def step() -> None:
            taken[0] += 1
            sides = [taken[0] % cell.every == 0] * 2 * blocks
            spread(side, sides, [1] * len(sides), torch.get_num_threads())

        return step

    return {f"floor {dtype}": floor(dtype) for dtype in DTYPES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", help="matrix, conv, gpt2, resnet50 or WIDTHxLAYERS"
    )
    parser.add_argument("--every", nargs="+", type=int, default=[1, 20], help="refresh_every")
    parser.add_argument("--decay", type=float, default=0.0, help="of the gradients' spectrum")
    parser.add_argument("--skip", nargs="+", default=[], help="such as core, floor or Google")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--json", type=Path, help="every number; written after each cell")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    for peer, package in PEERS.items():
        if not is_importable(peer):
            print(f"{peer}'s {package} is not importable, so it is left out.")
    usual = WORKLOADS if args.device == "cpu" else GPU_WORKLOADS
    run = {"machine": describe_machine(args.device), "cells": []}
    for workload in map(by_name, args.workloads) if args.workloads else usual:
        for every in args.every:
            print(f"{workload.name}, refresh_every={every}", file=sys.stderr)
            cell = Cell(workload._replace(decay=args.decay), every, args.device)
            run["cells"].append(measure(cell, args.skip, args.rounds))
            if args.json:
                args.json.write_text(json.dumps(run, indent=1))
    print(speed_report.tables(run))
    if args.plot:
        speed_report.plot(run, args.plot)


if __name__ == "__main__":
    main()

"""Ours against Meta's and Google's Shampoo, interleaved in one process: python -m benchmarks.speed

A peer is used where it is importable. Each contender's update is first compared with the exact one.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import runners, speed_report
from benchmarks.contenders import DTYPES, PEERS, Cell, RecommendedCell, is_importable
from benchmarks.machine import describe_machine
from benchmarks.timing import interleave
from benchmarks.workloads import NAMES, USUAL, by_name
from shampoo_ref.adapters.torch.backend import BACKEND, spread

# A wrong exponent, side or schedule is off by far more. float32 alone can cost a percent.
_SAME_COMPUTATION = 0.05
_LARGE_BLOCK = 256


def measure(cell: Cell, skip: list[str], rounds: int) -> dict[str, Any]:
    results: dict[str, dict[str, float]] = {}
    is_recommended = isinstance(cell, RecommendedCell)
    contests = [("AdamWShampoo", "Meta", cell.meta), ("Shampoo", "Google", cell.google)]
    if is_recommended or "JAX" in skip or "Google" in skip:
        contests.pop()
    for algorithm, peer, peers in contests:
        exact, starts = cell.ours(algorithm)
        starts |= peers() if is_importable(peer) else {}
        theirs = cell.exact_for_peer() if is_recommended else exact
        steps, found = {}, {}
        for name in (name for name in starts if not any(word in name for word in skip)):
            runner, is_peer = starts[name](), name.startswith(peer)
            error = runners.distance(runners.next_update(runner), theirs if is_peer else exact)
            if error < _SAME_COMPUTATION:
                steps[name] = runner.step
                found[name] = {"error": error, "compile_s": runner.compile_seconds}
            elif is_peer:
                print(f"{name} is {error:.1e} from the exact step: left out", file=sys.stderr)
            else:
                sys.exit(f"{name} is {error:.1e} from the exact step on {cell.workload.name}")
        if peer == "Meta" and "floor" not in skip:
            steps |= _floors(cell, starts["Torch float64"]().optimizer.summary())
        for name, timing in interleave(steps, cell.every, rounds).items():
            results[name] = {"ms": timing.median, "spread": timing.spread} | found.get(name, {})
    setting = "recommended" if is_recommended else f"F = {cell.every}"
    return {"workload": cell.workload.name, "setting": setting, "of": results}


def _floors(cell: Cell, summary: Any) -> dict[str, Callable[[], object]]:
    """Only the `eigh` calls and the products, on our threads."""
    if cell.workload.block_size < _LARGE_BLOCK:
        return {}
    rows = [row for row in summary.parameters if row.factors]
    blocks = [block for row in rows for block, count in row.blocks.items() for _ in range(count)]

    def floor(dtype: str) -> Callable[[], object]:
        sides = [
            (block[at], math.prod(block) // block[at])
            for block in blocks
            for at in range(len(block))
        ]
        grads = {side: torch.randn(1, *side, dtype=getattr(torch, dtype)) for side in set(sides)}
        factors, taken = {side: grad @ grad.mT for side, grad in grads.items()}, [0]

        def work(side: tuple[int, int]) -> None:
            BACKEND.gram(grads[side]), BACKEND.matmul(factors[side], grads[side])
            if taken[0] % cell.every == 0:
                BACKEND.gram(torch.linalg.eigh(factors[side])[1])

        def step() -> None:
            taken[0] += 1
            spread(work, sides, list(map(math.prod, sides)), torch.get_num_threads())

        return step

    return {f"floor {dtype}": floor(dtype) for dtype in DTYPES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=USUAL, help=NAMES)
    parser.add_argument(
        "--settings",
        nargs="+",
        default=["1", "12", "recommended"],
        help="recommended, or a refresh_every for the paper's algorithm",
    )
    parser.add_argument("--skip", nargs="+", default=["core"], help="such as NumPy, floor or JAX")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="every number; written after each cell")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    for peer, package in PEERS.items():
        if not is_importable(peer):
            print(f"{peer}'s {package} is not importable, so it is left out.")
    run = {"machine": describe_machine(), "cells": []}
    for workload in map(by_name, args.workloads):
        for setting in args.settings:
            print(f"{workload.name}, {setting}", file=sys.stderr)
            if setting == "recommended":
                cell: Cell = RecommendedCell(workload)
            else:
                cell = Cell(workload, int(setting))
            run["cells"].append(measure(cell, args.skip, args.rounds))
            if args.json:
                args.json.write_text(json.dumps(run, indent=1))
    print(speed_report.tables(run))
    if args.plot:
        speed_report.plot(run, args.plot)


if __name__ == "__main__":
    main()

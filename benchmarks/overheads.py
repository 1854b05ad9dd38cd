"""AdaGrad, growth, layouts, metrics, saving and start-up: python -m benchmarks.overheads"""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import shampoo_ref as sr
from benchmarks import runners
from benchmarks.contenders import RecommendedCell
from benchmarks.memory import peak_megabytes
from benchmarks.timing import interleave, table
from benchmarks.workloads import Workload, by_name, transformer
from shampoo_ref.adapters import jax as our_jax
from shampoo_ref.adapters import numpy as our_numpy
from shampoo_ref.adapters import torch as our_torch


def start(interface: str, algorithm: str, workload: Workload, **options: Any) -> runners.Runner:
    options["block_size"], gradients = workload.block_size, workload.gradients(2)
    function = getattr(sr.methods, algorithm).function_name()
    if interface == "core":
        return runners.on_core(getattr(sr, function)(**options), gradients)
    if interface == "JAX":
        return runners.on_jax(getattr(our_jax, function)(**options), gradients)
    adapter, run = {"NumPy": (our_numpy, runners.on_numpy), "Torch": (our_torch, runners.on_torch)}[
        interface
    ]
    runner = run(functools.partial(getattr(adapter, algorithm), **options), gradients)
    runner.step()  # Torch allocates its state here.
    return runner


def adagrad() -> str:
    interfaces, rows = ("core", "NumPy", "Torch", "JAX"), []
    for count, size in ((1, 8), (1, 64), (16, 64), (1, 1024)):
        workload = Workload("vectors", [(size,)] * count, size)
        steps = {name: start(name, "FullMatrixAdaGrad", workload).step for name in interfaces}
        rows.append([f"{count} of d = {size}", *interleave(steps).values()])
    return table(["AdaGrad, ms per step", *interfaces], rows)


def growth() -> str:
    """Memory is the peak of building the optimizer and taking a step, with inputs and state."""
    pairs = {
        "10× the layers": (transformer(128, 2), transformer(128, 20)),
        "10× the rows": tuple(Workload("", [(rows, 256)], 128) for rows in (1536, 15360)),
        "10× the arrays": tuple(Workload("", [(16, 16)] * count, 16) for count in (100, 1000)),
    }
    rows = []
    for name, pair in pairs.items():
        for interface in ("NumPy", "Torch", "JAX"):
            begin = functools.partial(start, interface, "AdamWShampoo")
            steps = {str(index): begin(workload).step for index, workload in enumerate(pair)}
            small, large = interleave(steps).values()
            peaks = [peak_megabytes(lambda w=w, begin=begin: begin(w).step()) for w in pair]
            ratios = large.median / small.median, peaks[1] / peaks[0]
            rows.append([name, interface, small, large, *(f"{ratio:.1f}×" for ratio in ratios)])
    return table(["growth", "", "small, ms", "large, ms", "time", "memory"], rows)


def layouts() -> str:
    """32 matrices of 96×96, as separate parameters, stacked and fused."""
    forms = {
        "separate": ([(96, 96)] * 32, {}),
        "stacked": ([(32, 96, 96)], {"batch_axes": (0,)}),
        "fused": ([(32 * 96, 96)], {}),
    }
    stale, rows = {"refresh_every": 10, "graft": "adam", "start_step": 1}, []
    for interface in ("NumPy", "Torch", "JAX"):
        begin = functools.partial(start, interface, "AdamWShampoo", **stale)
        steps = {
            name: begin(Workload(name, shapes, 96), **options).step
            for name, (shapes, options) in forms.items()
        }
        rows.append([interface, *interleave(steps, cycle=10).values()])
    return table(["ms per step", *forms], rows)


def metrics() -> str:
    """`recommended` in Torch, with `log_metrics` off and on, and a call of `metrics`."""
    rows = []
    for name in ("text-64x2", "text-256x2", "text-512x1"):
        cell = RecommendedCell(by_name(name))
        off, on = (
            cell.started(functools.partial(cell.recommended, log_metrics=x)) for x in (False, True)
        )
        steps = {"off": off.step, "on": on.step, "`metrics()`": on.optimizer.metrics}
        times = interleave(steps, cell.every, rounds=5)
        rows.append([name, *times.values(), f"{times['on'].median / times['off'].median - 1:.0%}"])
    return table(["ms per step", *times, "cost of logging"], rows)


def saving() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for interface in ("NumPy", "Torch"):
            optimizer = start(interface, "AdamWShampoo", transformer(512, 1)).optimizer
            path = Path(folder, interface)
            acts = {
                act: functools.partial(getattr(optimizer, act), path) for act in ("save", "load")
            }
            times = interleave(acts).values()
            rows.append([f"{interface}, {path.stat().st_size / 1e6:.0f} MB", *times])
    return table(["checkpoint, ms", "save", "load"], rows)


def commands() -> str:
    check = [str(Path(sys.executable).with_name("shampoo-ref")), "check"]
    timed = {
        "`import numpy`": [sys.executable, "-c", "import numpy"],
        "`import shampoo_ref`": [sys.executable, "-c", "import shampoo_ref"],
        "`shampoo-ref check --backend numpy`": [*check, "--backend", "numpy"],
        "`shampoo-ref check`": check,
    }
    rows = []
    for name, command in timed.items():
        begun = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        rows.append([name, f"{time.perf_counter() - begun:.2f}"])
    return table(["a new process", "seconds"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (adagrad, growth, layouts, metrics, saving, commands)}
    for name in sys.argv[1:] or parts:
        print(parts[name](), end="\n\n", flush=True)

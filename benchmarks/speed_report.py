"""The speed benchmark's tables and plot."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

import shampoo_ref as sr
from benchmarks.contenders import DTYPES, Cell
from benchmarks.timing import Timing, table

# Each is the first contender's time over the second's. A peer stands for its fastest form.
RATIOS = {
    "Meta/Torch, float32": ("Meta float32", "Torch float32"),
    "Meta/Torch, float64": ("Meta float64", "Torch float64"),
    "Meta float32/Torch float64": ("Meta float32", "Torch float64"),
    "Google/JAX, float32": ("Google float32", "JAX float32"),
    "NumPy/Torch, float32": ("NumPy float32", "Torch float32"),
    "NumPy/Torch, float64": ("NumPy float64", "Torch float64"),
    "CuPy/Torch, float64": ("CuPy float64", "Torch float64"),
}
_COLUMNS = ("core", "NumPy", "CuPy", "Torch", "floor", "Meta", "JAX", "Google")


def state_megabytes(cell: Cell) -> float:
    params = [np.broadcast_to(0.0, shape) for shape in cell.workload.shapes]
    return sr.adamw_shampoo(**cell.options("float64")).summary(params).state_bytes / 1e6


def tables(run: dict[str, Any]) -> str:
    cells = run["cells"]
    machine = ", ".join(f"{name} {value}" for name, value in run["machine"].items() if value)
    parts = [machine, _ratios(cells), *(_times(cells, dtype) for dtype in DTYPES)]
    return "\n\n".join([*parts, _memory_and_compilation(cells), _errors(cells)])


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    axes, cells = figure.subplots(), run["cells"]
    shown = {
        name: ratios
        for name, ratios in _all_ratios(cells).items()
        if name.startswith(("Meta", "Google"))
    }
    for place, (name, ratios) in enumerate(shown.items()):
        at = np.arange(len(cells)) + 0.2 * (place - (len(shown) - 1) / 2)
        axes.bar(at, np.array(ratios) - 1, 0.2, bottom=1, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(cells)), [f"{c['workload']}\nF={c['every']}" for c in cells])
    axes.set(yscale="log", ylabel="peer's time / ours (above 1, we win)")
    axes.set_yticks([0.5, 1, 2, 3, 5, 10], ["0.5", "1", "2", "3", "5", "10"])
    axes.minorticks_off()
    if shown:
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def _fastest(cell: dict[str, Any], prefix: str) -> dict[str, float]:
    found = [result for name, result in cell["of"].items() if name.startswith(prefix)]
    return min(found, key=lambda result: result["ms"], default={})


def _label(cell: dict[str, Any]) -> list[object]:
    return [cell["workload"], cell["every"]]


def _all_ratios(cells: list[Any]) -> dict[str, list[float]]:
    return {
        name: [_fastest(cell, above)["ms"] / _fastest(cell, below)["ms"] for cell in cells]
        for name, (above, below) in RATIOS.items()
        if all(_fastest(cell, above) and _fastest(cell, below) for cell in cells)
    }


def _ratios(cells: list[Any]) -> str:
    ratios = _all_ratios(cells)
    rows = [
        _label(cell) + [f"{of[at]:.2f}" for of in ratios.values()] for at, cell in enumerate(cells)
    ]
    means = [f"**{statistics.geometric_mean(of):.2f}**" for of in ratios.values()]
    return table(["workload", "F", *ratios], [*rows, ["geometric mean", "", *means]])


def _times(cells: list[Any], dtype: str) -> str:
    def entry(found: dict[str, float]) -> object:
        return Timing(found["ms"], found["spread"]) if found else ""

    names = [name for name in _COLUMNS if any(_fastest(cell, f"{name} {dtype}") for cell in cells)]
    rows = [_label(cell) + [entry(_fastest(cell, f"{n} {dtype}")) for n in names] for cell in cells]
    return table([f"ms, {dtype}", "F", *names], rows)


def _memory_and_compilation(cells: list[Any]) -> str:
    columns = [
        (f"{name} float64", "peak_mb", f"{name}, MB", ".0f")
        for name in ("NumPy", "Torch", "JAX", "Meta")
    ]
    columns += [
        (f"{name} float32", "compile_s", f"{name} compiles, s", ".2f") for name in ("JAX", "Google")
    ]
    rows = [
        [*_label(cell), f"{cell['state_mb']:.1f}"]
        + [
            format(found[key], style) if key in (found := _fastest(cell, prefix)) else ""
            for prefix, key, _, style in columns
        ]
        for cell in cells
    ]
    return table(["workload", "F", "state, MB", *(column[2] for column in columns)], rows)


def _errors(cells: list[Any]) -> str:
    worst: dict[str, float] = {}
    for name, result in (item for cell in cells for item in cell["of"].items()):
        if "error" in result:
            worst[name] = max(worst.get(name, 0), result["error"])
    rows = [[name, f"{error:.0e}"] for name, error in worst.items()]
    return table(["contender", "worst error of an update"], rows)

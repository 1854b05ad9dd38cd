"""The speed benchmark's tables and plot."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import DTYPES
from benchmarks.timing import Timing, table

# Each is the first contender's time over the second's. A peer stands for its fastest form.
RATIOS = {
    "Meta / Torch, float32": ("Meta float32", "Torch float32"),
    "Meta / Torch, float64": ("Meta float64", "Torch float64"),
    "Meta's default / ours": ("Meta float32", "Torch float64"),
    "Google / JAX, float32": ("Google float32", "JAX float32"),
}
_COLUMNS = ("core", "NumPy", "Torch", "floor", "Meta", "JAX", "Google")


def tables(run: dict[str, Any]) -> str:
    cells = run["cells"]
    machine = ", ".join(f"{name} {value}" for name, value in run["machine"].items() if value)
    return "\n\n".join(
        [machine, _ratios(cells), *(_times(cells, x) for x in DTYPES), _errors(cells)]
    )


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 3.8), layout="constrained")
    axes, cells = figure.subplots(), run["cells"]
    shown = _all_ratios(cells)
    for place, (name, ratios) in enumerate(shown.items()):
        at = np.arange(len(cells)) + 0.2 * (place - (len(shown) - 1) / 2)
        axes.bar(at, np.array(ratios) - 1, 0.2, bottom=1, label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    labels = ["\n".join(_label(cell)).replace("recommended", "rec.") for cell in cells]
    axes.set_xticks(range(len(cells)), labels, fontsize=7)
    axes.set(yscale="log", ylabel="peer's time / ours (above 1, we win)")
    axes.set_yticks([0.5, 1, 2, 3, 5, 10], ["0.5", "1", "2", "3", "5", "10"])
    axes.minorticks_off()
    if shown:
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def _fastest(cell: dict[str, Any], prefix: str) -> dict[str, float]:
    found = [result for name, result in cell["of"].items() if name.startswith(prefix)]
    return min(found, key=lambda result: result["ms"], default={"ms": math.nan})


def _label(cell: dict[str, Any]) -> list[str]:
    return [cell["workload"], cell["setting"]]


def _all_ratios(cells: list[Any]) -> dict[str, list[float]]:
    found = {
        name: [_fastest(cell, above)["ms"] / _fastest(cell, below)["ms"] for cell in cells]
        for name, (above, below) in RATIOS.items()
    }
    return {name: ratios for name, ratios in found.items() if not all(map(math.isnan, ratios))}


def _ratios(cells: list[Any]) -> str:
    ratios, rows = _all_ratios(cells), []
    for at, cell in enumerate(cells):
        found = [f"{of[at]:.2f}".replace("nan", "") for of in ratios.values()]
        rows.append([*_label(cell), f"{_fastest(cell, 'Torch float64')['ms']:.3g}", *found])
    means = [statistics.geometric_mean(x for x in of if x == x) for of in ratios.values()]
    rows.append(["geometric mean", "", "", *(f"**{mean:.2f}**" for mean in means)])
    return table(["workload", "setting", "Torch, ms", *ratios], rows)


def _times(cells: list[Any], dtype: str) -> str:
    def entry(cell: dict[str, Any], name: str) -> object:
        found = _fastest(cell, f"{name} {dtype}")
        return Timing(found["ms"], found["spread"]) if "spread" in found else ""

    names = [name for name in _COLUMNS if any(entry(cell, name) for cell in cells)]
    rows = [[*_label(cell), *(entry(cell, name) for name in names)] for cell in cells]
    return table([f"ms, {dtype}", "setting", *names], rows)


def _errors(cells: list[Any]) -> str:
    worst: dict[str, float] = {}
    for name, result in (item for cell in cells for item in cell["of"].items()):
        if "error" in result:
            worst[name] = max(worst.get(name, 0), result["error"])
    rows = [[name, f"{error:.0e}"] for name, error in worst.items()]
    return table(["contender", "worst error of an update"], rows)

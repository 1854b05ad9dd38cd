"""What an experiment finds, and how that is shown and saved."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shampoo_ref.backend import Array

# Iterates over an experiment's runs, and shows its progress.
type Track = Callable[[Sequence[Any]], Iterable[Any]]

# A subject must pass the test and a control must fail it. The others are only there to be seen.
type Role = Literal["subject", "control", "comparison", "bound"]


class Series(NamedTuple):
    label: str
    role: Role
    x: Array
    y: Array


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log: str = "xy"  # The axes that are logarithmic.


class Attempt(NamedTuple):
    """One optimizer put to a claim's test."""

    name: str
    role: Role
    measured: dict[str, float]
    passed: bool


class Verdict(NamedTuple):
    claim: str
    test: str
    trials: Sequence[Attempt]

    @property
    def outcome(self) -> str:
        """A test shows nothing unless it has a control, and every control fails it."""
        subjects, controls = (
            [trial.passed for trial in self.trials if trial.role == role]
            for role in ("subject", "control")
        )
        if not all(subjects):
            return "not reproduced"
        return "reproduced" if subjects and controls and not any(controls) else "inconclusive"


class Finding(NamedTuple):
    panels: Sequence[Panel]
    verdicts: Sequence[Verdict]


def slope(x: Array, y: Array) -> float:
    """The least-squares slope of log y against log x."""
    fitted = float(np.polyfit(np.log(x), np.log(y), 1)[0])
    return round(fitted, 9) + 0.0  # A flat line's slope prints as 0, not as rounding noise or −0.


# A finding as a plot, as data, and as text.

FORMAT_VERSION = 1

_STYLES: dict[Role, dict[str, Any]] = {
    "control": {"linewidth": 1.2, "linestyle": ":"},
    "comparison": {"linewidth": 1.2, "linestyle": "-."},
    "bound": {"linewidth": 1.2, "linestyle": "--", "color": "black", "zorder": 3},
}
_COLOURS = {"reproduced": "green", "not reproduced": "red", "inconclusive": "yellow"}


def save_plot(finding: Finding, path: Path) -> None:
    rows = math.ceil(len(finding.panels) / 3)
    columns = math.ceil(len(finding.panels) / rows)
    figure = Figure(figsize=(4.4 * columns, 4.4 * rows), dpi=90, layout="constrained")
    for number, panel in enumerate(finding.panels, 1):
        _draw(figure.add_subplot(rows, columns, number), panel)
    figure.savefig(path)


def save_data(finding: Finding, path: Path) -> None:
    panels = [
        panel._asdict() | {"series": [series._asdict() for series in panel.series]}
        for panel in finding.panels
    ]
    _save_json({"panels": panels}, path)


def save_verdicts(findings: Mapping[str, Finding], quick: bool, path: Path) -> None:
    verdicts = [
        {"experiment": name, "outcome": verdict.outcome}
        | verdict._asdict()
        | {"trials": [trial._asdict() for trial in verdict.trials]}
        for name, finding in findings.items()
        for verdict in finding.verdicts
    ]
    _save_json({"quick": quick, "verdicts": verdicts}, path)


def show(console: Console, verdict: Verdict) -> None:
    outcome = Text(verdict.outcome, f"bold {_COLOURS[verdict.outcome]}")
    console.print(outcome + Text(f": {verdict.claim}", "not bold default"))
    console.print(Text(f"  Test: {verdict.test}"))
    table = Table.grid(padding=(0, 2), pad_edge=True)
    for name, role, measured, passed in verdict.trials:
        figures = ", ".join(f"{quantity} {value:.4g}" for quantity, value in measured.items())
        table.add_row(*map(Text, ("passes" if passed else "fails", role, name, figures)))
    console.print(table, "")


def _draw(axes: Axes, panel: Panel) -> None:
    subjects = sum(series.role == "subject" for series in panel.series)
    widths = iter(np.linspace(1.6, 3.6, subjects)[::-1])  # Subjects often lie on top of each other.
    for label, role, x, y in panel.series:
        style = _STYLES.get(role) or {"linewidth": next(widths)}
        marker = "o" if len(x) <= 12 and role != "bound" else None
        label = f"control: {label}" if role == "control" else label
        axes.plot(x, y, label=label, marker=marker, markersize=4, **style)
    axes.set_title(panel.title, fontsize="medium")
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    for name in panel.log:
        axes.set(**{f"{name}scale": "log"})
        _label_short_range(getattr(axes, f"{name}axis"))
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small", frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _label_short_range(axis: Axis) -> None:
    """A logarithmic axis of under two decades reads better with plain ticks at 1, 2 and 5."""
    low, high = axis.get_data_interval()
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())


def _save_json(content: dict[str, Any], path: Path) -> None:
    versioned = {"version": FORMAT_VERSION} | content
    text = json.dumps(versioned, ensure_ascii=False, indent=1, default=_as_lists)
    path.write_text(text + "\n", encoding="utf-8")


def _as_lists(array: Any) -> Any:
    return np.asarray(array).tolist()

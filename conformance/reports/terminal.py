"""The report for a terminal. A port's text is never read as markup."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shampoo_ref.conformance.checking.results import PortReport, Result, Verdict
from shampoo_ref.conformance.model import ALL_PROFILES

_STYLES = {"passed": "green", "failed": "bold red", "not run": "yellow"}
_REASONS_SHOWN = 6
_MANY = 9  # Algorithms and primitives.


def show(ports: Sequence[PortReport], console: Console) -> None:
    console.print(_table(ports))
    console.line()
    for port in ports:
        _show_verdict(f"{port.name} {port.version}".strip(), port, console)


def show_fresh(port: PortReport, shown: PortReport, console: Console) -> None:
    """Only what was added to a report that has been shown."""
    fresh = PortReport(
        name=port.name,
        verdict=port.verdict,
        message=port.message,
        results=port.results[len(shown.results) :],
        diagnoses=port.diagnoses,
        reach=None if port.reach == shown.reach else port.reach,
    )
    if fresh.results or fresh.message:
        _show_verdict(f"{port.name}, on fresh cases", fresh, console)
    else:
        console.print(_text(f"{port.name}: no fresh case fitted in the time"))


def _show_verdict(title: str, port: PortReport, console: Console) -> None:
    verdict = _text(port.verdict, _STYLES[port.verdict])
    console.print(Text.assemble(_text(f"{title}: ", "bold"), verdict, _tally(port)))
    for note in _notes(port):
        # Unbroken, so that a log can be searched. The terminal wraps long lines.
        console.print(_text(textwrap.indent(note, "  ")), soft_wrap=True)


def _table(ports: Sequence[PortReport]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column("backend", overflow="fold")
    for title in ("algorithm", "profile", "cases", "worst error", "tolerance", "verdict"):
        is_number = title in ("cases", "worst error", "tolerance")
        table.add_column(title, justify="right" if is_number else "left", no_wrap=True)
    for port in ports:
        rows = list(_rows(port.results)) or [["", "", "0", "", "", port.verdict]]
        for *cells, verdict in rows:
            table.add_row(_text(port.name), *cells, _text(verdict, _STYLES[verdict]))
    return table


def _rows(results: Sequence[Result]) -> Iterator[list[str]]:
    """A row's worst case is the one with the largest error for its tolerance."""
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.verdict != "not covered":
            groups["primitives" if result.tier == "primitive" else result.algorithm].append(result)
    for algorithm, group in groups.items():
        for profile in ALL_PROFILES:
            if checked := [result for result in group if result.profile == profile]:
                worst = max(checked, key=lambda result: (result.error or 0) / result.tolerance)
                error = "" if worst.error is None else f"{worst.error:.1e}"
                verdict = "failed" if any(r.verdict == "failed" for r in checked) else "passed"
                count = str(len(checked))
                yield [algorithm, profile, count, error, f"{worst.tolerance:.0e}", verdict]


def _tally(port: PortReport) -> str:
    counts = Counter(result.verdict for result in port.of_its_algorithms())
    listed = ", ".join(f"{counts[each]} {each}" for each in get_args(Verdict) if counts[each])
    return f" ({listed})" if listed else ""


def _notes(port: PortReport) -> Iterator[str]:
    if port.reach:
        yield f"Reach: {port.reach}"
    if port.message:
        yield port.message
    for found in port.diagnoses:
        more = f" and {found.failures - 1} more" if found.failures > 1 else ""
        yield f"• {found.first.id} ({found.first.profile}){more}: {found.first.message}"
        if found.explanation and found.worst != found.first:
            worst = found.worst
            yield f"  The worst is {worst.id} ({worst.profile}), off by {worst.error:.2g}."
        if found.explanation:
            yield f"  {found.explanation}"
    if port.conventions:
        yield "Conventions: " + ", ".join(
            f"{name}={value}" for name, value in port.conventions.items()
        )
    # A port that has everything needs no list of it.
    for each in port.coverage if port.untested or len(port.coverage) < _MANY else ():
        if each.options:
            yield f"Tested in {each.algorithm}: {', '.join(each.options)}"
    if port.untested:
        yield "Claimed, but untested: " + "; ".join(port.untested)
    if port.unclaimed:
        yield "Features that it does not claim: " + ", ".join(port.unclaimed)
    reasons = Counter(r.message for r in port.of_its_algorithms() if r.verdict == "not covered")
    if reasons:
        common = [f"{reason} ({count})" for reason, count in reasons.most_common(_REASONS_SHOWN)]
        yield "Not covered: " + ", ".join(common) + ", …" * (len(reasons) > _REASONS_SHOWN)


def _text(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), style)

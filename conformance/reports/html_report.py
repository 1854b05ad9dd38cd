"""A report as one self-contained page: no script, and nothing to fetch."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from shampoo_ref.conformance.checking.results import PortReport, Report, Result
from shampoo_ref.conformance.model import ALL_PROFILES, Profile

# In powers of ten. Anything beyond, zero and NaN included, is drawn at these limits.
_LOWEST, _HIGHEST, _TICKS = -18, 3, 6


class Axis(NamedTuple):
    """A logarithmic axis between two powers of ten."""

    low: int
    high: int
    stride: int

    @classmethod
    def covering(cls, values: Iterable[float]) -> "Axis":
        powers = [_power(value) for value in values]
        low, high = max(math.ceil(min(powers)) - 1, _LOWEST), math.floor(max(powers)) + 1
        stride = math.ceil((high - low) / _TICKS)
        return cls(low, low + stride * math.ceil((high - low) / stride), stride)

    @property
    def ticks(self) -> range:
        return range(self.low, self.high + 1, self.stride)

    def fraction(self, value: float) -> float:
        return (_power(value) - self.low) / (self.high - self.low)

    def tick_fraction(self, power: int) -> float:
        return (power - self.low) / (self.high - self.low)


class Column(NamedTuple):
    port: int
    profile: Profile


def render(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    grids = _grids(report.ports)
    measured = [r for port in report.ports for r in port.results if r.errors]
    return environment.from_string(source).render(
        report=report,
        columns=_columns(report.ports),
        grids=grids,
        totals={
            algorithm: _count(result for row in rows.values() for result in row.values())
            for algorithm, rows in grids.items()
        },
        count=_count,
        worst_share=_worst_share,
        Axis=Axis,
        # One scale for every port, so that their plots compare at a glance.
        shared=Axis.covering([1, *(v for r in measured for v in (*r.errors, r.tolerance))]),
    )


def _columns(ports: Sequence[PortReport]) -> list[Column]:
    """Each port's profiles in which anything was checked."""
    return [
        Column(number, profile)
        for number, port in enumerate(ports)
        for profile in ALL_PROFILES
        if any(r.profile == profile and r.verdict != "not covered" for r in port.results)
    ]


def _grids(ports: Sequence[PortReport]) -> dict[str, dict[str, dict[Column, Result]]]:
    """The results by algorithm, case and column."""
    grids: dict[str, dict[str, dict[Column, Result]]] = defaultdict(lambda: defaultdict(dict))
    for number, port in enumerate(ports):
        for result in port.results:
            grids[result.algorithm][result.id][Column(number, result.profile)] = result
    return grids


def _count(results: Iterable[Result]) -> Counter[str]:
    return Counter(result.verdict for result in results)


def _worst_share(results: Iterable[Result]) -> float | None:
    shares = (error / r.tolerance for r in results if r.tolerance for error in r.errors)
    return max(shares, default=None)


def _power(value: float) -> float:
    if math.isnan(value):
        return _HIGHEST
    return min(math.log10(max(value, 10.0**_LOWEST)), _HIGHEST)

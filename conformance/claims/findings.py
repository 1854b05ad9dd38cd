"""What an experiment returns: the data of one plot, and a verdict for each claim."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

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

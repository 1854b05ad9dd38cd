"""How far an answer is from the oracle's, and the results of a check."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from shampoo_ref.conformance.model import (
    Conventions,
    Feature,
    Floats,
    Outputs,
    Profile,
    Tier,
    Vector,
)
from shampoo_ref.conformance.port import PortError
from shampoo_ref.conformance.ports.plain import frobenius

Verdict = Literal["passed", "failed", "not covered"]
PortVerdict = Literal["passed", "failed", "not run"]


class Result(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One case in one profile.

    `errors` has each step's worst relative error, and is empty if nothing could be compared.
    `step` and `quantity` are the first to differ. `message` says why the case did not pass, and
    may hold a port's own text.
    """

    id: str
    algorithm: str
    tier: Tier
    profile: Profile
    verdict: Verdict
    tolerance: float
    errors: list[float] = []
    step: int | None = None
    quantity: str | None = None
    message: str = ""

    @property
    def error(self) -> float | None:
        return max(self.errors, default=None)


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """Failures with one cause: the first, the worst, and the known mistake that fits, if any."""

    first: Result
    worst: Result
    failures: int
    mistake: str | None
    explanation: str


class Extent(msgspec.Struct, frozen=True):
    """The most of each that some compared case had. The first two are of one block."""

    side: int
    entries: int
    steps: int
    parameters: int

    def __str__(self) -> str:
        return (
            f"longest side {self.side:,}, most entries {self.entries:,}, "
            f"longest run {self.steps:,}, most parameters {self.parameters:,}"
        )


class Coverage(msgspec.Struct, frozen=True):
    """How many cases of an algorithm ran, and the claimed options that decided at least one."""

    algorithm: str
    cases: int
    options: list[str]
    reach: Extent | None = None


class PortReport(msgspec.Struct, frozen=True, kw_only=True):
    """A port passes if it was checked on at least one case, and failed none.

    `message` says why it did not run, or why it failed as a whole. `untested` lists the claims that
    no case decided. It and `coverage` are empty if only some cases were asked for.
    `unclaimed` lists the features that the port did not name.
    """

    name: str
    version: str = ""
    verdict: PortVerdict
    message: str = ""
    results: list[Result] = []
    diagnoses: list[Diagnosis] = []
    conventions: Conventions = {}
    coverage: list[Coverage] = []
    untested: list[str] = []
    unclaimed: list[Feature] = []
    reach: Extent | None = None

    def of_its_algorithms(self) -> list[Result]:
        """All the results, if it has none of the algorithms that were asked for."""
        return [r for r in self.results if r.message != f"algorithm {r.algorithm}"] or self.results


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """`passed` is true when the command exits with status 0."""

    version: Literal[1] = 1
    shampoo_ref: str
    passed: bool
    ports: list[PortReport]


# How a port's outputs are measured against the expected ones.


def relative_error(got: Floats, expected: Floats) -> float:
    """‖got − expected‖_F / ‖expected‖_F, or just ‖got‖_F where zero is expected."""
    with np.errstate(all="ignore"):
        difference = np.subtract(got, expected, dtype=np.float64)
        return frobenius(difference) / (frobenius(np.asarray(expected)) or 1)


def expected_outputs(vector: Vector) -> Outputs:
    """Within a step, the update comes last: the state that feeds it locates a fault better."""
    return [
        {name: step[name].numpy() for name in sorted(step, key=lambda name: name == "update")}
        for step in vector.expected
    ]


def conforming(got: Sequence[Mapping[str, Any]], expected: Outputs, first_step: int) -> Outputs:
    """The expected quantities of `got`. Raise `PortError` if they cannot be compared."""
    if len(got) != len(expected):
        raise PortError(f"it answered {len(got)} steps; expected {len(expected)}")
    return [
        {name: _quantity(answer, name, array.shape, step) for name, array in wanted.items()}
        for step, (answer, wanted) in enumerate(zip(got, expected, strict=True), first_step)
    ]


def errors(got: Outputs, expected: Outputs) -> list[dict[str, float]]:
    return [
        {name: relative_error(answer[name], array) for name, array in wanted.items()}
        for answer, wanted in zip(got, expected, strict=True)
    ]


def worst_error(got: Outputs, expected: Outputs) -> float:
    return max(max(step.values()) for step in errors(got, expected))


def _quantity(answer: Mapping[str, Any], name: str, shape: tuple[int, ...], step: int) -> Floats:
    if name not in answer:
        raise PortError(f"step {step} has no {name}")
    array = np.asarray(answer[name])
    if array.dtype.kind not in "fiu":
        raise PortError(f"the {name} of step {step} holds {array.dtype}; expected real numbers")
    if array.shape != shape:
        hint = ". It is transposed" * (array.shape == shape[::-1])
        raise PortError(
            f"the {name} of step {step} has shape {array.shape}; expected {shape}" + hint
        )
    if not np.isfinite(array).all():
        raise PortError(f"the {name} of step {step} holds NaN or inf")
    return array.astype(np.float64)

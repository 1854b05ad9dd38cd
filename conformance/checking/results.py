"""What a check found. `--json` writes a `Report`."""

from typing import Literal

import msgspec

from shampoo_ref.conformance.model import Conventions, Feature, Profile, Tier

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

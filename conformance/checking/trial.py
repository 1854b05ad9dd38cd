"""Ask a port one case, and judge its answer."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from shampoo_ref.conformance.checking.results import (
    Result,
    conforming,
    errors,
    expected_outputs,
    worst_error,
)
from shampoo_ref.conformance.family import family_of
from shampoo_ref.conformance.generation.recipes import THOROUGH_KINDS
from shampoo_ref.conformance.generation.suite import under_conventions
from shampoo_ref.conformance.generation.tolerances import ceiling, float64_tolerance
from shampoo_ref.conformance.model import Array, Outputs, Profile, Vector
from shampoo_ref.conformance.oracle.exact import block_indices
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, IllPosed, Unshifted, can_run
from shampoo_ref.conformance.port import Capabilities, NotCovered, Port, PortError, PortStopped
from shampoo_ref.conformance.ports.plain import Mixin

_LARGEST_ERROR = 1e99  # JSON has no infinity.
_SMALL_SIZE, _SMALL_STEPS, _SMALL_COST = 100, 40, 50_000


@dataclasses.dataclass(eq=False)
class Trial:
    """`outputs` is None if the port gave nothing that could be compared.

    `variant` is how the port that gives the expected outputs differs from our plain one.
    """

    vector: Vector
    result: Result
    outputs: Outputs | None = None
    stopped: bool = False
    variant: Sequence[Mixin] = ()

    @property
    def is_wrong(self) -> bool:
        return self.result.verdict == "failed" and self.outputs is not None

    @property
    def excess(self) -> float:
        return (self.result.error or 0) / self.result.tolerance

    @functools.cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        """Those of the blocks, which are what the algorithm sees."""
        case = self.vector.case
        found = {array.shape for array in case.operands.values()}
        for track in case.tracks():
            blocks = block_indices(track.param.shape, case.options | track.options)
            found |= {block.shape for block in blocks}
        return found

    @functools.cached_property
    def size(self) -> int:
        """The longest side of a block. One beyond `max_dim` has no factor, and does not count."""
        limit: Any = self.vector.case.options.get("max_dim") or math.inf
        return max((n for shape in self.shapes for n in shape if n <= limit), default=1)

    @property
    def entries(self) -> int:
        return max(map(math.prod, self.shapes), default=0)

    @property
    def steps(self) -> int:
        return len(self.vector.expected)

    @functools.cached_property
    def cost(self) -> int:
        """In entries, of which a hundred take as long as a block's calls."""
        entries = sum(math.prod(track.param.shape) for track in self.vector.case.tracks())
        return (entries + 100 * (entries // max(self.entries, 1))) * self.steps

    @property
    def is_small(self) -> bool:
        return self.size <= _SMALL_SIZE and self.steps <= _SMALL_STEPS and self.cost <= _SMALL_COST

    @property
    def is_huge(self) -> bool:
        return any(f"/{kind}/" in self.result.id for kind in THOROUGH_KINDS)


def try_case(port: Port, vector: Vector, profile: Profile, may_be_old: bool = False) -> Trial:
    case = vector.case
    try:
        claims = port.capabilities()
        if lacking := claims.lacks(vector, profile):
            raise NotCovered(lacking)
        vector = under_conventions(vector, profile, claims)
        expected = expected_outputs(vector)
        outputs = conforming(port.answer(case, profile), expected, case.steps_taken + 1)
    except NotCovered as reason:
        return _not_covered(vector, profile, str(reason))
    except Exception as error:  # A port is other people's code, and may raise anything.
        failed = _result(vector, profile, verdict="failed", message=describe(error))
        return Trial(vector, failed, stopped=isinstance(error, PortStopped))

    trial = _judged(vector, profile, outputs)
    if not trial.is_wrong or vector.like:
        return trial
    if may_be_old and (rule := _later_rule(vector, profile, claims)):
        return _not_covered(vector, profile, f"a vector that is older than {rule}")
    if case.algorithm == "soap" and not claims.has_rule("rank_rule") and can_run(case):
        return _with_either_shift(trial, outputs)
    return trial


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, PortError) else f"{type(error).__name__}: {error}"


def _judged(vector: Vector, profile: Profile, outputs: Outputs) -> Trial:
    case, tolerance = vector.case, vector.tolerances[profile]
    measured = errors(outputs, expected_outputs(vector))
    worst = [min(max(step.values()), _LARGEST_ERROR) for step in measured]
    for k, step in enumerate(measured, case.steps_taken + 1):
        for name, size in step.items():
            if not size <= tolerance:
                what = f"update of parameter {name!r} in" if case.parameters else f"{name} of"
                where = name if case.tier == "primitive" else f"{what} step {k}"
                message = f"the {where} is off by {size:.2g}; the tolerance is {tolerance:g}"
                found = {"errors": worst, "step": k, "quantity": name, "message": message}
                return Trial(vector, _result(vector, profile, verdict="failed", **found), outputs)
    return Trial(vector, _result(vector, profile, verdict="passed", errors=worst), outputs)


def _with_either_shift(trial: Trial, outputs: Outputs) -> Trial:
    """A SOAP that does not claim the rank rule may have its shift, or not."""
    vector, profile = trial.vector, trial.result.profile
    unshifted = Float64Oracle(profile, vector.conventions, [Unshifted])
    for oracle in (unshifted, Float64Oracle(profile, vector.conventions)):
        try:
            expected = Array.of_outputs(oracle.expected(vector.case))
        except IllPosed:
            continue
        other = _judged(replace(vector, expected=expected), profile, outputs)
        trial = min(trial, dataclasses.replace(other, variant=oracle.variant), key=_excess)
        if not trial.is_wrong:
            return trial
    if float64_tolerance(unshifted, vector.case, samples=1) > ceiling(profile):
        return _not_covered(vector, profile, "rank_rule")
    return trial


def _excess(trial: Trial) -> float:
    return trial.excess


def _later_rule(vector: Vector, profile: Profile, claims: Capabilities) -> str | None:
    """A claimed rule that changes this case's outputs today, though the vector does not list it."""
    if family_of(vector.case) == "composite":
        return None
    oracle = Float64Oracle(profile, vector.conventions)
    try:
        error = worst_error(oracle.plain(vector.case), expected_outputs(vector))
    except (ArithmeticError, LookupError, TypeError, ValueError):  # It may be the user's own.
        return None
    later = [rule for rule in sorted(oracle.rules - set(vector.rules)) if claims.has_rule(rule)]
    return later[0] if later and error > vector.tolerances[profile] else None


def _not_covered(vector: Vector, profile: Profile, reason: str) -> Trial:
    return Trial(vector, _result(vector, profile, verdict="not covered", message=reason))


def _result(vector: Vector, profile: Profile, **outcome: Any) -> Result:
    case, tolerance = vector.case, vector.tolerances[profile]
    return Result(
        id=case.id,
        algorithm=case.algorithm,
        tier=case.tier,
        profile=profile,
        tolerance=tolerance,
        **outcome,
    )

"""Ask a port one case, and judge its answer."""

import dataclasses
import functools
import math

from shampoo_ref.conformance.checking.compare import (
    conforming,
    errors,
    expected_outputs,
)
from shampoo_ref.conformance.checking.results import Result
from shampoo_ref.conformance.generation.suite import under_conventions
from shampoo_ref.conformance.model import Outputs, Profile, Vector
from shampoo_ref.conformance.port import NotCovered, Port, PortError, PortStopped

_LARGEST_ERROR = 1e99  # JSON has no infinity.
_SMALL_SIZE, _SMALL_STEPS = 100, 40


@dataclasses.dataclass(eq=False)
class Trial:
    """`outputs` is None if the port gave nothing that could be compared."""

    vector: Vector
    result: Result
    outputs: Outputs | None = None
    stopped: bool = False

    @property
    def is_wrong(self) -> bool:
        return self.result.verdict == "failed" and self.outputs is not None

    @property
    def excess(self) -> float:
        return (self.result.error or 0) / self.result.tolerance

    @functools.cached_property
    def size(self) -> int:
        """The longest axis."""
        case = self.vector.case
        arrays = [*(track.param for track in case.tracks()), *case.operands.values()]
        return max((length for array in arrays for length in array.shape), default=1)

    @functools.cached_property
    def cost(self) -> int:
        entries = sum(math.prod(track.param.shape) + 100 for track in self.vector.case.tracks())
        return entries * len(self.vector.expected)

    @property
    def is_small(self) -> bool:
        return self.size <= _SMALL_SIZE and len(self.vector.expected) <= _SMALL_STEPS


def try_case(port: Port, vector: Vector, profile: Profile) -> Trial:
    case = vector.case

    def result(**outcome: object) -> Result:
        where = {"id": case.id, "algorithm": case.algorithm, "tier": case.tier, "profile": profile}
        return Result(**where, tolerance=vector.tolerances[profile], **outcome)  # type: ignore[arg-type]

    try:
        if lacking := port.capabilities().lacks(vector, profile):
            raise NotCovered(lacking)
        vector = under_conventions(vector, profile, port.capabilities())
        expected = expected_outputs(vector)
        outputs = conforming(port.answer(case, profile), expected, case.steps_taken + 1)
    except NotCovered as reason:
        return Trial(vector, result(verdict="not covered", message=str(reason)))
    except Exception as error:  # A port is other people's code, and may raise anything.
        failed = result(verdict="failed", message=describe(error))
        return Trial(vector, failed, stopped=isinstance(error, PortStopped))

    measured, tolerance = errors(outputs, expected), vector.tolerances[profile]
    worst = [min(max(step.values()), _LARGEST_ERROR) for step in measured]
    for k, step in enumerate(measured, case.steps_taken + 1):
        for name, size in step.items():
            if not size <= tolerance:
                what = f"update of parameter {name!r} in" if case.parameters else f"{name} of"
                where = name if case.tier == "primitive" else f"{what} step {k}"
                message = f"the {where} is off by {size:.2g}; the tolerance is {tolerance:g}"
                failed = result(
                    verdict="failed", errors=worst, step=k, quantity=name, message=message
                )
                return Trial(vector, failed, outputs)
    return Trial(vector, result(verdict="passed", errors=worst), outputs)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, PortError) else f"{type(error).__name__}: {error}"

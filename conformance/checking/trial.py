"""Ask a port one case, and judge its answer."""

import functools
from typing import NamedTuple

from shampoo_ref.conformance.checking.compare import conforming, errors, expected_outputs
from shampoo_ref.conformance.checking.results import Result
from shampoo_ref.conformance.model import Outputs, Profile, Vector
from shampoo_ref.conformance.port import NotCovered, Port, PortError, PortStopped

_LARGEST_ERROR = 1e99  # JSON has no infinity.


class Trial(NamedTuple):
    """`outputs` is None if the port gave nothing that could be compared."""

    vector: Vector
    result: Result
    outputs: Outputs | None = None
    stopped: bool = False


def try_case(port: Port, vector: Vector, profile: Profile) -> Trial:
    case, tolerance = vector.case, vector.tolerances[profile]
    result = functools.partial(
        Result,
        id=case.id,
        algorithm=case.algorithm,
        tier=case.tier,
        profile=profile,
        tolerance=tolerance,
    )
    try:
        if lacking := port.capabilities().lacks(vector, profile):
            raise NotCovered(lacking)
        expected = expected_outputs(vector)
        outputs = conforming(port.answer(case, profile), expected, case.steps_taken + 1)
    except NotCovered as reason:
        return Trial(vector, result(verdict="not covered", message=str(reason)))
    except Exception as error:  # A port is other people's code, and may raise anything.
        failed = result(verdict="failed", message=describe(error))
        return Trial(vector, failed, stopped=isinstance(error, PortStopped))

    measured = errors(outputs, expected)
    worst = [min(max(step.values()), _LARGEST_ERROR) for step in measured]
    result = functools.partial(result, errors=worst)
    for k, step in enumerate(measured, case.steps_taken + 1):
        for name, size in step.items():
            if not size <= tolerance:
                where = "" if case.tier == "primitive" else f" of step {k}"
                message = f"the {name}{where} is off by {size:.2g}; the tolerance is {tolerance:g}"
                failed = result(verdict="failed", step=k, quantity=name, message=message)
                return Trial(vector, failed, outputs)
    return Trial(vector, result(verdict="passed"), outputs)


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, PortError) else f"{type(error).__name__}: {error}"

"""Ask the oracle for a case's outputs, and derive its tolerances."""

import itertools
import math

import msgspec
import numpy as np

from shampoo_ref.conformance.checking.results import worst_error
from shampoo_ref.conformance.family import Family
from shampoo_ref.conformance.generation.drafts import Draft, single
from shampoo_ref.conformance.model import (
    PARAM_DTYPE,
    STATE_DTYPE,
    Array,
    Case,
    Outputs,
    Profile,
    Vector,
)
from shampoo_ref.conformance.oracle.exact import Arithmetic, Oracle, Perturbed, run
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, IllPosed

SAMPLES = 8
MARGIN = 8
# A looser case could not tell TF32's rounding, 2⁻¹¹, from a right answer.
LOOSEST = 4e-4
# bfloat16's errors are about 4% and hardly vary, and Muon's mistakes are 30% or more.
BFLOAT16_MARGIN, BFLOAT16_LOOSEST = 2, 0.1


def evaluate(oracle: Oracle, ar: Arithmetic, case: Case) -> Outputs:
    """The oracle's outputs, rounded to float64."""
    steps = run(oracle, ar, case)
    return [{name: array.astype(np.float64) for name, array in step.items()} for step in steps]


def tolerance(oracle: Oracle, case: Case, expected: Outputs, profile: Profile) -> float:
    responses = [
        worst_error(evaluate(oracle, Perturbed(profile, seed), case), expected)
        for seed in range(SAMPLES)
    ]
    return _round_up(MARGIN * max(float(np.finfo(PARAM_DTYPE[profile]).eps), *responses))


def float64_tolerance(
    oracle: Float64Oracle, case: Case, samples: int = SAMPLES, expected: Outputs | None = None
) -> float:
    """The same rule through the float64 oracle. It stops once the case is beyond its ceiling."""
    worst = float(np.finfo(PARAM_DTYPE[oracle.profile]).eps)
    margin = BFLOAT16_MARGIN if oracle.profile == "bfloat16" else MARGIN
    # A 16-bit parameter jumps, so there the margin goes into the errors, with either sign.
    gains = (MARGIN, -MARGIN) if case.param_dtype else (1,)
    try:
        with np.errstate(all="ignore"):
            expected = expected or oracle.expected(case)
            for seed, gain in itertools.product(range(samples), gains):
                error = worst_error(oracle.perturbed(case, seed, gain), expected)
                if not margin * error <= ceiling(oracle.profile):
                    return math.inf
                worst = max(worst, error)
    except (IllPosed, np.linalg.LinAlgError):
        return math.inf
    return _round_up(margin * worst)


def ceiling(profile: Profile) -> float:
    return BFLOAT16_LOOSEST if profile == "bfloat16" else LOOSEST


def _round_up(value: float) -> float:
    """To one digit."""
    power = math.floor(math.log10(value))
    return float(f"{math.ceil(value / 10.0**power)}e{power}")


# From drafts to vectors. Expected values come from the oracle alone.


class UnfitCase(ValueError):
    """A case is too ill-conditioned for any of its profiles."""


def make_vector(family: Family, draft: Draft) -> Vector:
    """The draft's first profile supplies u. Another is kept only if its u changes nothing."""
    case, reference = _warmed_up(family, draft), draft.profiles[0]
    ar = Arithmetic(reference)
    expected = expected_of(family, case, ar)
    found = {
        profile: tolerance(family.oracle, case, expected, profile)
        for profile in draft.profiles
        if profile == "float64" or _fits_float32(case)
    }
    tolerances = {
        profile: value
        for profile, value in found.items()
        if value <= LOOSEST
        if STATE_DTYPE[profile] == STATE_DTYPE[reference]
        or _is_unchanged(family, case, expected, ar, profile)
    }
    if not tolerances:
        raise UnfitCase(f"{case.id} is too ill-conditioned: its tolerances would be {found}")
    return Vector(
        case=case,
        about=draft.about,
        rules=sorted(ar.rules),
        tolerances=tolerances,
        expected=Array.of_outputs(expected),
    )


def expected_of(family: Family, case: Case, ar: Arithmetic) -> Outputs:
    return [
        {name: array for name, array in step.items() if not name.startswith(family.uncompared)}
        for step in evaluate(family.oracle, ar, case)
    ]


def _warmed_up(family: Family, draft: Draft) -> Case:
    case, steps = draft.case, draft.warm_up
    if not steps:
        return case
    early = msgspec.structs.replace(case, gradients=case.gradients[:steps])
    state = evaluate(family.oracle, Arithmetic(draft.profiles[0]), early)[-1]
    del state["update"]
    return msgspec.structs.replace(
        case,
        gradients=case.gradients[steps:],
        steps_taken=case.steps_taken + steps,
        state={name: Array.of(single(array)) for name, array in state.items()},
    )


def _fits_float32(case: Case) -> bool:
    arrays = [case.param, *case.gradients, *case.state.values(), *case.operands.values()]
    with np.errstate(over="ignore"):
        return all(
            np.array_equal(single(array.numpy()), array.numpy()) for array in arrays if array
        )


def _is_unchanged(
    family: Family, case: Case, expected: Outputs, reference: Arithmetic, profile: Profile
) -> bool:
    """Whether the profile's u gives the same exact outputs. It matters only through the rules."""
    quick = Perturbed(profile, 0)
    evaluate(family.oracle, quick, case)
    if not quick.rules | reference.rules:
        return True
    ar = Arithmetic(profile)
    error = worst_error(expected_of(family, case, ar), expected)
    return ar.rules == reference.rules and error <= 2**-52

"""From drafts to vectors. Expected values come from the oracle alone."""

import msgspec
import numpy as np

from shampoo_ref.conformance.checking.compare import worst_error
from shampoo_ref.conformance.family import Family
from shampoo_ref.conformance.generation.drafts import Draft, single
from shampoo_ref.conformance.generation.tolerances import LOOSEST, evaluate, tolerance
from shampoo_ref.conformance.model import STATE_DTYPE, Array, Case, Outputs, Profile, Vector
from shampoo_ref.conformance.oracle.arithmetic import Arithmetic, Perturbed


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

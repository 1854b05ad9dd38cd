"""The one rule for every tolerance: a multiple of the oracle's own response to rounding."""

import itertools
import math

import numpy as np

from shampoo_ref.conformance.checking.compare import worst_error
from shampoo_ref.conformance.model import PARAM_DTYPE, Case, Outputs, Profile
from shampoo_ref.conformance.oracle.arithmetic import Arithmetic, Perturbed
from shampoo_ref.conformance.oracle.float64 import Float64Oracle, IllPosed
from shampoo_ref.conformance.oracle.run import Oracle, run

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

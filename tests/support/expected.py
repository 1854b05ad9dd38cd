"""Expected values from the mpmath oracle, for inputs that a test makes up."""

import functools

import msgspec
import numpy as np

from shampoo_ref.conformance.family import load_family
from shampoo_ref.conformance.generation import tolerances
from shampoo_ref.conformance.generation.drafts import Drafter
from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.oracle.exact import Arithmetic
from tests.support.interfaces import function_name

RELATIVES = ("soap", "kl_shampoo", "muon")


def exact_total(algorithm, gradients, profile="float64", **options):
    """Where the steps take a zero parameter at lr 1, and the suite's tolerance for each step."""
    gradients = np.asarray(gradients, np.float64)
    drafter = Drafter(function_name(algorithm), 0, {"lr": 1.0} | options)
    draft = drafter.trajectory("", "", gradients=gradients, param=np.zeros(gradients.shape[1:]))
    return _evaluate(msgspec.json.encode(draft.case), profile)


@functools.cache
def _evaluate(encoded, profile):
    case = msgspec.json.decode(encoded, type=Case)
    oracle = load_family("relatives" if case.algorithm in RELATIVES else "shampoo").oracle
    steps = tolerances.evaluate(oracle, Arithmetic(profile), case)
    total = sum(step["update"] for step in steps)
    return total, len(steps) * tolerances.tolerance(oracle, case, steps, profile)

"""What can be said of failures that no known cause explains."""

import math
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from shampoo_ref.conformance.checking.compare import expected_outputs
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.port import Capabilities

NO_MATCH = "No known mistake gives this output."
_SLIGHT = 30  # Times the tolerance.
_COARSEST_ROUNDING = 0.02
_MOST = 0.9
_CHANCE = 0.05
_ROUNDINGS = {"float32 arithmetic": (1e-8, 2e-6), "TF32 or 16-bit products": (5e-5, 1e-2)}


def describe(
    failures: Sequence[Trial], trials: Sequence[Trial], claims: Capabilities
) -> tuple[str | None, str]:
    """A name if there is one, and a sentence or two. `trials` are all those of the algorithm."""
    if digits := printed_digits(trials):
        return (
            "TooFewDigits",
            f"Its outputs are right to the {digits} that it prints. Print 17 digits.",
        )
    if text := _less_accurate(failures, trials):
        return "LessAccurate", text
    typical = sorted(failures, key=lambda trial: trial.result.error or 0)[len(failures) // 2]
    found, expected = _worst_arrays(typical)
    length = math.hypot(*found) / (math.hypot(*expected) or math.nan)
    shape = f" Typically it is {length:.4g} times as long as expected" if length >= 0 else ""
    if length > 0:
        shape += f", at an angle of {math.degrees(math.acos(_cosine(found, expected))):.2g}°"
    shared = ", ".join(_shared_traits(failures, trials))
    text = NO_MATCH + shape + "." * bool(shape)
    text += f" Of the cases that ran, it fails {shared}." * bool(shared)
    result = typical.result
    if result.algorithm == "muon" and result.profile != "bfloat16" and (result.error or 0) < 0.1:
        text += ' If it iterates in bfloat16, claim only the profile "bfloat16".'
    return None, text


def printed_digits(trials: Sequence[Trial]) -> str:
    """How the port rounds its numbers for printing, if that accounts for every failure."""
    wrong = [trial for trial in trials if trial.is_wrong and trial.is_small]
    for digits, (style, unit) in (
        (d, kind) for d in range(2, 16) for kind in (("g", "digits"), ("f", "decimals"))
    ):
        if wrong and all(_is_rounded(trial, f".{digits}{style}", digits) for trial in wrong):
            return f"{digits} {unit}"
    return ""


def _is_rounded(trial: Trial, style: str, digits: int) -> bool:
    for answer, wanted in zip(trial.outputs or [], expected_outputs(trial.vector), strict=True):
        for name, array in wanted.items():
            if any(float(format(x, style)) != x for x in answer[name].ravel().tolist()):
                return False
            size = np.linalg.norm(array)
            step = 10.0**-digits * (10 * size if style.endswith("g") else math.sqrt(array.size))
            if np.linalg.norm(answer[name] - array) > step + trial.result.tolerance * (size or 1):
                return False
    return any(
        array.any() for step in trial.outputs or [] for array in step.values()
    ) or style.endswith("f")


def _less_accurate(failures: Sequence[Trial], trials: Sequence[Trial]) -> str:
    """Rounding is slight, or else it is small, touches nearly every case, and has no direction."""
    worst = max(trial.excess for trial in failures)
    if worst <= _SLIGHT and all(trial.result.profile != "bfloat16" for trial in failures):
        return (
            f"It may be merely less accurate: no error is over {math.ceil(worst)}× its tolerance."
        )
    profiles = {trial.result.profile for trial in failures}
    alike = [trial for trial in trials if trial.result.profile in profiles and trial.result.error]
    errors = sorted(trial.result.error or 0 for trial in failures)
    leaning = statistics.median(abs(_cosine(a - b, b)) for a, b in map(_worst_arrays, failures))
    if (
        len(failures) < _MOST * len(alike)
        or errors[int(_MOST * (len(errors) - 1))] > _COARSEST_ROUNDING
        or leaning > 0.6
    ):
        return ""
    typical = statistics.median(errors)
    like = [
        f", as from {name}" for name, (low, high) in _ROUNDINGS.items() if low <= typical <= high
    ]
    return (
        f"It is merely less accurate: its errors look like noise of {typical:.0e}{''.join(like)}."
    )


def _shared_traits(failures: Sequence[Trial], trials: Sequence[Trial]) -> Iterator[str]:
    passes = [trial for trial in trials if not trial.is_wrong]
    smallest = min(trial.size for trial in failures)
    below = [trial.size for trial in passes if trial.size < smallest]
    if smallest > 16 and below and (len(failures) > 1 or len(below) == len(passes)):
        yield f"only above size {max(below)}"
    if (first := min(trial.result.step or 1 for trial in failures)) > 1:
        yield f"only from step {first}"
    # The fewest traits that set the failures apart, without any that they could share by chance.
    common, rest = sorted(set.intersection(*map(_traits, failures))), list(map(_traits, passes))
    while common and rest:
        trait = min(common, key=lambda trait: sum(trait in traits for traits in rest))
        alike = [traits for traits in rest if trait in traits]
        share = (len(alike) + len(failures)) / (len(rest) + len(failures))
        if share ** len(failures) > _CHANCE:
            return
        yield f"only {trait}"
        rest = alike


def _traits(trial: Trial) -> set[str]:
    case = trial.vector.case
    traits = {
        f"in {trial.result.profile}",
        *(f"with {name}" for name in (*case.options, *case.features())),
    }
    traits |= {
        f"with {name}={value}" for name, value in case.options.items() if isinstance(value, str)
    }
    orders = {len(track.param.shape) for track in case.tracks()}
    return traits | {f"on arrays of order {order}" for order in orders}


def _worst_arrays(trial: Trial) -> tuple[Floats, Floats]:
    """Of the step with the largest error, scaled so that their norms are in range."""
    at = int(np.argmax(trial.result.errors))
    answer, wanted = (trial.outputs or [])[at], expected_outputs(trial.vector)[at]
    found, expected = (
        np.concatenate([of[name] for name in wanted], axis=None) for of in (answer, wanted)
    )
    scale = max(np.abs(found).max(), np.abs(expected).max()) or 1
    return found / scale, expected / scale


def _cosine(a: Floats, b: Floats) -> float:
    return float(np.clip(a @ b / ((np.linalg.norm(a) * np.linalg.norm(b)) or 1), -1, 1))

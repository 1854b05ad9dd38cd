"""What can be said of failures that no known cause explains."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shampoo_ref.conformance.checking.results import expected_outputs, relative_error
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.model import FEATURES, Floats
from shampoo_ref.conformance.ports.plain import frobenius

NO_MATCH = "No known mistake gives this output."
_BFLOAT16_HINT = ' If it iterates in bfloat16, claim only the profile "bfloat16".'
_BFLOAT16_ERRORS = (2e-3, 0.1)
_SLIGHT = 30  # Times the tolerance.
_COARSEST_ROUNDING = 0.02
_MOST = 0.9
_STYLES = {"g": "digits", "f": "decimals"}
_USUAL_ENTRIES = (0.02, 30)  # Sizes in this range follow from a case's shape, and are no cause.
_CHANCE = 0.05
_ROUNDINGS = {"float32 arithmetic": (1e-8, 2e-6), "TF32 or 16-bit products": (5e-5, 1e-2)}


def describe(failures: Sequence[Trial], trials: Sequence[Trial]) -> tuple[str | None, str]:
    """A name if there is one, and a sentence or two. `trials` are all those of the algorithm."""
    if digits := printed_digits(trials):
        return (
            "TooFewDigits",
            f"Its outputs are right to the {digits} that it prints. Print 17 digits.",
        )
    hint = _BFLOAT16_HINT if _may_iterate_in_bfloat16(failures, trials) else ""
    if text := _less_accurate(failures, trials):
        return "LessAccurate", text + hint
    typical = sorted(failures, key=lambda trial: trial.result.error or 0)[len(failures) // 2]
    found, expected = _worst_arrays(typical)
    length = math.hypot(*found) / (math.hypot(*expected) or math.nan)
    shape = f" Typically it is {length:.4g} times as long as expected" if length >= 0 else ""
    if length > 0:
        shape += f", at an angle of {math.degrees(math.acos(_cosine(found, expected))):.2g}°"
    shared = ", ".join(_shared_traits(failures, trials))
    text = f"{NO_MATCH}{shape}." if shape else NO_MATCH
    text += f" The simplest failing case has {_settings(min(failures, key=_complexity))}."
    if shared:
        text += f" Of the cases that ran, it fails {shared}."
    return None, text + hint


def _complexity(trial: Trial) -> tuple[int, float]:
    case = trial.vector.case
    return len(case.options) + len(case.features()), trial.cost


def _settings(trial: Trial) -> str:
    case = trial.vector.case
    shapes = [f"blocks shaped {tuple(shape)}" for shape in list(trial.shapes)[:1]]
    options = [f"{name}={value}" for name, value in case.options.items()]
    return ", ".join([*shapes, *options, *case.features()])


def printed_digits(trials: Sequence[Trial]) -> str:
    """How the port rounds its numbers for printing, if that accounts for every failure."""
    wrong = [trial for trial in trials if trial.is_wrong and trial.is_small]
    small = [trial for trial in trials if trial.is_small]
    for digits, (letter, unit) in itertools.product(range(2, 16), _STYLES.items()):
        style = f".{digits}{letter}"
        is_explained = wrong and all(_is_rounded(trial, style, digits) for trial in wrong)
        if is_explained and all(_is_printed_as(trial, style) for trial in small):
            return f"{digits} {unit}"
    return ""


def _is_printed_as(trial: Trial, style: str) -> bool:
    arrays = [array for answer in trial.outputs or [] for array in answer.values()]
    return all(float(format(x, style)) == x for array in arrays for x in array.ravel().tolist())


def _is_rounded(trial: Trial, style: str, digits: int) -> bool:
    if not _is_printed_as(trial, style):
        return False
    for answer, wanted in zip(trial.outputs or [], expected_outputs(trial.vector), strict=True):
        for name, array in wanted.items():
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


def _may_iterate_in_bfloat16(failures: Sequence[Trial], trials: Sequence[Trial]) -> bool:
    """Such a Muon fails nearly every case that iterates in a wider profile, by a few percent."""
    iterating = [
        trial
        for trial in trials
        if trial.result.algorithm == "muon" and trial.result.profile != "bfloat16"
        if not trial.vector.case.options.get("diagonal")
        if trial.vector.case.options.get("iterations") != "exact"
    ]
    errors = [trial.result.error or 0 for trial in failures if trial in iterating]
    low, high = _BFLOAT16_ERRORS
    return len(errors) > _MOST * len(iterating) and low < statistics.median(errors) < high


def _shared_traits(failures: Sequence[Trial], trials: Sequence[Trial]) -> Iterator[str]:
    """The fewest traits that set the failures apart, but none that they could share by chance."""
    rest = [trial for trial in trials if not trial.is_wrong]
    traits = {id(trial): _traits(trial) for trial in trials}
    # For each trait that the failures share, the passes that have it too.
    common = sorted(set.intersection(*(traits[id(trial)] for trial in failures)))
    sharing = {trait: {each for each in rest if trait in traits[id(each)]} for trait in common}
    sharing |= dict(_limits(failures, rest))
    if (first := min(trial.result.step or 1 for trial in failures)) > 1:
        yield f"only from step {first}"
        rest = [trial for trial in rest if trial.steps + trial.vector.case.steps_taken >= first]
    # A feature takes code of its own, so it is a likelier cause than whatever else a case has.
    for trait in (f"with {feature}" for feature in (*FEATURES[1:], "16-bit parameters")):
        if trait in sharing and (alike := [t for t in rest if t in sharing[trait]]) != rest:
            yield f"only {trait}"
            rest = alike
    while sharing and rest and len(failures) > 1:
        trait = min(sharing, key=lambda trait: len(sharing[trait].intersection(rest)))
        alike = [trial for trial in rest if trial in sharing[trait]]
        share = (len(alike) + len(failures)) / (len(rest) + len(failures))
        if share ** len(failures) > _CHANCE or len(alike) > _MOST * len(rest):
            return
        yield f"only {trait}"
        rest = alike


def _limits(failures: Sequence[Trial], passes: Sequence[Trial]) -> Iterator[tuple[str, set[Trial]]]:
    """For each measure, the limit that every failure is beyond, and the passes that are too."""
    measures: list[tuple[str, int, Callable[[Trial], float]]] = [
        ("above size {:,}", 1, lambda trial: trial.size),
        ("on blocks of over {:,} entries", 1, lambda trial: trial.entries),
        ("with more than {:,} parameters", 1, lambda trial: len(trial.vector.case.tracks())),
        ("with gradients whose entries are below {:.1g}", -1, lambda t: min(_gradient_sizes(t))),
        ("with gradients whose entries are above {:.1g}", 1, lambda t: max(_gradient_sizes(t))),
    ]
    for wording, sign, measure in measures:
        nearest = min(sign * measure(trial) for trial in failures)
        values = {trial: sign * measure(trial) for trial in passes}
        within = [value for value in values.values() if value < nearest]
        is_usual = "gradients" in wording and _USUAL_ENTRIES[0] < abs(nearest) < _USUAL_ENTRIES[1]
        if within and not is_usual:
            beyond = {trial for trial in passes if values[trial] >= nearest}
            yield wording.format(sign * max(within)), beyond


def _gradient_sizes(trial: Trial) -> list[float]:
    """The typical entry of each gradient that is not zero."""
    tracks = trial.vector.case.tracks()
    arrays = [grad.numpy() for track in tracks for grad in track.gradients if grad]
    sizes = [frobenius(array) / math.sqrt(array.size) for array in arrays if array.size]
    return [size for size in sizes if 0 < size < math.inf] or [1.0]


def _traits(trial: Trial) -> set[str]:
    case = trial.vector.case
    traits = {f"in {trial.result.profile}"}
    traits |= {f"with {name}" for name in (*case.options, *case.features())}
    traits |= {f"with {name}={x}" for name, x in case.options.items() if isinstance(x, str)}
    if case.param_dtype:
        traits.add("with 16-bit parameters")
    for track in case.tracks():
        if trial.is_wrong and case.parameters and track.name != trial.result.quantity:
            continue
        shape = track.param.shape
        traits.add(f"on arrays of order {len(shape)}")
        traits |= {"on arrays with three or more axes"} if len(shape) > 2 else set()
        if any(0 in grad.data for grad in track.gradients if grad):
            traits.add("with gradients that hold zeros")
    for shape in trial.shapes:
        if case.algorithm == "muon":  # It folds any array into a matrix.
            shape = (1, *shape) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))
        if len(shape) == 2:
            form = "tall" if shape[0] > shape[1] else "wide" if shape[0] < shape[1] else "square"
            traits.add(f"on {form} matrices")
    return traits


def _worst_arrays(trial: Trial) -> tuple[Floats, Floats]:
    """Of the step and quantity with the largest error, scaled to keep their norms in range."""
    at = int(np.argmax(trial.result.errors))
    answer, wanted = (trial.outputs or [])[at], expected_outputs(trial.vector)[at]
    name = max(wanted, key=lambda name: relative_error(answer[name], wanted[name]))
    found, expected = answer[name].ravel(), wanted[name].ravel()
    scale = max(np.abs(found).max(), np.abs(expected).max()) or 1
    return found / scale, expected / scale


def _cosine(a: Floats, b: Floats) -> float:
    return float(np.clip(a @ b / ((np.linalg.norm(a) * np.linalg.norm(b)) or 1), -1, 1))

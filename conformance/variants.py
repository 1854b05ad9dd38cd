"""Check that a variant keeps the stages' contract, and takes the same steps on every backend."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shampoo_ref.algorithms.declarations import without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Array, Shape
from shampoo_ref.conformance.checking import audit, tracing
from shampoo_ref.conformance.checking.tracing import History, Inputs
from shampoo_ref.runtime.stages import blame
from shampoo_ref.runtime.state import template

SHAPES = ((4,), (5, 3), (3, 2, 4))

# A backend may differ from NumPy by this many times what rounding the gradients does.
_MARGIN = 100
_NUDGE = 4 * np.finfo(np.float64).eps
_AS_GOOD_AS_ZERO = 1e-6
_TOLERANCES = (1e-11, 0.1)  # The least, and the most that still means something.


class Agreement(NamedTuple):
    """Each backend's largest relative error in an update, and the reason for each omission."""

    errors: dict[str, float]
    skipped: dict[str, str]


def check_variant(
    method: Method,
    shapes: Sequence[Shape] = SHAPES,
    steps: int = 12,
    backends: Sequence[str] | None = None,
) -> Agreement:
    """Run `method` on seeded blocks of each shape, or raise a `StageError` that names the stage.

    NumPy is the reference. `backends` are among "strict", "torch", "jax" and "cupy", and by default
    all that are installed. Agreement is judged in float64.
    """
    if not isinstance(method, Method):
        raise TypeError(f"expected a method with its options, such as Muon(); got {method!r}")
    if steps < 1 or not shapes:
        raise ValueError("a check needs at least one step and one shape")
    if not all(isinstance(shape, tuple | list) for shape in shapes):
        raise TypeError(f"shapes must be a list of shapes, such as [(3, 2)]; got {shapes!r}")
    method = method.with_traced({"log_metrics": False})
    checked = method.with_traced({"is_built_in": False})  # So each stage is held to its contract.
    runners, skipped = tracing.runners(backends)
    errors: dict[str, float] = {}
    accepted = []
    for shape in shapes:
        inputs = Inputs.seeded(tuple(shape) or (1,), steps)
        try:
            found = _check_shape(checked, inputs, runners)
        except ValueError as refusal:
            skipped[f"shape {shape}"] = str(refusal)
        else:
            accepted.append(inputs)
            errors = {name: max(error, errors.get(name, 0)) for name, error in found.items()}
    if all(f"shape {shape}" in skipped for shape in shapes):
        raise ValueError(f"every shape was refused: {skipped[f'shape {shapes[0]}']}")
    audit.require_every_entry_used(method, accepted)
    audit.warn_of_idle_overrides(method, accepted)
    return Agreement(errors, skipped)


def _check_shape(
    method: Method, inputs: Inputs, runners: dict[str, tracing.Runner]
) -> dict[str, float]:
    reference = tracing.on_numpy(method, inputs)
    _require_finite(method, inputs, reference)
    again = tracing.on_numpy(method, inputs)
    if _largest_error(reference, again):
        stage, where = _first_difference(reference, again, 0)
        raise blame(
            method,
            stage,
            f"gives another result when it is run again: {where}. A random generator, or any state "
            "outside the entries, would freeze under jit and be lost on a resume. Draw with "
            "step.normal",
        )
    # This finds a dtype that a stage has fixed, and a wrong call of `step.log`.
    tracing.on_numpy(method.with_traced({"log_metrics": True}), inputs.as_float32())
    tolerance = _tolerance(method, inputs, reference)

    def compare(expected: History, found: History, problem: str) -> float:
        error = _largest_error(expected, found)
        if not error <= tolerance:
            stage, where = _first_difference(expected, found, tolerance)
            allowed = f"Updates of blocks shaped {inputs.shape} may differ by {tolerance:.0e}"
            raise blame(method, stage, f"{problem}: {where}. {allowed}")
        return error

    if any(array.dtype == np.float16 for array in template(method, inputs.shape).values()):
        runners = without(runners, "strict")  # The Array API has no float16.
    first_block = [
        {stage: {name: array[:1] for name, array in of.items()} for stage, of in trace.items()}
        for trace in reference
    ]
    compare(first_block, tracing.on_numpy(method, inputs.first_block()), "mixes the blocks")
    return {
        name: compare(reference, run(method, inputs), f"disagrees between numpy and {name}")
        for name, run in runners.items()
    }


def _require_finite(method: Method, inputs: Inputs, run: History) -> None:
    for k, _, name, array in _entries(run):
        if name in ("direction", "update") and not np.isfinite(array).all():
            sources = (e for e in _entries(run) if e[0] == k and not np.isfinite(e[3]).all())
            _, stage, source, _ = next(sources)
            problem = f"made {source!r} NaN or inf on step {k}, for blocks shaped {inputs.shape}"
            raise blame(method, stage, problem)


def _tolerance(method: Method, inputs: Inputs, reference: History) -> float:
    """It follows the conditioning, which is measured by moving the gradients' last bits."""
    least, most = _TOLERANCES
    nudged = [tracing.on_numpy(method, inputs.nudged(_NUDGE, seed)) for seed in (1, 2, 3)]
    worst = max(nudged, key=lambda run: _largest_error(reference, run))
    tolerance = _MARGIN * _largest_error(reference, worst)
    if not tolerance <= most:
        stage, where = _first_difference(reference, worst, most / _MARGIN)
        raise blame(
            method,
            stage,
            f"follows rounding noise on blocks shaped {inputs.shape}: when the gradients' last "
            f"bits change, {where}. If it takes a factor's eigenvectors, use variants.eigenbasis, "
            "and treat what is below variants.noise_floor as zero. Otherwise a larger eps may help",
        )
    return max(tolerance, least)


def _largest_error(expected: History, found: History) -> float:
    """Only updates count, since entries such as eigenvectors may rightly differ.

    One that is zero but for rounding is measured against the size of the others.
    """
    pairs = [
        (array, found[k - 1][stage][name])
        for k, stage, name, array in _entries(expected)
        if name == "update"
    ]
    usual = float(np.mean([np.linalg.norm(array) for array, _ in pairs]))
    errors = []
    for array, other in pairs:
        is_zero = np.linalg.norm(array) <= _AS_GOOD_AS_ZERO * usual
        errors.append(_error(array, other, usual if is_zero else 0))
    return float(np.max(errors))


def _first_difference(expected: History, found: History, tolerance: float) -> tuple[str, str]:
    """The earliest entry that differs, passing over those that differ only in signs."""
    for k, stage, name, array in _entries(expected):
        other = found[k - 1].get(stage, {}).get(name)
        if other is None or other.shape != array.shape:
            continue
        signed = name in ("direction", "update")
        error = _error(array, other) if signed else _error(np.abs(array), np.abs(other))
        if not error <= tolerance:
            return stage, f"{name!r} differs by {error:.1e} on step {k}"
    return "update", "the updates differ"


def _entries(run: History) -> Iterator[tuple[int, str, str, Array]]:
    for k, trace in enumerate(run, start=1):
        for stage, entries in trace.items():
            yield from ((k, stage, name, array) for name, array in entries.items())


def _error(expected: Array, found: Array, least_norm: float = 0) -> float:
    difference = float(np.linalg.norm(found - expected))
    if difference == 0:
        return 0
    return difference / float(max(np.linalg.norm(expected), np.linalg.norm(found), least_norm))

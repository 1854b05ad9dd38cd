"""How a port's outputs are measured against the expected ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shampoo_ref.conformance.model import Floats, Outputs, Vector
from shampoo_ref.conformance.port import PortError
from shampoo_ref.conformance.ports.plain import frobenius


def relative_error(got: Floats, expected: Floats) -> float:
    """‖got − expected‖_F / ‖expected‖_F, or just ‖got‖_F where zero is expected."""
    with np.errstate(all="ignore"):
        difference = np.subtract(got, expected, dtype=np.float64)
        return frobenius(difference) / (frobenius(np.asarray(expected)) or 1)


def expected_outputs(vector: Vector) -> Outputs:
    """Within a step, the update comes last: the state that feeds it locates a fault better."""
    return [
        {name: step[name].numpy() for name in sorted(step, key=lambda name: name == "update")}
        for step in vector.expected
    ]


def conforming(got: Sequence[Mapping[str, Any]], expected: Outputs, first_step: int) -> Outputs:
    """The expected quantities of `got`. Raise `PortError` if they cannot be compared."""
    if len(got) != len(expected):
        raise PortError(f"it answered {len(got)} steps; expected {len(expected)}")
    return [
        {name: _quantity(answer, name, array.shape, step) for name, array in wanted.items()}
        for step, (answer, wanted) in enumerate(zip(got, expected, strict=True), first_step)
    ]


def errors(got: Outputs, expected: Outputs) -> list[dict[str, float]]:
    return [
        {name: relative_error(answer[name], array) for name, array in wanted.items()}
        for answer, wanted in zip(got, expected, strict=True)
    ]


def worst_error(got: Outputs, expected: Outputs) -> float:
    return max(max(step.values()) for step in errors(got, expected))


def _quantity(answer: Mapping[str, Any], name: str, shape: tuple[int, ...], step: int) -> Floats:
    if name not in answer:
        raise PortError(f"step {step} has no {name}")
    array = np.asarray(answer[name])
    if array.dtype.kind not in "fiu":
        raise PortError(f"the {name} of step {step} holds {array.dtype}; expected real numbers")
    if array.shape != shape:
        hint = ". It is transposed" * (array.shape == shape[::-1])
        raise PortError(
            f"the {name} of step {step} has shape {array.shape}; expected {shape}" + hint
        )
    if not np.isfinite(array).all():
        raise PortError(f"the {name} of step {step} holds NaN or inf")
    return array.astype(np.float64)

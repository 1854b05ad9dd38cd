"""The options of the composite step, and the combinations of them that are refused."""

import dataclasses
import math
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import COUNT, NON_NEGATIVE, NONE, Rule, option
from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend import Shape

type Bound = Any  # A number, or an array that broadcasts to the parameter's shape.

PENALTIES = ("l1", "l2_norm", "squared_l2")
_CONSTRAINTS = ("radius", "lower", "upper")


def _amount(doc: str) -> float | None:
    return option(None, NON_NEGATIVE | NONE, doc, traceable=True, saved=False)


def _bounds_except(excluded: float) -> Rule:
    def accepts(value: Any) -> bool:
        try:
            array = np.asarray(value)
        except ValueError:  # It is ragged.
            return False
        return array.dtype.kind in "if" and not np.any(np.isnan(array) | (array == excluded))

    return NONE | Rule(f"a number or an array of numbers, none of them NaN or {excluded}", accepts)


_LOWER, _UPPER = _bounds_except(math.inf), _bounds_except(-math.inf)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompositeOptions(Method):
    """At most one penalty and one constraint, each on every array separately.

    The state does not depend on them, so they may change between steps.
    """

    l1: float | None = _amount("The weight of the penalty ‖x‖₁, which gives exact zeros.")
    l2_norm: float | None = _amount("The weight of the penalty ‖x‖₂, which can zero an array.")
    squared_l2: float | None = _amount("The weight of the penalty ½‖x‖₂².")
    radius: float | None = _amount("Keep each array in the ball ‖x‖₂ ≤ radius.")
    lower: Bound = option(
        None, _LOWER, "The least value of each entry.", traceable=True, saved=False
    )
    upper: Bound = option(
        None, _UPPER, "The greatest value of each entry.", traceable=True, saved=False
    )
    max_iterations: int = option(
        100,
        COUNT,
        "The cap on each loop of the composite step's solver. A step that it cuts short is "
        "refused, as for a NaN.",
        saved=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_combination()
        if self.lower is not None and self.upper is not None:
            self._check_box()

    def given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @property
    def is_composite(self) -> bool:
        return bool(self.given(*PENALTIES, *_CONSTRAINTS))

    @property
    def needs_params(self) -> bool:
        return self.is_composite or super().needs_params

    def check_combination(self) -> None:
        penalties, box = self.given(*PENALTIES), self.given("lower", "upper")
        coupled, cutting = self.given("radius", "l2_norm"), self.given("block_size", "merge")
        if len(penalties) > 1:
            raise ValueError(f"give only one penalty; got {' and '.join(penalties)}")
        if self.radius is not None and box:
            raise ValueError(f"give a ball or a box, not both; got radius and {' and '.join(box)}")
        if self.block_size is not None and coupled:
            raise ValueError(
                f"{coupled[0]} concerns a whole array's norm, but block_size makes its blocks "
                "independent. Drop one of the two"
            )
        for name in self.given("lower", "upper"):
            if cutting and _shape(getattr(self, name)):
                raise ValueError(f"with {cutting[0]}, {name} must be one number, not an array")

    def check_bounds_fit(self, shape: Shape) -> None:
        for name in self.given("lower", "upper"):
            given = _shape(getattr(self, name))
            lengths = zip(reversed(given), reversed(shape), strict=False)
            if len(given) > len(shape) or any(have not in (1, need) for have, need in lengths):
                raise ValueError(f"{name} has shape {given}, which does not broadcast to {shape}")

    def _check_box(self) -> None:
        try:
            lower, upper = np.broadcast_arrays(self.lower, self.upper)
        except ValueError:
            raise ValueError(
                f"lower has shape {_shape(self.lower)} and upper has shape {_shape(self.upper)}, "
                "which do not broadcast together"
            ) from None
        if np.any(lower > upper):
            at = tuple(np.argwhere(lower > upper)[0].tolist())
            raise ValueError(
                f"the box is empty: lower is {lower[at]} and upper is {upper[at]}"
                + (f" at index {at}" if at else "")
            )


def _shape(bound: Bound) -> Shape:
    """`np.shape`, also for a sequence of traced numbers."""
    if isinstance(bound, tuple | list):
        return (len(bound), *_shape(bound[0])) if bound else (0,)
    return tuple(getattr(bound, "shape", ()))

"""Cases and vectors. The JSON files, and their schema, follow from these types."""

import math
from typing import Annotated, Any, Final, Literal, Self, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

FORMAT_VERSION: Final = 1

Tier = Literal["primitive", "step", "trajectory"]
Profile = Literal["float64", "mixed", "float32"]
Rule = Literal["ridge_rule", "raised_ridge_rule", "rank_rule", "quiet_rule", "norm_floor_rule"]
TIERS: tuple[Tier, ...] = get_args(Tier)
PROFILES: tuple[Profile, ...] = get_args(Profile)
RULES: tuple[Rule, ...] = get_args(Rule)

PARAM_DTYPE: dict[Profile, str] = {"float64": "float64", "mixed": "float32", "float32": "float32"}
STATE_DTYPE: dict[Profile, str] = {"float64": "float64", "mixed": "float64", "float32": "float32"}

Option = bool | int | float | str | list[float]
Floats = NDArray[Any]
# For each step, its quantities by name.
Outputs = list[dict[str, Floats]]


class Array(msgspec.Struct, frozen=True):
    """An array's entries in row-major order. A scalar has shape [] and one entry."""

    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data: list[float]

    def __post_init__(self) -> None:
        if len(self.data) != math.prod(self.shape):
            raise ValueError(f"shape {list(self.shape)} does not hold {len(self.data)} entries")

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        array = np.asarray(values, dtype=np.float64)
        return cls(array.shape, array.ravel().tolist())

    def numpy(self, dtype: DTypeLike = np.float64) -> Floats:
        """A new array."""
        return np.array(self.data, dtype=dtype).reshape(self.shape)


class Case(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a port is told. An option that is not listed has the specification's default.

    A trajectory starts from `param` with no state, and takes one step for each of `gradients`.
    Each step's output is its "update": the new parameter minus the old.

    A step case has one gradient and one block. It starts from `state`, after `steps_taken` steps.
    Its output is the "update", and each entry of the new state.

    A primitive has `operands`, and its one output is the "result":
    gram_update(factor, gradient; axis, keep, weight), inverse_root(factor; exponent, eps) and
    mode_product(tensor, matrix; axis). A factor or matrix with one axis is a diagonal.
    """

    id: str
    tier: Tier
    algorithm: str
    options: dict[str, Option]
    param: Array | None = None
    gradients: list[Array] = []
    steps_taken: int = 0
    state: dict[str, Array] = {}
    operands: dict[str, Array] = {}

    def start(self, dtype: DTypeLike = np.float64) -> Floats:
        """The parameter before the first step, as a new array."""
        if self.param is None:
            raise ValueError(f"{self.id} is a primitive, which has no parameter")
        return self.param.numpy(dtype)


class Vector(msgspec.Struct, frozen=True, kw_only=True):
    """A case, and the oracle's outputs for each of its steps.

    An output passes if ‖output − expected‖_F ≤ tolerance·‖expected‖_F. The case belongs to the
    profiles in `tolerances`: float64 (parameters and state), mixed (float32 parameters, float64
    state) and float32 (both). `rules` lists the floating-point rules that affect the outputs.
    """

    case: Case
    about: str
    rules: list[Rule]
    tolerances: dict[Profile, float]
    expected: list[dict[str, Array]]


class VectorFile(msgspec.Struct, frozen=True, kw_only=True):
    """One family's vectors."""

    version: Literal[1]
    family: str
    credit: str
    vectors: list[Vector]

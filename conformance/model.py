"""Cases and vectors. The JSON files, and their schema, follow from these types."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Tier = Literal["primitive", "step", "trajectory"]
Profile = Literal["float64", "mixed", "float32", "bfloat16"]
Feature = Literal[
    "several_parameters",
    "own_options",
    "schedules",
    "missing_gradients",
    "mixed_shapes",
    "resume",
    "refresh_schedules",
    "bfloat16_parameters",
    "float16_parameters",
]
NarrowDtype = Literal["bfloat16", "float16"]
Rule = Literal["ridge_rule", "raised_ridge_rule", "rank_rule", "quiet_rule", "norm_floor_rule"]
TIERS: tuple[Tier, ...] = get_args(Tier)
ALL_PROFILES: tuple[Profile, ...] = get_args(Profile)
PROFILES = ALL_PROFILES[:3]  # Those of every algorithm. Only Muon has bfloat16.
FEATURES: tuple[Feature, ...] = get_args(Feature)
DEFAULT_FEATURES = FEATURES[:4]  # A port gets any other only if it names it.
RULES: tuple[Rule, ...] = get_args(Rule)

PARAM_DTYPE: dict[Profile, str] = dict.fromkeys(ALL_PROFILES, "float32") | {"float64": "float64"}
STATE_DTYPE: dict[Profile, str] = PARAM_DTYPE | {"mixed": "float64"}

Option = bool | int | float | str | list[int | float | list[int | float] | None] | None
Conventions = dict[str, bool | int | float | str | dict[str, Option]]
Precision = Literal["float32", "float16", "bfloat16"]
Floats = NDArray[Any]
# For each step, its quantities by name.
Outputs = list[dict[str, Floats]]

if TYPE_CHECKING:
    Length = int
else:  # A language whose only numbers are floats writes 2 as 2.0.
    Length = Annotated[float, msgspec.Meta(ge=0, multiple_of=1)]


class Array(msgspec.Struct, frozen=True):
    """An array's entries in row-major order. A scalar has shape [] and one entry.

    JSON has no number for NaN or inf, which only a gradient of protocol 2 can hold.
    """

    shape: tuple[Length, ...]
    data: list[float | Literal["nan", "inf", "-inf"]]

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "shape", tuple(map(int, self.shape)))
        if len(self.data) != math.prod(self.shape):
            raise ValueError(f"shape {list(self.shape)} does not hold {len(self.data)} entries")

    @classmethod
    def of(cls, values: ArrayLike) -> Self:
        array = np.asarray(values, dtype=np.float64)
        data: list[Any] = array.ravel().tolist()
        if not np.isfinite(array).all():
            data = [x if math.isfinite(x) else str(x) for x in data]
        return cls(array.shape, data)

    @classmethod
    def of_outputs(cls, outputs: Outputs) -> list[dict[str, Self]]:
        return [{name: cls.of(array) for name, array in step.items()} for step in outputs]

    def numpy(self, dtype: DTypeLike = np.float64) -> Floats:
        """A new array."""
        return np.array(self.data, dtype=dtype).reshape(self.shape)


def narrowed(values: Floats, dtype: NarrowDtype) -> Floats:
    """Rounded to 16 bits, with ties to even, and held in float64. NumPy has no bfloat16."""
    if dtype == "float16":
        return np.asarray(values, np.float16).astype(np.float64)
    mantissas, exponents = np.frexp(np.asarray(values, np.float64))
    return np.asarray(np.ldexp(np.round(mantissas * 2**8) / 2**8, exponents))


class Parameter(msgspec.Struct, frozen=True, kw_only=True):
    """One of several parameters. Its `options` replace the case's. A missing gradient is null."""

    name: str
    param: Array
    gradients: list[Array | None]
    options: dict[str, Option] = {}


class Case(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a port is told. An option that is not listed has the specification's default.

    A trajectory starts from `param` with no state, and takes one step for each of `gradients`.
    Each step's output is its "update": the new parameter minus the old.

    In protocol 2, a trajectory may have `parameters` instead. Each step's output then has each
    one's update, under its name. `schedule` gives some options a value for each step. After each
    step in `resume_after`, the state is saved, and a new optimizer loads it. `param_dtype` replaces
    the profile's dtype for parameters and gradients.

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
    parameters: list[Parameter] = []
    schedule: dict[str, list[Option]] = {}
    resume_after: list[int] = []
    param_dtype: NarrowDtype | None = None

    def tracks(self) -> list[Parameter]:
        """The parameters in either form, each named as its output is."""
        if self.param is None:
            return self.parameters
        return [Parameter(name="update", param=self.param, gradients=list(self.gradients))]

    def scheduled(self, step: int) -> dict[str, Option]:
        """The scheduled options' values, with steps counted from 0."""
        return {name: values[step] for name, values in self.schedule.items()}

    def features(self) -> list[Feature]:
        has = {
            "several_parameters": len(self.parameters) > 1,
            "own_options": any(each.options for each in self.parameters),
            "schedules": bool(self.schedule),
            "missing_gradients": any(None in each.gradients for each in self.parameters),
            "mixed_shapes": len({each.param.shape for each in self.parameters}) > 1,
            "resume": bool(self.resume_after),
            "refresh_schedules": isinstance(self.options.get("refresh_every"), list),
            "bfloat16_parameters": self.param_dtype == "bfloat16",
            "float16_parameters": self.param_dtype == "float16",
        }
        return [feature for feature in FEATURES if has[feature]]

    def stored(self, values: Floats, profile: Profile) -> Floats:
        """As a parameter holds them. 16-bit numbers come in the profile's dtype."""
        rounded = narrowed(values, self.param_dtype) if self.param_dtype else values
        return np.array(rounded, PARAM_DTYPE[profile])

    def start(self, dtype: DTypeLike = np.float64) -> Floats:
        """The parameter before the first step, as a new array."""
        if self.param is None:
            raise ValueError(f"{self.id} has no single parameter")
        return self.param.numpy(dtype)


class Reach(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What fresh probes have confirmed: these shapes, for up to this many steps."""

    shapes: list[tuple[int, ...]] = []
    steps: int = 0
    tolerance: float = 0.0


class Description(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What an optimizer computes at one choice of its settings.

    `precision` is the narrowest dtype in its step. `reach` is empty if it was not confirmed.
    """

    version: Literal[1] = 1
    algorithm: str
    options: dict[str, Option] = {}
    conventions: Conventions = {}
    mistakes: list[str] = []
    precision: Precision = "float32"
    reach: Reach = Reach()


class Vector(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A case, and the oracle's outputs for each of its steps.

    An output passes if ‖output − expected‖_F ≤ tolerance·‖expected‖_F. The case belongs to the
    profiles in `tolerances`: float64 (parameters and state), mixed (float32 parameters, float64
    state), float32 (both) and bfloat16 (float32, with Muon's iteration in bfloat16). `rules` lists
    the rules that affect the outputs, and `conventions` those that they follow. The outputs of a
    vector with `like` are those of that description, whatever a port claims or declares.
    """

    case: Case
    about: str
    rules: list[Rule]
    tolerances: dict[Profile, float]
    expected: list[dict[str, Array]]
    conventions: Conventions = {}
    like: Description | None = None


class VectorFile(msgspec.Struct, frozen=True, kw_only=True):
    """One family's vectors.

    Version 2 adds `parameters`, `conventions` and bfloat16. Version 3 adds `like`, and conventions
    that are neither flags nor numbers. Version 4 adds the features that a port must name.
    """

    version: Literal[1, 2, 3, 4]
    family: str
    credit: str
    vectors: list[Vector]

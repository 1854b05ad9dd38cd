"""The interface of an algorithm: its options, and the stages of its step on a stack of blocks."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

from shampoo_ref.algorithms.declarations import (
    COUNT,
    FLAG,
    NON_NEGATIVE,
    NONE,
    Options,
    Rule,
    one_of,
    option,
    sequence_of,
)
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries, Shape

# The options that say how a parameter is cut into blocks. No stage reads them.
LAYOUT = ("batch_axes", "merge", "block_size")
_SCHEDULED = {"lr", "betas"}
_INTEGER = Rule("an integer", lambda value: type(value) is int)
_CUTS = Rule("a length, None or a sequence of lengths", (COUNT | NONE | sequence_of(COUNT)).accepts)


class Cost(NamedTuple):
    """One block's arithmetic, roughly."""

    products: float  # The flops of every step.
    decomposed: Shape = ()  # The sizes of the matrices that a refresh decomposes.


@dataclasses.dataclass(frozen=True)
class Method(Options):
    """An algorithm: options as fields, stages as methods. A variant overrides a stage.

    A stage takes the `Step` and the entries so far, and returns the entries that it sets. Those
    that `init` declared are kept for the next step. Any other is scratch for later stages.
    """

    lr: float = option(1e-3, NON_NEGATIVE, "The learning rate η.", traceable=True, saved=False)
    _: dataclasses.KW_ONLY
    weight_decay: float = option(
        0.0, NON_NEGATIVE, "Decoupled decay λ: X ← (1−λη)X − ηU.", traceable=True, saved=False
    )
    batch_axes: tuple[int, ...] | None = option(
        None,
        sequence_of(_INTEGER) | NONE,
        "The axes that count independent arrays, such as experts or scanned layers. Each array "
        "steps as it would alone, and the other options see the remaining axes.",
    )
    block_size: int | tuple[int | tuple[int, ...] | None, ...] | None = option(
        None,
        COUNT | NONE | sequence_of(_CUTS),
        "Cut each axis into independent pieces of at most this length, the remainder last. With "
        "one entry for each axis, None leaves it whole, and a sequence gives its pieces' lengths.",
    )
    merge: int | Literal["first", "last"] | None = option(
        None,
        COUNT | one_of("first", "last", None),
        "Before blocking, merge neighbouring axes up to this length, or fold a tensor to a matrix "
        "of its first or last axis against the rest.",
    )
    state_dtype: Literal["float64", "float32"] = option(
        "float64",
        one_of("float64", "float32"),
        "The precision of the state and of the whole step. float32 is faster, but not exact.",
    )
    state_device: Any = option(
        None,
        Rule("a device of the library, or None", lambda _: True),
        'Where the state is kept and the step is computed, such as "cpu". By default that is each '
        "parameter's device, or the CPU if that lacks state_dtype, as Apple's MPS does.",
        saved=False,
    )
    on_nonfinite: Literal["raise", "skip"] = option(
        "raise",
        one_of("raise", "skip"),
        "On a NaN or an overflow, raise an error, or skip the whole step and count it. Nothing "
        "changes either way. Under jit the step is always skipped.",
        saved=False,
    )
    seed: int = option(
        0, _INTEGER, "It fixes a variant's random draws. No built-in algorithm draws."
    )
    log_metrics: bool = option(False, FLAG, "Record what `metrics()` returns.", saved=False)

    order: ClassVar[tuple[str, ...]] = ("statistics", "roots", "direction", "scaling", "update")

    is_built_in: ClassVar[bool] = False  # A subclass may compute anything, so it is checked more.

    def __init_subclass__(cls) -> None:
        cls.is_built_in = cls.__module__.startswith("shampoo_ref.algorithms.")

    def updated(self, values: Mapping[str, Any]) -> Self:
        """Schedules call this on every step, and no built-in relates their options to others."""
        if not (self.is_built_in and values.keys() <= _SCHEDULED & self.declarations().keys()):
            return super().updated(values)
        return self.with_traced({name: self.checked(name, x) for name, x in values.items()})

    def __post_init__(self) -> None:
        self._require_decorator()
        super().__post_init__()

    @classmethod
    @functools.cache
    def _require_decorator(cls) -> None:
        """Without it, Python would silently ignore a subclass's options and defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        for name in dir(cls):
            value = getattr(cls, name)
            is_default = defaults.get(name, dataclasses.MISSING) is not dataclasses.MISSING
            if isinstance(value, dataclasses.Field) or (is_default and value != defaults[name]):
                raise TypeError(
                    f"{cls.__name__}.{name} is not declared as an option. Give it a type "
                    "annotation, and decorate its class with @dataclass(frozen=True, kw_only=True)"
                )

    @property
    def needs_params(self) -> bool:
        """Whether a stage reads `step.param`."""
        return not isinstance(self.weight_decay, int | float) or self.weight_decay != 0

    @property
    def is_entrywise(self) -> bool:
        """Whether each entry steps alone, as in AdamW. The layout then changes no result."""
        return bool(getattr(self, "diagonal", False))

    def effective(self, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        """Of any run's recorded options, those that act on blocks of this shape."""
        return settings

    def cost(self, shape: Shape) -> Cost:
        """By default, that of a Gram matrix, a root and a mode product for each axis."""
        longest = 0 if self.is_entrywise else getattr(self, "max_dim", None) or math.inf
        sizes = tuple(size for size in shape if size <= longest)
        return Cost(math.prod(shape) * (4 * sum(sizes) + 10), sizes)

    def delegate(self, shape: Shape) -> "Method":
        """The method whose stages run on blocks of this shape."""
        return self

    def refreshes(self, k: Array) -> Array:
        """Whether step `k` runs `roots`. Use operators that work on ints and on arrays alike."""
        return True

    @property
    def chooses_blocks(self) -> bool:
        return type(self).stale is not Method.stale

    @property
    def first_refresh(self) -> int:
        """The step on which every block is stale, since it has no roots yet. 0 is none."""
        return 0

    def stale(self, step: Step, state: Entries) -> Array | None:
        """On a step that `refreshes`, a flag for each block that is to run `roots`. None is all."""
        return None

    def _ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """Bounds on every number that the stages form, and on the direction's entries.

        `norms` has the norm of "grad" and of each entry of the state. The bounds vouch that a step
        cannot overflow, so that a large model need not be staged whole. They are not inherited,
        since a subclass may compute anything. The state is then overwritten after each stage, so
        no stage may hand on an old entry, `step.grad` or `step.param` as a new one.
        """
        raise NotImplementedError

    def init(self, step: Step) -> Entries:
        """The state of a new stack. Raise ValueError to refuse `step.shape`."""
        return {}

    def statistics(self, step: Step, state: Entries) -> Entries:
        """Accumulate `step.grad`."""
        return {}

    def roots(self, step: Step, state: Entries) -> Entries:
        """The costly part, such as roots or bases. It runs on the steps that refresh."""
        return {}

    def direction(self, step: Step, state: Entries) -> Entries:
        """Set "direction": U, shaped like the gradient."""
        raise NotImplementedError("a method must define its direction")

    def scaling(self, step: Step, state: Entries) -> Entries:
        """Rescale "direction"."""
        return {}

    def update(self, step: Step, state: Entries) -> Entries:
        """Set "update": what is added to the parameter, −η(U + λX)."""
        eta, decay = self.lr, self.weight_decay
        return {"update": step.blend_param(-decay * eta, state["direction"], -eta)}

"""The interface of an algorithm: its options, its stages, and what a stage knows of its step."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from shampoo_ref.algorithms.declarations import (
    COUNT,
    FLAG,
    NON_NEGATIVE,
    NONE,
    Entry,
    Options,
    Rule,
    as_builtin,
    one_of,
    option,
    sequence_of,
)
from shampoo_ref.backend import Array, Backend, Entries, Shape
from shampoo_ref.linalg import draws

LOG = "log:"  # What starts the name of an entry that is a metric.
_TAKEN = ("update_rms", "root_age", "refreshed")


@dataclasses.dataclass(slots=True)
class Step:
    """Arrays are stacks shaped `(blocks, *shape)`, in the state's dtype.

    Blocks are independent, so a stage never reduces over the first axis. It never writes into an
    array either.
    """

    backend: Backend
    blocks: int
    shape: Shape
    dtype: Any
    device: Any
    k: Array = 0  # Counts from 1. An int, or an array under `jit`.
    grad: Array = None
    param: Array = None  # Given only to a method that `needs_params`.
    extras: Mapping[str, Array] = dataclasses.field(default_factory=dict)  # See `Method.extras`.
    logs: bool = False  # Whether metrics are on.
    identities: Callable[[], Array] | None = None  # Two int32 numbers for each block.
    # Where the next draw is made: the seed, the stage, any branches, and the count so far.
    place: list[Any] = dataclasses.field(default_factory=lambda: [0])

    @property
    def xp(self) -> Any:
        return self.backend.xp

    def zeros(self, *shape: int, dtype: Any = None) -> Array:
        """A stack of zeros shaped `(blocks, *shape)`, by default in the state's dtype."""
        dtype = self.dtype if dtype is None else dtype
        return self.xp.zeros((self.blocks, *shape), dtype=dtype, device=self.device)

    def eye(self, size: int) -> Array:
        """A stack of identity matrices."""
        zeros = self.zeros(size, size)
        if self.blocks == 0:  # A dry run, which must not allocate.
            return zeros
        return zeros + self.xp.eye(size, dtype=self.dtype, device=self.device)

    def select(self, flag: Array, if_true: Array, if_false: Array) -> Array:
        """Choose by a flag computed from `k`, which Python's `if` cannot do under `jit`."""
        if isinstance(flag, bool):
            return if_true if flag else if_false
        return self.xp.where(flag, if_true, if_false)

    def cond[T](self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        """As `select`, but only the chosen function runs. Both must return the same entries."""
        self.place[-1] += 1

        def branch(taken: bool) -> T:
            with self.within(taken):  # `jit` traces both, so they must not share their count.
                return if_true() if taken else if_false()

        if isinstance(flag, bool):
            return branch(flag)
        return self.backend.cond(flag, lambda: branch(True), lambda: branch(False))

    def normal(self, *shape: int) -> Array:
        """A stack of fresh standard normal draws, from `seed`, `k` and each block's identity."""
        if self.identities is None:
            raise TypeError("there are no draws before the first step: draw where step.k == 1")
        if not all(isinstance(length, int) for length in shape):
            raise TypeError(f"normal takes lengths, as in normal(*step.shape); got {shape}")
        self.place[-1] += 1
        stream = draws.fingerprint(repr(self.place))
        return draws.normal(self.backend, self.identities() ^ stream, self.k, shape, self.dtype)

    def log(self, name: str, values: Array | Callable[[], Array]) -> Entries:
        """Entries for a stage to return, which make a metric of one number for each block.

        With metrics off there are none, and `values` is not called if it is a function.
        """
        if not self.logs:
            return {}
        if not isinstance(name, str) or name in _TAKEN:
            raise ValueError(f"a metric's name must be text, and none of {_TAKEN}; got {name!r}")
        values = self.xp.asarray(values() if callable(values) else values, device=self.device)
        if values.shape not in ((), (self.blocks,)):
            raise ValueError(f"log takes one number for each block; got shape {values.shape}")
        values = self.xp.astype(values, self.dtype, copy=False)
        zeros = self.zeros()  # NaN would mean that the block has logged nothing.
        return {LOG + name: self.xp.where(self.xp.isnan(values), zeros + math.inf, zeros + values)}

    @contextlib.contextmanager
    def within(self, part: object) -> Iterator[None]:
        self.place += [part, 0]
        try:
            yield
        finally:
            del self.place[-2:]

    def blend_param(self, keep: Array, stack: Array, weight: Array) -> Array:
        """keep·X + weight·stack. A method that does not read X has no use for `keep`."""
        if self.param is None:
            return weight * stack
        return self.backend.blend(self.param, keep, stack, weight)

    def debias(self, average: Array, decay: Array, ahead: Array = 0) -> Array:
        """`average / (1 − decay^(k + ahead))`."""
        if isinstance(self.k, int):
            return average / (1 - decay ** (self.k + ahead))
        xp = self.xp
        # Raising a float32 decay near 1 to a power would lose most of the digits.
        log_decay = xp.log1p(xp.asarray(decay - 1, dtype=self.dtype, device=self.device))
        return average / -xp.expm1(xp.astype(self.k + ahead, self.dtype) * log_decay)


def noise_floor(step: Step) -> float:
    """c = u^(3/4), relative to the largest quantity of the same kind."""
    return float(float(step.xp.finfo(step.dtype).eps) ** 0.75)


# The options that say how a parameter is cut into blocks. No stage reads them.
LAYOUT = ("batch_axes", "merge", "block_size")
_FACTOR = re.compile(r"factor\d*")
_SCHEDULED = {"lr", "betas"}
_INTEGER = Rule("an integer", lambda value: type(value) is int)
_CUTS = Rule("a length, None or a sequence of lengths", (COUNT | NONE | sequence_of(COUNT)).accepts)


class Cost(NamedTuple):
    """One block's arithmetic, roughly."""

    products: float  # The flops of every step.
    decomposed: Shape = ()  # The sizes of the matrices that a refresh decomposes.
    refresh_every: float = 1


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

    # What each step must be given beside the gradient: a "number", or an "array" shaped like it.
    extras: ClassVar[Mapping[str, Literal["number", "array"]]] = {}

    # The scratch entries that the built-in stages set, of which a variant may use only some.
    scratch: ClassVar[tuple[str, ...]] = ("signal", "direction", "update")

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
        return False

    def entries(self, shape: Shape) -> dict[str, Entry]:
        """What the entries of `init` are. One that is left out is kept as it is."""
        return {}

    def factors(self, shape: Shape, names: Iterable[str]) -> list[str]:
        """Which of these entries are factors. One that is not declared says so by its name."""
        declared = self.delegate(shape).entries(shape)
        return [
            name
            for name in names
            if (declared[name].is_factor if name in declared else _FACTOR.fullmatch(name))
        ]

    def condition_name(self, factor: str) -> str:
        """That of the metric for this factor's condition number."""
        suffix = factor.removeprefix("factor") if _FACTOR.fullmatch(factor) else f"_{factor}"
        return f"condition{suffix}"

    def without_limits(self) -> Self:
        """The method that a summary shows, if this one refuses long axes."""
        return self

    def may_recut(self, saved_blocks: Sequence[Shape]) -> bool:
        """Whether state that was saved in these blocks can go on in ours."""
        return self.is_entrywise

    @classmethod
    def transposed(cls, settings: dict[str, Any], order: Shape) -> dict[str, Any]:
        """A run's recorded options, for blocks whose axes are put in this order."""
        return settings

    @classmethod
    def find(cls, name: str) -> "type[Method] | None":
        """The latest subclass with this name, as a checkpoint records it."""
        found = None
        for child in cls.__subclasses__():
            is_it = child.__name__ == name and not vars(child).get("is_stand_in")
            found = child.find(name) or (child if is_it else found)
        return found

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """The method that recorded these options, with defaults for the rest. It is not checked."""
        values = {name: found.default for name, found in cls.declarations().items()}
        for name in values.keys() & settings.keys():
            value = as_builtin(settings[name])
            values[name] = math.inf if value == "inf" else value
        return object.__new__(cls).with_traced(values)

    def effective(self, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        """Of any run's recorded options, those that act on blocks of this shape."""
        return settings

    def cost(self, shape: Shape) -> Cost:
        """By default, that of a Gram matrix, a root and a mode product for each axis."""
        sizes = () if self.is_entrywise else shape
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

    @property
    def has_ceiling(self) -> bool:
        """A variant inherits none, since it may compute anything."""
        return self.is_built_in and type(self).ceiling is not Method.ceiling

    def ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """Bounds on every number that the stages form, and on the direction's entries.

        `norms` has the norm of "grad" and of each entry of the state. The bounds vouch that a step
        cannot overflow, so that a large model need not be staged whole. The state is then
        overwritten after each stage, so no stage may hand on an old entry as a new one.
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

    def derive(self, step: Step, state: Entries) -> Entries:
        """In a fork, the "derived" entries, from the others and what `statistics` has set."""
        return self.roots(step, state)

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

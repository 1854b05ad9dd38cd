"""What a stage knows of the step that it is part of."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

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

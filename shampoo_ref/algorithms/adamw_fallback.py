"""A base for methods that leave some parameters to AdamW."""

import dataclasses
import functools
from typing import Any

import array_api_compat
import numpy as np

from shampoo_ref.algorithms.declarations import (
    DECAY,
    FLAG,
    POSITIVE,
    Entry,
    Watched,
    option,
    sequence_of,
)
from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.algorithms.shampoo_options import check_normal
from shampoo_ref.backend import Backend, Entries, Shape


@dataclasses.dataclass(frozen=True)
class MixedMethod(Method):
    """A method with Adam's options, which takes AdamW's step where `diagonal` is set."""

    betas: tuple[float, float] = option(
        (0.95, 0.95),
        sequence_of(DECAY, 2),
        "(θ, β): the decay of the momentum, and of any second moments.",
        traceable=True,
        saved=False,
    )
    eps: float = option(1e-8, POSITIVE, "Adam's ε, outside the root.", traceable=True)
    _: dataclasses.KW_ONLY
    diagonal: bool = option(
        False, FLAG, "Take AdamW's step, with betas and eps. For embeddings, biases and norms."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_normal(self, "eps")

    def effective(self, settings: dict[str, Any], shape: Shape) -> dict[str, Any]:
        if not settings["diagonal"]:
            return settings
        return {name: settings[name] for name in ("diagonal", "eps", "state_dtype")}

    @property
    def is_entrywise(self) -> bool:
        return self.diagonal

    def delegate(self, shape: Shape) -> Method:
        return self.adamw if self.diagonal else self

    @property
    def adamw(self) -> Method:
        """AdamW with this method's options, and with a variant's own `update` stage."""
        shared = {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "betas": self.betas,
            "graft_eps": self.eps,
        }
        if type(self).update is Method.update:
            return _adamw(AdamWShampoo, self.state_dtype).with_traced(shared)
        variant: Any = type(self)
        adamw = _adamw(_named_after(variant), self.state_dtype)
        return adamw.with_traced(shared | {"variant": self})


class _AdamWUnderVariant(AdamWShampoo):
    """AdamW's direction goes to the variant's `update`, which keeps the entries that it uses."""

    variant: Method

    def init(self, step: Step) -> Entries:
        state = super().init(step)
        names = self._used_by_update(len(step.shape)) - state.keys()
        if names:
            state |= {name: x for name, x in self.variant.init(step).items() if name in names}
        return state

    def entries(self, shape: Shape) -> dict[str, Entry]:
        own = self.variant.entries(shape)
        return own | super().entries(shape)

    def update(self, step: Step, state: Entries) -> Entries:
        return self.variant.update(step, state)

    def _used_by_update(self, rank: int) -> set[str]:
        """Found on one tiny block, since the variant's other entries may be huge for a real one."""
        shape = (2,) * rank
        ones = np.ones((1, *shape), self.state_dtype)
        backend = Backend(array_api_compat.array_namespace(ones))
        step = Step(backend, 1, shape, ones.dtype, "cpu", 1, ones, ones)
        step.identities = lambda: np.zeros((1, 2), np.int32)
        step.extras = {
            name: ones if kind == "array" else ones.flat[0]
            for name, kind in self.variant.extras.items()
        }
        try:
            declared = self.variant.init(step)
        except ValueError:  # It leaves this shape to AdamW.
            return set()
        given = declared | super().init(step) | {"signal": ones, "direction": ones}
        reads: set[str] = set()
        with backend.scope():
            result = self.variant.update(step, Watched(given, reads))
        return declared.keys() & (reads | result.keys())


@functools.cache
def _named_after(variant: Any) -> Any:
    """An error then names the variant, and the class does not count as built in."""
    attributes = {"__module__": variant.__module__, "is_stand_in": True}
    return type(variant.__name__, (_AdamWUnderVariant,), attributes)


@functools.cache
def _adamw(method_class: type[Method], state_dtype: str) -> Method:
    return method_class.create(diagonal=True, state_dtype=state_dtype)

"""A base for methods that leave some parameters to AdamW."""

import dataclasses
import functools
from typing import Any

from shampoo_ref.algorithms.declarations import DECAY, FLAG, POSITIVE, option, sequence_of
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.algorithms.shampoo_options import check_normal
from shampoo_ref.backend import Shape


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

    def delegate(self, shape: Shape) -> Method:
        return self.adamw if self.diagonal else self

    @property
    def adamw(self) -> Method:
        """AdamW with this method's options."""
        shared = {"lr": self.lr, "weight_decay": self.weight_decay, "betas": self.betas}
        return _adamw(self.state_dtype).with_traced(shared | {"graft_eps": self.eps})


@functools.cache
def _adamw(state_dtype: str) -> AdamWShampoo:
    return AdamWShampoo.create(diagonal=True, state_dtype=state_dtype)

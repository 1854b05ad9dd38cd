"""What the Muon peers share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from shampoo_ref.conformance.model import Case
from shampoo_ref.conformance.ports.wrappers import TorchPort

USUAL = ["lr", "betas", "weight_decay"]


class Settings(NamedTuple):
    lr: float
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.95, 0.95)
    nesterov: bool = True
    iterations: int = 5
    scale: str = "rows"

    @classmethod
    def of(cls, case: Case) -> "Settings":
        options: dict[str, Any] = case.options
        return cls(**options)


def in_torch(build: Callable[[Any, Settings], Any], options: list[str], **claims: Any) -> TorchPort:
    return TorchPort(
        lambda params, case: build(params, Settings.of(case)),
        algorithms={"muon": [*USUAL, *options]},
        **{"profiles": ["bfloat16"], "orders": [2]} | claims,
    )

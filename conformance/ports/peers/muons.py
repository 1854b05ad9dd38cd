"""What Torch's and optax's Muon share."""

from typing import Any, NamedTuple

from shampoo_ref.conformance.model import Case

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

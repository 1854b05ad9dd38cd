"""The level below which the relatives treat a quantity as rounding noise."""

from shampoo_ref.algorithms.step import Step


def noise_floor(step: Step) -> float:
    """c = u^(3/4), relative to the largest quantity of the same kind."""
    return float(float(step.xp.finfo(step.dtype).eps) ** 0.75)

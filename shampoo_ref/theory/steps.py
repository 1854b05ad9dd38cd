"""How long a step of AdamW-style Shampoo can be."""

import math

from shampoo_ref.algorithms.declarations import COUNT, DECAY, one_of
from shampoo_ref.theory.arguments import checked


def step_bound(theta: float, beta: float, k: float = math.inf) -> float:
    """c_k, which bounds each block's ‖U_k‖_op whatever the gradients. By default, for every k.

        c_k² = (1−θ)²/(1−β) · Σ_{j<k} (θ²/β)ʲ

    It needs conjugate p and q, full factors and fresh roots, and no grafting, Nesterov or bias
    correction. Allow 1e-3 of it for rounding.

    >>> round(step_bound(0.9, 0.9, 1) ** 2, 12), round(step_bound(0.9, 0.9), 12)
    (0.1, 1.0)
    """
    theta, beta = checked("theta", theta, DECAY), checked("beta", beta, DECAY)
    k = checked("k", k, COUNT | one_of(math.inf))
    return float((1 - theta) * math.sqrt(_geometric_sum(theta, beta, k) / (1 - beta)))


def _geometric_sum(theta: float, beta: float, k: float) -> float:
    """Σ_{j<k} (θ²/β)ʲ, which stays accurate where the ratio is near 1."""
    if k == 1 or theta == 0:
        return 1.0
    if beta == 0:
        return math.inf
    log_ratio = 2 * math.log(theta) - math.log(beta)
    try:
        return math.expm1(k * log_ratio) / math.expm1(log_ratio) if log_ratio else k
    except OverflowError:
        return math.inf

"""Bounds on Σ f_k(X_k) − f_k(X*), for convex losses and any X*, from a run's own gradients."""

import math
from collections.abc import Iterable

import numpy as np

from shampoo_ref.algorithms.declarations import FLAG, NON_NEGATIVE, NONE, POSITIVE
from shampoo_ref.backend import Array
from shampoo_ref.linalg.factors import unfold
from shampoo_ref.theory.arguments import HOST, checked, on_host


def shampoo_regret_bound(
    grads: Iterable[Array], *, lr: float, distance: float, eps: float = 1e-12
) -> float:
    """(D²/2η + ηϱ) · Π tr (Hⁱ)^(1/2r), for classic Shampoo on one block with r axes.

    Hⁱ = εI + Σ matᵢ(G)matᵢ(G)ᵀ, and `distance` is D = max ‖X_k − X*‖_F. ϱ is the geometric mean,
    over the axes, of the largest numerical rank of any matᵢ(G).
    """
    lr, eps = checked("lr", lr, POSITIVE), checked("eps", eps, NON_NEGATIVE)
    distance = checked("distance", distance, NON_NEGATIVE)
    stack = _stacked(grads)
    order = stack.ndim - 1
    rank = traces = 1.0
    for axis in range(order):
        rank *= np.linalg.matrix_rank(unfold(HOST, stack, axis)).max() ** (1 / order)
        # The run's unfoldings side by side. Forming Hⁱ would round its small eigenvalues away.
        values = np.linalg.svdvals(unfold(HOST, stack[None], axis + 1)[0])
        values = np.pad(values, (0, stack.shape[axis + 1] - len(values)))
        traces *= np.sum(np.hypot(values, math.sqrt(eps)) ** (1 / order))
    return float((distance**2 / (2 * lr) + lr * rank) * traces)


def adagrad_regret_bound(
    grads: Iterable[Array],
    *,
    lr: float,
    distance: float,
    delta: float = 0.0,
    optimum_norm: float | None = None,
    diagonal: bool = False,
) -> float:
    """(δ/η)‖x*‖² + (D²/2η + η) · tr S^(1/2), for full-matrix AdaGrad from x₁ = 0.

    `distance` is D = max ‖x_k − x*‖₂, and `optimum_norm` is ‖x*‖₂, which only δ > 0 needs.
    `diagonal` gives the bound of diagonal AdaGrad, which is `block_size=1`: S keeps only its
    diagonal, and D may be taken in the ∞-norm.
    """
    lr, delta = checked("lr", lr, POSITIVE), checked("delta", delta, NON_NEGATIVE)
    distance = checked("distance", distance, NON_NEGATIVE)
    norm = checked("optimum_norm", optimum_norm, NON_NEGATIVE if delta else NON_NEGATIVE | NONE)
    stack = _stacked(grads)
    rows = stack.reshape(len(stack), -1)
    roots = (
        np.hypot.reduce(rows) if checked("diagonal", diagonal, FLAG) else np.linalg.svdvals(rows)
    )
    trace = np.sum(np.abs(roots))
    return float(delta / lr * (norm or 0) ** 2 + (distance**2 / (2 * lr) + lr) * trace)


def _stacked(grads: Iterable[Array]) -> Array:
    arrays = [np.atleast_1d(on_host("each of grads", grad)) for grad in grads]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or 0 in shapes[0]:
        raise ValueError(f"grads must hold one or more gradients of one shape; got shapes {shapes}")
    stack = np.stack(arrays)
    if not np.isfinite(stack).all():
        raise ValueError("grads contains NaN or inf")
    return stack

"""Muon: the polar factor of the momentum, exactly or by a quintic iteration."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from shampoo_ref.algorithms.adamw_fallback import MixedMethod
from shampoo_ref.algorithms.declarations import (
    COUNT,
    FLAG,
    GRADIENT,
    Entry,
    Rule,
    number,
    one_of,
    option,
    sequence_of,
)
from shampoo_ref.algorithms.method import Cost, Step, noise_floor
from shampoo_ref.backend import Array, Entries, Shape

Quintic = tuple[float, float, float]  # X ← (aI + bA + cA²)X, with A = XXᵀ.

_MIRRORED = {"rows": "columns", "columns": "rows"}
_JORDANS = (3.4445, -4.775, 2.0315)
_QUINTIC = Rule("three finite numbers", sequence_of(number("finite", math.isfinite), 3).accepts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(MixedMethod):
    """Muon (Jordan and others, 2024). For an m×n matrix:

    M ← θM + (1−θ)G        U = √max(1, m/n) · polar(θM + (1−θ)G)

    A vector is one row. A tensor needs `merge` or `batch_axes`. β and ε serve `diagonal` only.
    """

    nesterov: bool = option(True, FLAG, "Orthogonalize θM + (1−θ)G in place of M.")
    iterations: int | Literal["exact"] = option(
        5, COUNT | one_of("exact"), "The number of quintic steps towards the polar factor."
    )
    coefficients: Quintic | tuple[Quintic, ...] = option(
        _JORDANS,
        _QUINTIC | sequence_of(_QUINTIC),
        "(a₁, a₃, a₅) in X ← a₁X + a₃(XXᵀ)X + a₅(XXᵀ)²X: one set, or one for each iteration.",
    )
    scale: Literal["rows", "columns", "adamw"] | None = option(
        "rows",
        one_of("rows", "columns", "adamw", None),
        'Multiply by √max(1, m/n) if the outputs are "rows", as in Torch; by √max(1, n/m) if they '
        'are "columns", as in Flax; or by 0.2·√max(m, n), to reuse the lr of "adamw".',
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.coefficients[0], tuple) and len(self.coefficients) != self.iterations:
            raise ValueError(
                f"coefficients has {len(self.coefficients)} sets, but iterations is "
                f"{self.iterations!r}. Give a set for each iteration, or a bare (a₁, a₃, a₅)"
            )

    @property
    def quintics(self) -> Any:
        """Each iteration's coefficients."""
        given = self.coefficients
        return given if isinstance(given[0], tuple) else (given,) * int(self.iterations)

    def refreshes(self, k: Array) -> Array:
        """Nothing is kept from one step to the next but M."""
        return False

    def cost(self, shape: Shape) -> Cost:
        if self.diagonal or self.iterations == "exact":
            return super().cost(shape)
        short = min(shape) if len(shape) > 1 else 1
        return Cost(self.iterations * (4 * short * math.prod(shape) + 2 * short**3))

    def init(self, step: Step) -> Entries:
        if len(step.shape) > 2 and not self.diagonal:
            raise ValueError(
                f"Muon takes matrices, but its blocks are shaped {step.shape}. For a convolution, "
                'pass merge="first" in Torch or merge="last" in Flax. For a stack of matrices, '
                'pass batch_axes=(0,). A run saved with neither resumes with merge="first"'
            )
        return {"momentum": step.zeros(*step.shape)}

    def entries(self, shape: Shape) -> dict[str, Entry]:
        return {"momentum": Entry("average", GRADIENT, self.betas[0])}

    def may_recut(self, saved_blocks: Sequence[Shape]) -> bool:
        """The first release's Muon took any tensor, as its first axis against the rest."""
        was_tensor = any(len(block) > 2 for block in saved_blocks)
        is_folded = self.merge == "first" and not self.batch_axes
        return self.diagonal or (was_tensor and is_folded)

    @classmethod
    def transposed(cls, settings: dict[str, Any], order: Shape) -> dict[str, Any]:
        scale = settings.get("scale")
        if order == (1, 0) and scale in _MIRRORED:
            return settings | {"scale": _MIRRORED[scale]}
        return settings

    def statistics(self, step: Step, state: Entries) -> Entries:
        theta = self.betas[0]
        signal = momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        return {"momentum": momentum, "signal": signal}

    def direction(self, step: Step, state: Entries) -> Entries:
        rows = step.shape[0] if len(step.shape) > 1 else 1
        columns = math.prod(step.shape) // rows
        matrices = step.xp.reshape(state["signal"], (step.blocks, rows, columns))
        if self.iterations == "exact":
            direction = exact_polar(step, matrices, self.gain(rows, columns))
        else:
            direction = polar_by_quintics(step, matrices, self.gain(rows, columns), self.quintics)
        return {"direction": step.xp.reshape(direction, step.grad.shape)}

    def ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        """The usual quintic keeps every singular value below 2. Another, or an SVD, could fail."""
        is_usual = self.iterations != "exact" and self.coefficients == _JORDANS
        direction = 2.0 * math.prod(shape) if is_usual else math.inf
        return norms["momentum"] + norms["grad"] + direction, direction

    def gain(self, m: int, n: int) -> float:
        """What the polar factor of an m×n matrix is multiplied by."""
        squares = {"rows": max(1, m / n), "columns": max(1, n / m), "adamw": max(m, n) / 25}
        return math.sqrt(squares[self.scale]) if self.scale else 1.0


# The polar factor of a stack of matrices: exactly, or by Muon's quintic iteration.


# A step on a Gram matrix magnifies its rounding a² times. It is rebuilt before that comes to this.
_MOST_MAGNIFIED = 200

# Without a floor, a momentum that is dying away would take full steps until it underflowed.
_NORM_FLOOR = 1e-16


def exact_polar(step: Step, matrices: Array, gain: float) -> Array:
    """gain·PVᵀ for X = PΣVᵀ, over the singular values above the noise. It fades below the floor."""
    xp, x = step.xp, _unit(step, matrices)
    finite = xp.where(xp.isfinite(x), x, xp.zeros_like(x))  # The momentum will report a NaN.
    left, values, right = step.backend.batched(
        lambda stack: tuple(xp.linalg.svd(stack, full_matrices=False)), finite
    )
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    kept = xp.astype(values * values > noise_floor(step) * norm * norm, step.dtype)
    return step.backend.matmul(left * (gain * norm * kept)[:, None, :], right)


def polar_by_quintics(step: Step, matrices: Array, gain: float, steps: Sequence[Quintic]) -> Array:
    """`gain` times the last iterate. The Gram matrix is that of the shorter side.

    Where the other is much longer, several steps multiply it at once, and work on A until then.
    """
    backend, (_, rows, columns) = step.backend, matrices.shape
    short, long = sorted((rows, columns))
    identity = step.xp.eye(short, dtype=step.dtype, device=step.device)
    y, left = _unit(step, matrices), [*steps[:-1], tuple(gain * x for x in steps[-1])]
    while left:
        gram, product, magnified = backend.gram(y if rows == short else y.mT), None, 1.0
        while True:
            a, b, c = left.pop(0)
            polynomial = backend.combine((1, a), (backend.blend_gram(gram, b, gram, c), identity))
            product = polynomial if product is None else backend.matmul(polynomial, product)
            magnified *= a * a
            if not left or long < 2 * short or magnified > _MOST_MAGNIFIED:
                break
            gram = backend.matmul(backend.gram(polynomial), gram)  # PAP, since they commute.
        y = backend.matmul(product, y) if rows == short else backend.matmul(y, product.mT)
    return y


def _unit(step: Step, matrices: Array) -> Array:
    """X / max(‖X‖, floor). Where a norm may overflow, that takes two divisions."""
    xp, backend = step.xp, step.backend
    if backend.looks_freely(matrices):
        norms = backend.norms(matrices)
        if backend.are_moderate(norms):
            return matrices / norms[:, None, None]
    peak = xp.max(xp.abs(matrices), axis=(1, 2), keepdims=True) + _NORM_FLOOR
    peak = 2.0 ** (xp.floor(xp.log2(peak)) - 1)  # Dividing by a power of two rounds nothing.
    matrices = matrices / peak
    return matrices / xp.maximum(step.backend.norms(matrices)[:, None, None], _NORM_FLOOR / peak)

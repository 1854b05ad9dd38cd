"""Muon: the polar factor of the momentum."""

import dataclasses
import math
from typing import Literal

from shampoo_ref.relatives.floor import noise_floor
from shampoo_ref.variants import (
    COUNT,
    FLAG,
    Array,
    Entries,
    MixedMethod,
    Shape,
    Step,
    one_of,
    option,
)

QUINTIC = (3.4445, -4.775, 2.0315)

# Each step on a Gram matrix magnifies its rounding 12 times, so it is rebuilt after this many.
_STEPS_PER_GRAM = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Muon(MixedMethod):
    """Muon (Jordan and others, 2024). For an m×n matrix:

    M ← θM + (1−θ)G        U = √max(1, m/n) · polar(θM + (1−θ)G)

    A vector is one row. A tensor is its first axis against the rest. β and ε serve `diagonal` only.
    """

    nesterov: bool = option(True, FLAG, "Orthogonalize θM + (1−θ)G in place of M.")
    iterations: int | Literal["exact"] = option(
        5, COUNT | one_of("exact"), "The number of quintic steps towards the polar factor."
    )
    scale: Literal["rows", "columns", "adamw"] | None = option(
        "rows",
        one_of("rows", "columns", "adamw", None),
        'Multiply by √max(1, m/n) if the outputs are "rows", as in Torch; by √max(1, n/m) if they '
        'are "columns", as in Flax; or by 0.2·√max(m, n), to reuse the lr of "adamw".',
    )

    def init(self, step: Step) -> Entries:
        return {"momentum": step.zeros(*step.shape)}

    def statistics(self, step: Step, state: Entries) -> Entries:
        theta = self.betas[0]
        signal = momentum = step.backend.blend(state["momentum"], theta, step.grad, 1 - theta)
        if self.nesterov:
            signal = step.backend.blend(momentum, theta, step.grad, 1 - theta)
        return {"momentum": momentum, "signal": signal}

    def direction(self, step: Step, state: Entries) -> Entries:
        rows, columns = _as_matrix(step.shape)
        unit = _unit_norm(step, state["signal"])
        x = step.xp.reshape(unit, (step.blocks, rows, columns))
        polar = (
            _polar(step, x) if self.iterations == "exact" else _quintic(step, x, self.iterations)
        )
        return {"direction": step.xp.reshape(polar, step.grad.shape)}

    def scaling(self, step: Step, state: Entries) -> Entries:
        m, n = _as_matrix(step.shape)
        squares = {"rows": max(1, m / n), "columns": max(1, n / m), "adamw": 0.04 * max(m, n)}
        gain = math.sqrt(squares[self.scale]) if self.scale else 1
        return {} if gain == 1 else {"direction": gain * state["direction"]}


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return (1, shape[0]) if len(shape) == 1 else (shape[0], math.prod(shape[1:]))


def _unit_norm(step: Step, stack: Array) -> Array:
    """Each block, flat, over its norm. Two divisions, since the norm itself may overflow."""
    xp = step.xp
    flat = xp.reshape(stack, (step.blocks, math.prod(step.shape)))
    peak = xp.max(xp.abs(flat), axis=1, keepdims=True)
    flat = flat / xp.maximum(peak, step.zeros(1) + xp.finfo(step.dtype).smallest_normal)
    norm = xp.linalg.vector_norm(flat, axis=1, keepdims=True)
    return flat / xp.maximum(norm, step.zeros(1) + 1)


def _polar(step: Step, x: Array) -> Array:
    """PVᵀ for X = PΣVᵀ, over the singular values with σ² > c."""
    xp = step.xp
    finite = xp.where(xp.isfinite(x), x, xp.zeros_like(x))  # The momentum will report a NaN.
    left, values, right = step.backend.batched(
        lambda matrices: tuple(xp.linalg.svd(matrices, full_matrices=False)), finite
    )
    kept = xp.astype(values * values > noise_floor(step), step.dtype)
    return step.backend.matmul(left * kept[:, None, :], right)


def _quintic(step: Step, x: Array, iterations: int) -> Array:
    """Repeat X ← (aI + bA + cA²)X with A = XXᵀ, or its transpose if that makes A smaller."""
    backend, (_, rows, columns) = step.backend, x.shape
    short, long = sorted((rows, columns))
    stride = _STEPS_PER_GRAM if long >= 2 * short else 1
    for done in range(0, iterations, stride):
        gram = backend.gram(x if rows == short else x.mT)
        product = _multiplier(step, gram, min(stride, iterations - done))
        x = backend.matmul(product, x) if rows == short else backend.matmul(x, product.mT)
    return x


def _multiplier(step: Step, gram: Array, iterations: int) -> Array:
    """The product of several steps' polynomials. It needs only A, so it skips the long axis."""
    backend, (a, b, c) = step.backend, QUINTIC
    constant = a * step.xp.eye(gram.shape[1], dtype=step.dtype, device=step.device)
    product = polynomial = backend.blend_gram(gram, b, gram, c) + constant
    for _ in range(iterations - 1):
        gram = backend.matmul(backend.matmul(polynomial, gram), polynomial.mT)
        polynomial = backend.blend_gram(gram, b, gram, c) + constant
        product = backend.matmul(polynomial, product)
    return product

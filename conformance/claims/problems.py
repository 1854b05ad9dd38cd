"""Problems whose L, Δ and σ² are known exactly, and a way to run an optimizer on them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shampoo_ref.adapters.numpy import AdamWShampoo, from_method
from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.theory import Theorem

VARIANCE = 0.25

# The theorem is about the first. The descent from X₁ dominates it, and hides the noise floor.
WINDOWS = ("whole run", "last quarter")


@dataclasses.dataclass(frozen=True)
class GradientDescent(Method):
    """X ← X − ηG."""

    def direction(self, step: Step, state: Entries) -> Entries:
        return {"direction": step.grad}


SGD = from_method(GradientDescent)


class Bowls:
    """A stack of problems ½Σ h∘Z² (convex) or ½Σ h∘log(1+Z²), with Z = A(X − X*)Bᵀ.

    A and B are random rotations, h is spread over [1/4, 1], and the gradient's noise is iid
    normal. So L = 1, f* = 0 and σ² = VARIANCE, and X* is placed so that Δ = 1 at X₁ = 0.
    """

    def __init__(self, shape: tuple[int, int], convex: Sequence[bool]) -> None:
        rng = np.random.default_rng(0)
        self.shape = (len(convex), *shape)
        self.convex = np.reshape(convex, (-1, 1, 1))
        self.left, self.right = (rotations(rng, len(convex), size) for size in shape)
        self.h = rng.permutation(np.linspace(1, 0.25, math.prod(shape))).reshape(shape)
        # The logarithm is concave only past |Z| = 1. To start there, two entries hold all of Δ.
        far = self.h >= np.sort(self.h, axis=None)[-2]
        squares = np.where(self.convex, 2 / self.h.sum(), far * math.expm1(2 / self.h[far].sum()))
        self.z_at_zero = np.sqrt(squares) * rng.choice([-1.0, 1.0], self.shape)

    def theorem(self, steps: int) -> Theorem:
        shape = self.shape[1], self.shape[2]
        return Theorem(smoothness=1, gap=1, variance=VARIANCE, steps=steps, shape=shape)

    def gradient(self, x: Array) -> Array:
        z = self.z_at_zero + self.left @ x @ self.right.mT
        return self.left.mT @ (self.h * np.where(self.convex, z, z / (1 + z * z))) @ self.right

    def nuclear_norms(self, steps: int, optimizer: Callable[..., Any], **options: Any) -> Array:
        """‖∇f(X_k)‖_* by step and problem. Each problem is one parameter of the same optimizer."""
        rng, x, norms = np.random.default_rng(1), np.zeros(self.shape), []
        noise = math.sqrt(VARIANCE / self.h.size)
        running = optimizer(list(x), **options)
        for _ in range(steps):
            gradient = self.gradient(x)
            norms.append(np.linalg.svdvals(gradient).sum(axis=1))
            running.step(list(gradient + noise * rng.standard_normal(self.shape)))
        return np.array(norms)

    def standing_still(self) -> Array:
        """`nuclear_norms` of an optimizer that never moves, for which one step says it all."""
        return self.nuclear_norms(1, AdamWShampoo, lr=0.0)


def window_means(norms: Array) -> tuple[float, float]:
    return float(norms.mean()), float(norms[3 * len(norms) // 4 :].mean())


def rotations(rng: np.random.Generator, count: int, size: int) -> Array:
    return np.linalg.qr(rng.standard_normal((count, size, size))).Q


def directions(grads: Iterable[Array], shape: tuple[int, ...], **options: Any) -> Iterable[Array]:
    """Each U_k of AdamW-style Shampoo, as read off the parameter that it moves."""
    x = np.zeros(shape)
    optimizer = AdamWShampoo(x, lr=1.0, **options)
    for grad in grads:
        x[...] = 0
        optimizer.step(grad)
        yield -x

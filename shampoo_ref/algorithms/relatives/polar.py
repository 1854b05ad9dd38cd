"""The polar factor of a stack of matrices: exactly, or by Muon's quintic iteration."""

import math

from shampoo_ref.algorithms.relatives.floor import noise_floor
from shampoo_ref.variants import Array, Step

# X ← (aI + bA + cA²)X with A = XXᵀ. For Y = X·c^(1/4) and B = YYᵀ, the same step is
# Y ← ((B + hI)² + dI)Y, which takes two passes through memory between products, not four.
_A, _B, _C = 3.4445, -4.775, 2.0315
_STRETCH = _C**0.25
_H = _B / (2 * math.sqrt(_C))
_D = _A - _H**2

# Each step on a Gram matrix magnifies its rounding 12 times, so it is rebuilt after this many.
_STEPS_PER_GRAM = 3

# Without a floor, a momentum that is dying away would take full steps until it underflowed.
_NORM_FLOOR = 1e-16


def exact(step: Step, matrices: Array, gain: float) -> Array:
    """gain·PVᵀ for X = PΣVᵀ, over the singular values above the noise. It fades below the floor."""
    xp, x = step.xp, _with_norm(step, matrices, 1)
    finite = xp.where(xp.isfinite(x), x, xp.zeros_like(x))  # The momentum will report a NaN.
    left, values, right = step.backend.batched(
        lambda stack: tuple(xp.linalg.svd(stack, full_matrices=False)), finite
    )
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    kept = xp.astype(values * values > noise_floor(step) * norm * norm, step.dtype)
    return step.backend.matmul(left * (gain * norm * kept)[:, None, :], right)


def quintic(step: Step, matrices: Array, gain: float, iterations: int) -> Array:
    """`gain` times the last iterate. The Gram matrix is that of the shorter side."""
    backend, (_, rows, columns) = step.backend, matrices.shape
    short, long = sorted((rows, columns))
    identity = step.xp.eye(short, dtype=step.dtype, device=step.device)
    shifts = _H * identity, _D * identity
    stride = _STEPS_PER_GRAM if long >= 2 * short else 1
    y = _with_norm(step, matrices, _STRETCH)
    for left in range(iterations, 0, -stride):
        gram = backend.gram(y if rows == short else y.mT)
        product = _multiplier(step, gram, min(stride, left), *shifts)
        if left <= stride:
            product = product * (gain / _STRETCH)
        y = backend.matmul(product, y) if rows == short else backend.matmul(y, product.mT)
    return y


def _multiplier(step: Step, gram: Array, iterations: int, h: Array, d: Array) -> Array:
    """The product of several steps' polynomials. It needs only B, so it skips the long side."""
    backend = step.backend
    product = polynomial = backend.gram(gram + h) + d
    for _ in range(iterations - 1):
        gram = backend.matmul(backend.gram(polynomial), gram)  # PBP, since they commute.
        polynomial = backend.gram(gram + h) + d
        product = backend.matmul(polynomial, product)
    return product


def _with_norm(step: Step, matrices: Array, wanted: float) -> Array:
    """wanted·X / max(‖X‖, floor), in two divisions, since a norm may overflow."""
    xp = step.xp
    flat = xp.reshape(matrices, (step.blocks, math.prod(matrices.shape[1:])))
    peak = xp.max(xp.abs(flat), axis=1, keepdims=True) + _NORM_FLOOR
    flat = flat / peak
    norm = xp.maximum(xp.linalg.vector_norm(flat, axis=1, keepdims=True), _NORM_FLOOR / peak)
    return xp.reshape(flat * (wanted / norm), matrices.shape)

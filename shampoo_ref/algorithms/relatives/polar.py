"""The polar factor of a stack of matrices: exactly, or by Muon's quintic iteration."""

from collections.abc import Sequence

from shampoo_ref.algorithms.relatives.floor import noise_floor
from shampoo_ref.variants import Array, Step

Quintic = tuple[float, float, float]  # X ← (aI + bA + cA²)X, with A = XXᵀ.

# A step on a Gram matrix magnifies its rounding a² times. It is rebuilt before that comes to this.
_MOST_MAGNIFIED = 200

# Without a floor, a momentum that is dying away would take full steps until it underflowed.
_NORM_FLOOR = 1e-16


def exact(step: Step, matrices: Array, gain: float) -> Array:
    """gain·PVᵀ for X = PΣVᵀ, over the singular values above the noise. It fades below the floor."""
    xp, x = step.xp, _unit(step, matrices)
    finite = xp.where(xp.isfinite(x), x, xp.zeros_like(x))  # The momentum will report a NaN.
    left, values, right = step.backend.batched(
        lambda stack: tuple(xp.linalg.svd(stack, full_matrices=False)), finite
    )
    norm = xp.linalg.vector_norm(values, axis=1, keepdims=True)
    kept = xp.astype(values * values > noise_floor(step) * norm * norm, step.dtype)
    return step.backend.matmul(left * (gain * norm * kept)[:, None, :], right)


def quintic(step: Step, matrices: Array, gain: float, steps: Sequence[Quintic]) -> Array:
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
    if backend.looks_freely(matrices) and backend.are_moderate(norms := backend.norms(matrices)):
        return matrices / norms[:, None, None]
    peak = xp.max(xp.abs(matrices), axis=(1, 2), keepdims=True) + _NORM_FLOOR
    peak = 2.0 ** (xp.floor(xp.log2(peak)) - 1)  # Dividing by a power of two rounds nothing.
    matrices = matrices / peak
    return matrices / xp.maximum(step.backend.norms(matrices)[:, None, None], _NORM_FLOOR / peak)

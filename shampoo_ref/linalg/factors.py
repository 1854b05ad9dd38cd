"""Gram matrices, mode products and norms, on stacks. Axis 0 is a block's first axis."""

import math
from collections.abc import Sequence
from typing import Any

from shampoo_ref.backend import Array, Backend


def concat(xp: Any, parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else xp.concat(parts)


def unfold(backend: Backend, stack: Array, axis: int) -> Array:
    """mat_axis: each block as a matrix whose rows run along `axis`."""
    if stack.ndim == 2:
        return stack[:, :, None]
    if stack.ndim == 3:
        return stack.mT if axis else stack
    others = (at for at in range(1, stack.ndim) if at != axis + 1)
    moved = backend.xp.permute_dims(stack, (0, axis + 1, *others))
    return backend.xp.reshape(moved, (*moved.shape[:2], math.prod(moved.shape[2:])))


def accumulate_gram(
    backend: Backend, factor: Array, keep: Array, grad: Array, weight: Array, axis: int
) -> Array:
    """keep·factor + weight·mat(G)mat(G)ᵀ. A factor that is a stack of vectors is the diagonal."""
    rows = unfold(backend, grad, axis)
    if factor.ndim == 2:
        return backend.blend(factor, keep, backend.xp.sum(rows * rows, axis=2), weight)
    return backend.blend_gram(factor, keep, rows, weight)


def mode_product(backend: Backend, stack: Array, matrix: Array, axis: int) -> Array:
    """Multiply each fibre along `axis` by `matrix`, or by a diagonal given as vectors."""
    xp = backend.xp
    blocks, *shape = stack.shape
    if matrix.ndim == 2:
        along_axis = [size if other == axis else 1 for other, size in enumerate(shape)]
        return stack * xp.reshape(matrix, (blocks, *along_axis))
    if len(shape) == 1:
        return backend.matmul(matrix, stack[:, :, None])[:, :, 0]
    if len(shape) == 2:
        return backend.matmul(stack, matrix.mT) if axis else backend.matmul(matrix, stack)
    product = backend.matmul(matrix, unfold(backend, stack, axis))
    moved_shape = (blocks, matrix.shape[1], *shape[:axis], *shape[axis + 1 :])
    order = (0, *range(2, axis + 2), 1, *range(axis + 2, stack.ndim))
    return xp.permute_dims(xp.reshape(product, moved_shape), order)


def block_norms(backend: Backend, stack: Array) -> Array:
    """Each block's Frobenius norm, without overflow or underflow in the squares."""
    if backend.looks_freely(stack):
        norms = backend.norms(stack)
        if backend.are_moderate(norms):
            return norms
    xp = backend.xp
    peaks = backend.peaks(stack) + xp.finfo(stack.dtype).smallest_normal
    each = (stack.shape[0],) + (1,) * (stack.ndim - 1)
    return peaks * backend.norms(backend.divide(stack, xp.reshape(peaks, each)))


def scale_blocks(backend: Backend, stack: Array, scales: Array) -> Array:
    """Multiply each block by its own number."""
    return stack * backend.xp.reshape(scales, (stack.shape[0],) + (1,) * (stack.ndim - 1))


def rescale(backend: Backend, stack: Array, norms: Array, wanted: Array) -> Array:
    """Take blocks from their `norms` to the `wanted` ones. A zero block stays zero."""
    if backend.are_moderate(norms) and backend.are_moderate(wanted):
        return scale_blocks(backend, stack, wanted / norms)
    xp, each = backend.xp, (stack.shape[0],) + (1,) * (stack.ndim - 1)
    # In two passes, since the ratio of the norms can overflow.
    unit = backend.divide(stack, xp.reshape(norms + xp.astype(norms == 0, norms.dtype), each))
    return scale_blocks(backend, unit, wanted)


def limit(backend: Backend, stack: Array, norms: Array, most: Array) -> Array:
    """Scale down each block whose norm is above `most`."""
    xp = backend.xp
    return scale_blocks(backend, stack, xp.where(norms > most, most / norms, xp.ones_like(most)))

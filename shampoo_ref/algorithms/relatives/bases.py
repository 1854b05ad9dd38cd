"""SOAP's bases. A solver is free to choose within a null space, and signs, so both are pinned."""

from shampoo_ref.algorithms.relatives.floor import noise_floor
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array
from shampoo_ref.linalg.roots import normalize


def eigenbasis(step: Step, factor: Array) -> Array:
    """Eigenvectors as columns, by falling eigenvalue.

    With P the projector onto the null space, the basis there is that of P·diag(1…d)·P.
    """
    xp, backend, size = step.xp, step.backend, factor.shape[1]
    factor = _normalized(step, factor)
    values, vectors = backend.eigh(factor)
    null = backend.gram(vectors * xp.astype(values <= noise_floor(step), step.dtype)[:, None, :])
    ramp = xp.arange(1, size + 1, dtype=step.dtype, device=step.device) / size
    values, vectors = backend.eigh(factor - backend.matmul(null * ramp, null))
    return _pin_signs(step, permute(step, vectors, _falling(step, values), axis=1))


def improve_basis(step: Step, factor: Array, basis: Array) -> tuple[Array, Array]:
    """Sort Q by diag(QᵀAQ), then take qr((A + cI)Q). Also returns the order of the sort.

    The shift moves no eigenvector. It keeps the old basis where AQ is only rounding noise.
    """
    xp, floor = step.xp, noise_floor(step)
    image = step.backend.matmul(_normalized(step, factor), basis)
    values = xp.sum(basis * image, axis=1)
    ranking = _falling(step, xp.maximum(values, step.zeros(1) + floor))
    shifted = permute(step, step.backend.blend(image, 1, basis, floor), ranking, axis=1)
    improved = step.backend.batched(lambda matrices: xp.linalg.qr(matrices)[0], shifted)
    return _pin_signs(step, improved), ranking


def permute(step: Step, stack: Array, order: Array, axis: int) -> Array:
    """Reorder each block along `axis`, by its own row of `order`."""
    along_axis = [size if other == axis else 1 for other, size in enumerate(stack.shape[1:])]
    indices = step.xp.broadcast_to(step.xp.reshape(order, (step.blocks, *along_axis)), stack.shape)
    return step.xp.take_along_axis(stack, indices, axis=axis + 1)


def _normalized(step: Step, factor: Array) -> Array:
    return normalize(step.backend, factor, step.xp.finfo(step.dtype).smallest_normal)[0]


def _falling(step: Step, values: Array) -> Array:
    return step.xp.argsort(-values, axis=1, stable=True)


def _pin_signs(step: Step, basis: Array) -> Array:
    """Make Σⱼ qⱼ/(j + π) positive. Signs change no update, but this makes states comparable."""
    xp = step.xp
    weights = 1 / (xp.arange(basis.shape[1], dtype=step.dtype, device=step.device) + xp.pi)
    leaning = weights[None, :] @ basis
    return basis * xp.copysign(xp.ones_like(leaning), leaning)

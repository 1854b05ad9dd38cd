"""The specification's primitives. A factor or a matrix with one axis is a diagonal."""

import numpy as np

from shampoo_ref.conformance.oracle.arithmetic import Arithmetic, Exact, Number, exact, mp, norm

_RAISED_FLOOR = 2.0**-42
_QUIET = 16


def unfold(tensor: Exact, axis: int) -> Exact:
    """Row j holds every entry with index j on the axis."""
    return np.array([np.take(tensor, [j], axis).ravel() for j in range(tensor.shape[axis])])


def gram_update(
    ar: Arithmetic, factor: Exact, gradient: Exact, axis: int, keep: Number, weight: Number
) -> Exact:
    rows = unfold(gradient, axis)
    gram = ar.matmul(rows, rows.T)
    updated: Exact = factor * keep + (gram if factor.ndim == 2 else gram.diagonal()) * weight
    return updated


def inverse_root(ar: Arithmetic, factor: Exact, exponent: Number, eps: Number) -> Exact:
    if factor.ndim == 1:
        return np.array([(entry + eps) ** -exponent for entry in factor])
    ridge = max(eps, max(4 * ar.u, _RAISED_FLOOR) * norm(factor))
    if ridge > eps:
        ar.rules.add("ridge_rule" if 4 * ar.u >= _RAISED_FLOOR else "raised_ridge_rule")
    values, vectors = ar.eigh(factor)
    powers = np.array([(max(value, 0) + ridge) ** -exponent for value in values])
    return ar.matmul(vectors * powers, vectors.T)


def mode_product(ar: Arithmetic, tensor: Exact, matrix: Exact, axis: int) -> Exact:
    rows = unfold(tensor, axis)
    rows = ar.matmul(matrix, rows) if matrix.ndim == 2 else rows * matrix[:, None]
    slice_shape = (*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :])
    return np.concatenate([row.reshape(slice_shape) for row in rows], axis)


def cap(
    ar: Arithmetic, state: dict[str, Exact], refreshes: bool, direction: Exact, shortest: Number
) -> Exact:
    """The cap on stale roots, with the quiet rule. Fresh roots would give at least `shortest`."""
    size, most = norm(direction), state.get("refresh_norm", exact(0)).item()
    if refreshes and size * _QUIET >= most:
        most = size
    elif refreshes:
        ar.rules.add("quiet_rule")
    elif min(size, shortest) > most * _QUIET:
        ar.rules.add("quiet_rule")
        most = min(size, shortest)
    state["refresh_norm"] = exact(most)
    return direction * (most / size) if size > most else direction


def least_gain(factor: Exact, exponent: Number, eps: Number) -> Number:
    """(trace + ε)^(−e), since no eigenvalue is above the trace."""
    return (mp.fsum(factor if factor.ndim == 1 else factor.diagonal()) + eps) ** -exponent


PRIMITIVES = {function.__name__: function for function in (gram_update, inverse_root, mode_product)}

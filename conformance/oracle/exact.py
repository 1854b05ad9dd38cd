"""What the mpmath oracles share: their arithmetic, their primitives, and how they run a case."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike, NDArray

from shampoo_ref.conformance.model import PARAM_DTYPE, STATE_DTYPE, Case, Profile, Rule

# The oracle's numbers: NumPy object arrays of mpmath floats.

mp = mpmath.MPContext()  # Our own, so that the user's precision is untouched.
mp.dps = 50

Exact = NDArray[np.object_]
Number = Any


def exact(values: ArrayLike) -> Exact:
    return np.asarray(np.frompyfunc(mp.mpf, 1, 1)(np.asarray(values, dtype=object)), dtype=object)


def zeros(*shape: int) -> Exact:
    return exact(np.zeros(shape))


def norm(array: Exact) -> Number:
    """The Frobenius norm."""
    return mp.sqrt(mp.fsum(array.flat, squared=True))


class Arithmetic:
    """Exact products and eigendecompositions. An oracle sends all of its own through here.

    `u` is the state dtype's machine epsilon. An oracle adds to `rules` each rule that takes effect.
    """

    def __init__(self, profile: Profile = "float64") -> None:
        self.u: Number = mp.mpf(float(np.finfo(STATE_DTYPE[profile]).eps))
        self.rules: set[Rule] = set()

    def option(self, value: float) -> Number:
        return mp.mpf(value)

    def stored(self, array: Exact) -> Exact:
        """`array` as the state's dtype would hold it."""
        return array

    def stored_param(self, array: Exact) -> Exact:
        return array

    def matmul(self, left: Exact, right: Exact) -> Exact:
        """The product of two matrices."""
        columns = right.T.tolist()
        return np.array([[mp.fdot(row, column) for column in columns] for row in left.tolist()])

    def eigh(self, matrix: Exact) -> tuple[Exact, Exact]:
        """Ascending eigenvalues, and eigenvectors as columns."""
        values, vectors = mp.eigsy(mp.matrix(matrix.tolist()))
        return exact(values.tolist())[:, 0], exact(vectors.tolist())


class Perturbed(Arithmetic):
    """The same operations, with random errors of the size that the profile's rounding makes.

    Products and eigendecompositions run in float64, whose own rounding is no larger.
    """

    def __init__(self, profile: Profile, seed: int) -> None:
        super().__init__(profile)
        self._state = np.finfo(STATE_DTYPE[profile])
        self._param = np.finfo(PARAM_DTYPE[profile])
        self._random = np.random.default_rng(seed)

    def option(self, value: float) -> Number:
        return mp.mpf(float(self._state.dtype.type(value)))

    def stored(self, array: Exact) -> Exact:
        return exact(array + array * exact(self._noise(array.shape)))

    def stored_param(self, array: Exact) -> Exact:
        return exact(array + array * exact(self._noise(array.shape, float(self._param.eps))))

    def matmul(self, left: Exact, right: Exact) -> Exact:
        a, b = left.astype(float), right.astype(float)
        sizes = np.abs(a) @ np.abs(b)
        return exact(a @ b + sizes * self._noise(sizes.shape))

    def eigh(self, matrix: Exact) -> tuple[Exact, Exact]:
        a = matrix.astype(float)
        # Solvers are accurate relative to the whole matrix, but they leave a diagonal one as it is.
        sizes = np.abs(a) if np.array_equal(a, np.diag(a.diagonal())) else np.linalg.norm(a, 2)
        values, vectors = np.linalg.eigh(a + sizes * self._noise(a.shape))
        sizes = np.abs(vectors) if np.ndim(sizes) else 1
        return exact(values), exact(vectors + sizes * self._noise(a.shape))

    def _noise(self, shape: tuple[int, ...], u: float | None = None) -> NDArray[np.float64]:
        return self._random.uniform(-1, 1, shape) * (u or float(self.u))


# The specification's primitives. A factor or a matrix with one axis is a diagonal.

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


# Run a case through an oracle: merge the axes, cut blocks, and step each block on its own.


@dataclasses.dataclass
class Block:
    """One block on step k. `state` is empty before step 1, and the oracle writes into it.

    `options` holds only what the case lists, with each float as an mpmath number.
    """

    algorithm: str
    options: dict[str, Any]
    k: int
    param: Exact
    grad: Exact
    state: dict[str, Exact]

    def refuse_all_but(self, *known: str) -> None:
        """An option that was passed over would make the expected values wrong."""
        if lacking := self.options.keys() - {"lr", "weight_decay", "merge", *known}:
            names = ", ".join(sorted(lacking))
            raise ValueError(f"the mpmath oracle of {self.algorithm} lacks {names}")


# Takes one step, and returns the update Δ.
Oracle = Callable[[Arithmetic, Block], Exact]


def run(oracle: Oracle, ar: Arithmetic, case: Case) -> list[dict[str, Exact]]:
    """Each step's outputs. A step case also gives the state after its last step."""
    options = {
        n: _option(ar, x) for n, x in case.options.items() if n not in ("batch_axes", "block_size")
    }
    if case.tier == "primitive":
        operands = {name: exact(array.numpy()) for name, array in case.operands.items()}
        primitive: Callable[..., Exact] = PRIMITIVES[case.algorithm]
        return [{"result": ar.stored(primitive(ar, **operands, **options))}]

    shape = case.start().shape
    param = exact(case.start()).ravel()
    given = {name: exact(array.numpy()) for name, array in case.state.items()}
    blocks = [(index, dict(given)) for index in block_indices(shape, case.options)]
    outputs = []
    for k, gradient in enumerate(case.gradients, case.steps_taken + 1):
        grad, update = exact(gradient.numpy()).ravel(), zeros(len(param))
        for index, state in blocks:
            block = Block(case.algorithm, options, k, param[index], ar.stored(grad[index]), state)
            update[index] = ar.stored(oracle(ar, block))
            state.update({name: ar.stored(exact(entry)) for name, entry in state.items()})
        # Most ports can only read the update as a difference of two rounded parameters.
        before, param = param, np.where(update == 0, param, ar.stored_param(param + update))
        outputs.append({"update": np.reshape(param - before, shape)})
    if case.tier == "step":
        ((_, state),) = blocks
        outputs[-1] |= state
    return outputs


def merged_shape(shape: tuple[int, ...], merge: int | str | None) -> tuple[int, ...]:
    if merge == "first" and len(shape) > 2:
        return shape[0], math.prod(shape[1:])
    if merge == "last" and len(shape) > 2:
        return math.prod(shape[:-1]), shape[-1]
    if isinstance(merge, int):
        rest, shape = [length for length in shape if length != 1], ()
        while rest:
            length = rest.pop()
            while rest and rest[-1] * length <= merge:
                length *= rest.pop()
            shape = (length, *shape)
    return shape or (1,)


def array_shape(shape: tuple[int, ...], options: Mapping[str, Any]) -> tuple[int, ...]:
    """The merged shape of each of the arrays that the batch axes count."""
    batch = [axis % len(shape) for axis in options.get("batch_axes") or ()]
    rest = tuple(length for axis, length in enumerate(shape) if axis not in batch)
    return merged_shape(rest, options.get("merge"))


def block_indices(shape: tuple[int, ...], options: Mapping[str, Any]) -> list[NDArray[np.intp]]:
    """For each block, where its entries lie in the flattened parameter."""
    batch, merged = options.get("batch_axes") or [], array_shape(shape, options)
    places = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), batch, range(len(batch)))
    sizes = options.get("block_size")
    pieces = list(map(_pieces, merged, sizes if isinstance(sizes, list) else [sizes] * len(merged)))
    arrays = places.reshape(math.prod(places.shape[: len(batch)]), *merged)
    return [array[index] for array in arrays for index in itertools.product(*pieces)]


def _pieces(length: int, size: int | list[int] | None) -> list[slice]:
    if isinstance(size, list):
        return [slice(sum(size[:at]), sum(size[: at + 1])) for at in range(len(size))]
    size = size or max(length, 1)
    return [slice(at, at + size) for at in range(0, length, size)]


def _option(ar: Arithmetic, value: Any) -> Any:
    if isinstance(value, list):
        return [_option(ar, item) if isinstance(item, list) else ar.option(item) for item in value]
    return ar.option(value) if isinstance(value, float) else value

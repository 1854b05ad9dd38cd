"""The oracle's numbers: NumPy object arrays of mpmath floats."""

from typing import Any

import mpmath
import numpy as np
from numpy.typing import ArrayLike, NDArray

from shampoo_ref.conformance.model import PARAM_DTYPE, STATE_DTYPE, Profile, Rule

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

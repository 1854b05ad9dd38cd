"""The part of SOAP's update that does not depend on the basis of a null space.

Until the first refresh, SOAP is Adam on each entry of QᵀGQ′ apart. So the entries whose basis
vectors the first gradient determines are the same whatever the other vectors are.
"""

import numpy as np

from shampoo_ref.conformance.identify.prediction import Model
from shampoo_ref.conformance.model import Floats

# Below this share of the largest eigenvalue, float32 determines an eigenvector poorly.
_SETTLED = 1e-3


class SettledPart:
    def __init__(self, model: Model, epsilon: float) -> None:
        """`model` has taken step 1, and `epsilon` is that of the run's arithmetic."""
        self._port = model.port
        self._bases: list[tuple[Floats, dict[int, Floats]]] = []
        self.has_null_space = False
        for index, state, _ in model.run.blocks:
            bases = {}
            for axis in range(index.ndim):
                if (factor := state.get(f"factor{axis}")) is not None:
                    values, vectors = np.linalg.eigh(factor)
                    bases[axis] = (vectors * (values > _SETTLED * values[-1])).T
                    # One null vector alone leaves only a sign to choose, which has no effect.
                    self.has_null_space |= bool(np.any(values[1:2] <= epsilon**0.75 * values[-1]))
            self._bases.append((index, bases))

    @property
    def rotates(self) -> bool:
        return any(bases for _, bases in self._bases)

    def __call__(self, update: Floats) -> Floats:
        """The update's coordinates along the settled basis vectors."""
        parts = [self._port.multiply(update.ravel()[index], bases) for index, bases in self._bases]
        return np.concatenate(parts, axis=None)

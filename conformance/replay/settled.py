"""The part of SOAP's update that does not depend on the basis of a null space.

Until the first refresh, SOAP is Adam on each entry of QᵀGQ′ apart. So the entries whose basis
vectors the first gradient determines are the same whatever the other vectors are.
"""

import array_api_compat.numpy
import numpy as np

from shampoo_ref.backend import Backend
from shampoo_ref.conformance.replay.reference import Floats
from shampoo_ref.linalg.factors import mode_product
from shampoo_ref.runtime.blocks import gather
from shampoo_ref.runtime.layout import Stack
from shampoo_ref.runtime.state import State

# Below this share of the largest eigenvalue, float32 determines an eigenvector poorly.
_SETTLED = 1e-3


class SettledPart:
    def __init__(self, state: State, epsilon: float) -> None:
        """`state` is that after step 1, and `epsilon` that of the run's arithmetic."""
        self._backend = Backend(array_api_compat.numpy)
        self._bases: list[tuple[Stack, dict[int, Floats]]] = []
        self.has_null_space = False
        for stack, _, entries, *_ in state.stacks:
            bases = {}
            for axis in range(len(stack.block)):
                if (factor := entries.get(f"factor{axis}")) is not None:
                    values, vectors = np.linalg.eigh(factor.astype(np.float64))
                    largest = values[:, -1:]
                    bases[axis] = (vectors * (values > _SETTLED * largest)[:, None, :]).mT
                    # One null vector alone leaves only a sign to choose, which has no effect.
                    self.has_null_space |= bool(np.any(values[:, 1:2] <= epsilon**0.75 * largest))
            self._bases.append((stack, bases))

    def __call__(self, update: Floats) -> Floats:
        """The update's coordinates along the settled basis vectors."""
        parts = []
        for stack, bases in self._bases:
            blocks = gather(self._backend, stack, [update], np.float64)
            for axis, basis in bases.items():
                blocks = mode_product(self._backend, blocks, basis, axis)
            parts.append(np.ravel(blocks))
        return np.concatenate(parts)

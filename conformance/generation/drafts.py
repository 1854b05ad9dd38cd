"""How a family writes its cases: inputs only. Expected values and tolerances are derived."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shampoo_ref.conformance.model import Array, Case, Floats, Profile, Tier


@dataclasses.dataclass(frozen=True)
class Draft:
    """A case before the oracle has run. It loses those `profiles` that it is unfit for.

    The first `warm_up` gradients of a step case only make its state, which is rounded to float32.
    """

    case: Case
    about: str
    profiles: tuple[Profile, ...] = ("float64", "float32")
    warm_up: int = 0


@dataclasses.dataclass(frozen=True)
class Drafter:
    """Drafts one algorithm's cases, with the id `algorithm/tier/name`.

    `options` go into every case. Random inputs depend on the id and the seed alone.
    """

    algorithm: str
    seed: int
    options: dict[str, Any]
    profiles: tuple[Profile, ...] = ("float64", "float32")

    def only(self, *profiles: Profile) -> "Drafter":
        return dataclasses.replace(self, profiles=profiles)

    def random(self, name: str, *shape: int) -> Floats:
        """Standard normal numbers that float32 holds exactly."""
        key = zlib.crc32(f"{self.algorithm}/{name}".encode())
        return single(np.random.default_rng([self.seed, key]).standard_normal(shape))

    def trajectory(
        self,
        name: str,
        about: str,
        shape: Sequence[int] = (),
        steps: int = 4,
        *,
        gradients: ArrayLike | None = None,
        param: ArrayLike | None = None,
        **options: Any,
    ) -> Draft:
        """Give a `shape` for random gradients, or else `gradients` with the steps along axis 0."""
        grads = self.random(name, steps, *shape) if gradients is None else np.asarray(gradients)
        if param is None:  # Small, so that its rounding does not hide the update.
            param = self.random(f"{name}/param", *grads.shape[1:]) / 8
        arrays = {"param": Array.of(param), "gradients": [Array.of(grad) for grad in grads]}
        return Draft(self._case("trajectory", name, options, **arrays), about, self.profiles)

    def step(
        self, name: str, about: str, shape: Sequence[int] = (), k: int = 4, **keywords: Any
    ) -> Draft:
        """The last of a `trajectory` of `k` steps, from the state that the others leave."""
        whole = self.trajectory(name, about, shape, k, **keywords).case
        case = self._case("step", name, whole.options, param=whole.param, gradients=whole.gradients)
        return Draft(case, about, self.profiles, warm_up=len(whole.gradients) - 1)

    def primitive(
        self, name: str, about: str, operands: dict[str, Floats], **options: Any
    ) -> Draft:
        arrays = {operand: Array.of(values) for operand, values in operands.items()}
        return Draft(self._case("primitive", name, options, operands=arrays), about, self.profiles)

    def _case(self, tier: Tier, name: str, options: dict[str, Any], **arrays: Any) -> Case:
        merged = {
            option: list(value) if isinstance(value, tuple) else value
            for option, value in (self.options | options).items()
        }
        identifier = f"{self.algorithm}/{tier}/{name}"
        return Case(id=identifier, tier=tier, algorithm=self.algorithm, options=merged, **arrays)


def single(values: ArrayLike) -> Floats:
    """Rounded to float32. Only a case whose inputs are all such can join every profile."""
    return np.asarray(values, dtype=np.float32).astype(np.float64)

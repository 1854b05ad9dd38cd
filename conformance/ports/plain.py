"""The base of each family's plain NumPy port. A wrong port overrides one small method."""

import abc
import itertools
import math
from typing import Any, ClassVar

import numpy as np

from shampoo_ref.conformance.model import (
    PARAM_DTYPE,
    PROFILES,
    RULES,
    STATE_DTYPE,
    TIERS,
    Case,
    Floats,
    Outputs,
    Profile,
)
from shampoo_ref.conformance.port import Capabilities, Port

Shape = tuple[int, ...]


class PlainPort(Port):
    """While `step` runs, the attributes describe one block. `state` is empty before step 1."""

    algorithms: ClassVar[dict[str, list[str] | None]]
    # The profiles in which a mistake must be caught.
    wrong_in: ClassVar[tuple[Profile, ...]] = ("float64", "float32")

    algorithm: str
    options: dict[str, Any]
    dtype: np.dtype[Any]
    k: int
    state: dict[str, Floats]

    @abc.abstractmethod
    def step(self, param: Floats, grad: Floats) -> Floats:
        """Advance `self.state`, and return the block's update. All are in `self.dtype`."""

    def capabilities(self) -> Capabilities:
        return Capabilities(
            name=type(self).__name__,
            algorithms=self.algorithms,
            tiers=list(TIERS),
            profiles=list(PROFILES),
            rules=list(RULES),
            protocol=2,
        )

    def answer(self, case: Case, profile: Profile) -> Outputs:
        self.algorithm, self.options = case.algorithm, dict(case.options)
        self.dtype = self.state_dtype(profile)
        with np.errstate(all="ignore"):
            if case.tier == "primitive":
                operands = {name: array.numpy(self.dtype) for name, array in case.operands.items()}
                return [{"result": getattr(self, case.algorithm)(**operands, **self.options)}]
            return self._train(case, PARAM_DTYPE[profile])

    def _train(self, case: Case, dtype: str) -> Outputs:
        tracks = case.tracks()
        outputs: Outputs = [{} for _ in tracks[0].gradients]
        skipped = {
            at
            for track in tracks
            for at, grad in enumerate(track.gradients)
            if grad and "on_nonfinite" in case.options and not np.isfinite(grad.numpy()).all()
        }
        for track in tracks:
            self.options, self.k, shape = (
                case.options | track.options,
                case.steps_taken,
                track.param.shape,
            )
            param = track.param.numpy(dtype).ravel()
            given = {name: array.numpy(self.dtype) for name, array in case.state.items()}
            blocks = [
                (index, self.first_state(given, param[index])) for index in self.places(shape)
            ]
            for at, gradient in enumerate(track.gradients):
                before = param.astype(float)
                self.follow(case.scheduled(at))
                if gradient and at not in skipped:
                    self.k, grad = self.k + 1, gradient.numpy(self.dtype).reshape(param.shape)
                    for index, self.state in blocks:
                        param[index] += self.step(param[index].astype(self.dtype), grad[index])
                outputs[at][track.name] = (param - before).reshape(shape)
        return [outputs[0] | self.state] if case.tier == "step" else outputs

    def first_state(self, given: dict[str, Floats], block: Floats) -> dict[str, Floats]:
        return dict(given)

    def follow(self, scheduled: dict[str, Any]) -> None:
        self.options.update(scheduled)

    # Shapes

    def places(self, shape: Shape) -> list[Floats]:
        """For each block, where its entries lie in the flattened parameter."""
        arrays = self.unstack(np.arange(math.prod(shape)).reshape(shape))
        merged = [array.reshape(self.merged_shape(array.shape)) for array in arrays]
        return [array[index] for array in merged for index in self.blocks(array.shape)]

    def unstack(self, array: Floats) -> list[Floats]:
        batch = self.options.get("batch_axes", [])
        moved = np.moveaxis(array, batch, range(len(batch)))
        return [moved[(*index, ...)] for index in np.ndindex(moved.shape[: len(batch)])]

    def merged_shape(self, shape: Shape) -> Shape:
        merge = self.options.get("merge")
        if isinstance(merge, int):
            return self.join([length for length in shape if length != 1], merge) or (1,)
        if merge is None or len(shape) <= 2:
            return shape or (1,)
        split = 1 if merge == "first" else len(shape) - 1
        return math.prod(shape[:split]), math.prod(shape[split:])

    def join(self, lengths: list[int], limit: int) -> Shape:
        if len(lengths) < 2:
            return tuple(lengths)
        *rest, left, right = lengths
        if left * right <= limit:
            return self.join([*rest, left * right], limit)
        return (*self.join([*rest, left], limit), right)

    def blocks(self, shape: Shape) -> list[tuple[slice, ...]]:
        edges = []
        for length, size in zip(shape, self.block_sizes(len(shape)), strict=True):
            if isinstance(size, list):
                edges.append(itertools.pairwise(itertools.accumulate(size, initial=0)))
            else:
                edges.append(itertools.pairwise([*self.cuts(length, size or length or 1), length]))
        return list(itertools.product(*(itertools.starmap(slice, pairs) for pairs in edges)))

    def block_sizes(self, order: int) -> list[Any]:
        sizes = self.options.get("block_size")
        return sizes if isinstance(sizes, list) else [sizes] * order

    def cuts(self, length: int, size: int) -> list[int]:
        """Where an axis's pieces start."""
        return list(range(0, length, size))

    # Arithmetic

    def state_dtype(self, profile: Profile) -> np.dtype[Any]:
        return np.dtype(STATE_DTYPE[profile])

    @property
    def u(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def matmul(self, left: Floats, right: Floats) -> Floats:
        product: Floats = left @ right
        return product

    def eigh(self, matrix: Floats) -> tuple[Floats, Floats]:
        return np.linalg.eigh(matrix)

    def norm(self, array: Floats) -> float:
        return math.hypot(*array.ravel().tolist())

    # Primitives

    def unfold(self, tensor: Floats, axis: int) -> Floats:
        return np.moveaxis(tensor, axis, 0).reshape(tensor.shape[axis], -1)

    def gram_update(
        self, factor: Floats, gradient: Floats, axis: int, keep: float, weight: float
    ) -> Floats:
        rows = self.unfold(gradient, axis)
        gram = self.matmul(rows, rows.T)
        return keep * factor + weight * (gram if factor.ndim == 2 else gram.diagonal())

    def ridge(self, factor: Floats, eps: float) -> float:
        return max(eps, max(4 * self.u, 2.0**-42) * self.norm(factor))

    def power(self, values: Floats, exponent: float, ridge: float) -> Floats:
        powers: Floats = (np.maximum(values, 0) + ridge) ** -exponent
        return powers

    def raised_eps(self, factor: Floats, eps: float) -> float:
        return float(max(eps, self.options.get("relative_ridge", 0) * self.norm(factor)))

    def inverse_root(self, factor: Floats, exponent: float, eps: float) -> Floats:
        if factor.ndim == 1:
            return self.power(factor, exponent, eps)
        values, vectors = self.eigh(factor)
        powers = self.power(values, exponent, self.ridge(factor, eps))
        return self.matmul(vectors * powers, vectors.T)

    def mode_product(self, tensor: Floats, matrix: Floats, axis: int) -> Floats:
        moved = np.moveaxis(tensor, axis, 0)
        rows = moved.reshape(len(moved), -1)
        rows = self.matmul(matrix, rows) if matrix.ndim == 2 else matrix[:, None] * rows
        return np.moveaxis(rows.reshape(moved.shape), 0, axis)

    # Grafting

    def graft(self, direction: Floats, grafted: Floats) -> Floats:
        return self.with_norm(direction, self.norm(grafted))

    def graft_beta(self) -> float:
        return float(self.options.get("graft_beta", self.options.get("betas", [0.999])[-1]))

    def grafted(self, method: str, grad: Floats, signal: Floats) -> Floats:
        signal = float(self.options.get("graft_gain", 1)) * signal
        if method == "sgd":
            return signal
        keep, weight = (1, 1) if method == "adagrad" else (self.graft_beta(), 1 - self.graft_beta())
        squares = self.state["squares"] = keep * self.state.get("squares", 0) + weight * grad**2
        corrected = squares / self.squares_correction(method)
        return signal / self.denominator(corrected, self.options.get("graft_eps", 1e-8))

    def squares_correction(self, method: str) -> float:
        return 1 - self.graft_beta() ** self.k if method == "adam" else 1

    def denominator(self, squares: Floats, eps: float) -> Floats:
        return np.asarray(np.sqrt(squares) + eps)

    # Stale roots

    def refreshes(self) -> bool:
        every, start = self.options.get("refresh_every", 1), self.options.get("start_step")
        if start:
            return bool(self.k == start or (self.k > start and self.k % every == 0))
        return bool(self.k <= every or self.k % every == 0)

    def has_started(self) -> bool:
        return bool(self.k >= self.options.get("start_step", 1))

    def capped(self, direction: Floats, refreshes: bool, shortest: float) -> Floats:
        size, before = self.norm(direction), float(self.state.get("refresh_norm", 0))
        most = (
            self.recorded(before, size) if refreshes else self.raised(before, min(size, shortest))
        )
        self.state["refresh_norm"] = np.asarray(most, self.dtype)
        return self.limit(direction, most)

    def recorded(self, before: float, size: float) -> float:
        return before if 16 * size < before else size

    def raised(self, before: float, shortest: float) -> float:
        return shortest if shortest > 16 * before else before

    def least_gain(self, factor: Floats, exponent: float, eps: float) -> float:
        trace = np.float64(factor.trace() if factor.ndim == 2 else factor.sum())
        return float(((1 + self.options.get("relative_ridge", 0)) * trace + eps) ** -exponent)

    def limit(self, direction: Floats, norm: float) -> Floats:
        return self.with_norm(direction, min(norm, self.norm(direction)))

    def with_norm(self, direction: Floats, norm: float) -> Floats:
        return direction * (norm / (self.norm(direction) or 1))

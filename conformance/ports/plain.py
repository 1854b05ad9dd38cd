"""The base of each family's plain NumPy port.

A mistake, a convention and an arithmetic each override a few of its small methods, so they combine.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from shampoo_ref.conformance.model import (
    FEATURES,
    PARAM_DTYPE,
    PROFILES,
    RULES,
    STATE_DTYPE,
    TIERS,
    Case,
    Floats,
    NarrowDtype,
    Outputs,
    Profile,
    narrowed,
)
from shampoo_ref.conformance.port import Capabilities, Port

Shape = tuple[int, ...]


class Block(NamedTuple):
    """`places` says where its entries lie in the flattened parameter."""

    places: Floats
    state: dict[str, Floats]
    shape: Shape


@dataclasses.dataclass
class Run:
    """One parameter's blocks, the number of steps that it has taken, and a 16-bit one's carry."""

    blocks: list[Block]
    steps: int
    carry: Floats | float = 0.0


class PlainPort(Port):
    """While `step` runs, the attributes describe one block. `state` is empty before step 1."""

    algorithms: ClassVar[dict[str, list[str] | None]]
    # The profiles in which a mistake must be caught.
    wrong_in: ClassVar[tuple[Profile, ...]] = ("float64", "float32")

    algorithm: str
    options: dict[str, Any]
    dtype: np.dtype[Any]
    k: int
    block: Block
    state: dict[str, Floats]

    def __init__(self) -> None:
        self.conventions: dict[str, Any] = {}

    @abc.abstractmethod
    def direction(self, grad: Floats) -> Floats:
        """Advance `self.state`, and return the block's U. Both are in `self.dtype`."""

    def capabilities(self) -> Capabilities:
        return Capabilities(
            name=type(self).__name__,
            algorithms=self.algorithms,
            tiers=list(TIERS),
            profiles=list(PROFILES),
            rules=list(RULES),
            protocol=2,
            features=list(FEATURES),
        )

    def answer(self, case: Case, profile: Profile) -> Outputs:
        self.prepare(case.algorithm, case.options, profile)
        with np.errstate(all="ignore"):
            if case.tier == "primitive":
                operands = {name: array.numpy(self.dtype) for name, array in case.operands.items()}
                return [{"result": getattr(self, case.algorithm)(**operands, **self.options)}]
            return self._train(case, self.param_dtype(profile))

    def prepare(self, algorithm: str, options: dict[str, Any], profile: Profile) -> None:
        self.algorithm, self.dtype = algorithm, self.state_dtype(profile)
        self.options = self.read(options)

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options as this port takes them."""
        return dict(options)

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
            self.options = self.read(case.options | track.options)
            param = track.param.numpy(dtype).ravel()
            given = {name: array.numpy(self.dtype) for name, array in case.state.items()}
            run = Run(self.cut(track.param.shape, given), case.steps_taken)
            for at, gradient in enumerate(track.gradients):
                moved = np.zeros(param.shape)
                self.follow(case.scheduled(at))
                if at in case.resume_after:
                    run = self.resumed(run)
                if gradient and at not in skipped:
                    grad = gradient.numpy(self.dtype).reshape(param.shape)
                    if case.param_dtype:
                        moved = self.move_with_carry(run, param, grad, case.param_dtype)
                    else:
                        moved = self.move(param, self.advance(run, param.astype(self.dtype), grad))
                outputs[at][track.name] = moved.reshape(track.param.shape)
        return [outputs[0] | self.state] if case.tier == "step" else outputs

    def move(self, param: Floats, update: Floats) -> Floats:
        """Add the update to the parameter, and return how far that has moved."""
        before = param.astype(float)
        param += update
        return np.asarray(param - before)

    def move_with_carry(self, run: Run, param: Floats, grad: Floats, dtype: NarrowDtype) -> Floats:
        """Take a step of a 16-bit parameter, and return how far that has moved."""
        before = param.astype(float)
        carried = (before + run.carry).astype(self.dtype)
        exact = np.where(narrowed(carried, dtype) == before, carried, before).astype(self.dtype)
        target = self.target(exact, self.advance(run, exact, grad))
        param[:] = narrowed(before + narrowed(narrowed(target, dtype) - before, dtype), dtype)
        run.carry = self.kept_carry(target - param, dtype)
        return np.asarray(param - before)

    def target(self, param: Floats, update: Floats) -> Floats:
        """T, which is about to be rounded to 16 bits."""
        return np.asarray(param + update)

    def kept_carry(self, dropped: Floats, dtype: NarrowDtype) -> Floats:
        return dropped.astype(np.float32)

    def resumed(self, run: Run) -> Run:
        """What is left of a run once it has been saved and loaded."""
        return run

    def advance(self, run: Run, param: Floats, grad: Floats) -> Floats:
        """The update of one step. The three arrays are flat."""
        run.steps += 1
        update: Floats = np.zeros_like(grad)
        for block in run.blocks:
            self.k, self.block, self.state = run.steps, block, block.state
            update[block.places] = self.step(param[block.places], grad[block.places])
        return update

    def step(self, param: Floats, grad: Floats) -> Floats:
        return self.update(param, self.direction(grad))

    def update(self, param: Floats, direction: Floats) -> Floats:
        return np.asarray(-self.lr * (direction + self.weight_decay * param))

    def first_state(self, given: dict[str, Floats], block: Floats) -> dict[str, Floats]:
        return dict(given)

    def follow(self, scheduled: dict[str, Any]) -> None:
        self.options.update(self.read(scheduled))

    # Options

    @property
    def lr(self) -> float:
        return float(self.options.get("lr", 1e-3))

    @property
    def weight_decay(self) -> float:
        return float(self.options.get("weight_decay", 0))

    @property
    def eps(self) -> float:
        default = 1e-8 if self.algorithm in ("soap", "muon") else 1e-12
        return float(self.options.get("eps", default))

    def betas(self) -> tuple[float, float]:
        theta, beta = self.options.get("betas", (0.95, 0.95))
        return theta, beta

    # Shapes

    def cut(self, shape: Shape, given: dict[str, Floats]) -> list[Block]:
        return [
            Block(index, self.first_state(given, index), index.shape)
            for index in self.places(shape)
        ]

    def length(self, array: Floats, axis: int) -> int:
        """The length of an axis, wherever the step depends on it."""
        return int(array.shape[axis])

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

    def param_dtype(self, profile: Profile) -> str:
        return PARAM_DTYPE[profile]

    def stored(self, value: Any) -> Any:
        """A result as the state holds it."""
        return value

    @property
    def u(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def matmul(self, left: Floats, right: Floats) -> Floats:
        product: Floats = left @ right
        return product

    def gram(self, rows: Floats) -> Floats:
        return self.matmul(rows, rows.T)

    def eigh(self, matrix: Floats) -> tuple[Floats, Floats]:
        return np.linalg.eigh(matrix)

    def norm(self, array: Floats) -> float:
        return frobenius(array)

    # Primitives

    def unfold(self, tensor: Floats, axis: int) -> Floats:
        return _to_front(tensor, axis).reshape(tensor.shape[axis], -1)

    def gram_update(
        self, factor: Floats, gradient: Floats, axis: int, keep: float, weight: float
    ) -> Floats:
        rows = self.unfold(gradient, axis)
        gram = self.gram(rows) if factor.ndim == 2 else np.sum(rows**2, axis=1)
        return np.asarray(self.stored(keep * factor + weight * gram))

    def ridge(self, factor: Floats, eps: float) -> float:
        return max(eps, max(4 * self.u, 2.0**-42) * self.norm(factor))

    def power(self, values: Floats, exponent: float, ridge: float) -> Floats:
        powers: Floats = (np.maximum(values, 0) + ridge) ** -exponent
        return powers

    def raised_eps(self, factor: Floats, eps: float) -> float:
        share = self.options.get("relative_ridge", 0)
        return float(max(eps, share * self.norm(factor))) if share else eps

    def inverse_root(self, factor: Floats, exponent: float, eps: float) -> Floats:
        if factor.ndim == 1:
            return self.power(factor, exponent, eps)
        values, vectors = self.eigh(factor)
        powers = self.power(values, exponent, self.ridge(factor, eps))
        return self.matmul(vectors * powers, vectors.T)

    def mode_product(self, tensor: Floats, matrix: Floats, axis: int) -> Floats:
        moved = tensor.swapaxes(0, axis)
        rows = moved.reshape(len(moved), -1)
        rows = self.matmul(matrix, rows) if matrix.ndim == 2 else matrix[:, None] * rows
        return rows.reshape(moved.shape).swapaxes(0, axis)

    def multiply(self, tensor: Floats, matrices: dict[int, Floats]) -> Floats:
        for axis, matrix in matrices.items():
            tensor = self.mode_product(tensor, matrix, axis)
        return tensor

    # Averages

    def accumulated(self, name: str, new: Floats, keep: float, weight: float) -> Floats:
        self.state[name] = self.stored(keep * self.state.get(name, 0) + weight * new)
        return self.state[name]

    def correction(self, decay: float, steps: int) -> float:
        return float(1 - self.stored(decay**steps))

    def signal(self, grad: Floats) -> Floats:
        momentum = self.stored(self.blend(self.state.get("momentum", 0), grad))
        self.state["momentum"] = momentum
        signal = self.look_ahead(momentum, grad) if self.uses_nesterov() else momentum
        return np.asarray(signal / self.signal_correction())

    def blend(self, momentum: Any, grad: Floats) -> Floats:
        theta = self.betas()[0]
        return np.asarray(theta * momentum + (1 - theta) * grad)

    def look_ahead(self, momentum: Floats, grad: Floats) -> Floats:
        return self.blend(momentum, grad)

    def uses_nesterov(self) -> bool:
        return bool(self.options.get("nesterov"))

    def corrects_signal(self) -> bool:
        return bool(self.options.get("bias_correction") or self.options.get("diagonal"))

    def signal_correction(self) -> float:
        if not self.corrects_signal():
            return 1
        return self.correction(self.betas()[0], self.k + int(self.uses_nesterov()))

    # Grafting

    def graft(self, direction: Floats, grafted: Floats) -> Floats:
        return self.with_norm(direction, self.norm(grafted))

    def graft_beta(self) -> float:
        default = 0.999 if self.algorithm == "shampoo" else self.options.get("betas", [0.95])[-1]
        return float(self.options.get("graft_beta", default))

    def graft_eps(self) -> float:
        return float(self.options.get("graft_eps", 1e-8))

    def grafted(self, method: str, grad: Floats, signal: Floats) -> Floats:
        signal = float(self.options.get("graft_gain", 1)) * signal
        if method == "sgd":
            return signal
        keep, weight = (1, 1) if method == "adagrad" else (self.graft_beta(), 1 - self.graft_beta())
        squares = self.accumulated("squares", grad**2, keep, weight)
        corrected = squares / self.squares_correction(method)
        return signal / self.denominator(corrected, self.graft_eps())

    def squares_correction(self, method: str) -> float:
        return self.correction(self.graft_beta(), self.k) if method == "adam" else 1

    def denominator(self, squares: Floats, eps: float) -> Floats:
        return np.asarray(np.sqrt(squares) + eps)

    # Stale roots

    def interval(self, step: int) -> int:
        """The F that holds at this step."""
        every = self.options.get("refresh_every", 10 if self.algorithm == "soap" else 1)
        if isinstance(every, int):
            return every
        return int([interval for start, interval in every if start <= step][-1])

    def has_stale_roots(self) -> bool:
        return bool(self.options.get("refresh_every", 1) != 1)

    def refreshes(self) -> bool:
        is_multiple = self.k % self.interval(self.k) == 0
        if start := self.options.get("start_step"):
            return bool(self.k == start or (self.k > start and is_multiple))
        return self.k <= self.interval(1) or is_multiple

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


# A class that overrides some methods of `PlainPort`, and need not have the abstract ones.
Mixin = Callable[[], PlainPort]


def frobenius(array: Floats) -> float:
    """The norm, without overflow or underflow."""
    wide = array.astype(float, copy=False).ravel()
    squares = float(wide @ wide)
    if 1e-200 < squares < 1e200:
        return math.sqrt(squares)
    return math.hypot(*wide.tolist())


def _to_front(tensor: Floats, axis: int) -> Floats:
    """As `np.moveaxis`, whose checks would take a third of a small step."""
    others = [other for other in range(tensor.ndim) if other != axis]
    return tensor.transpose(axis, *others)

"""What Shampoo's last step did to each block, worked out again from its saved state."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from shampoo_ref.algorithms.method import Step
from shampoo_ref.algorithms.muon import Muon
from shampoo_ref.algorithms.shampoo import AdamWShampoo, Shampoo
from shampoo_ref.algorithms.shampoo_options import DEFAULT_MAX_DIM
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg.factors import block_norms, mode_product
from shampoo_ref.linalg.roots import ridge
from shampoo_ref.runtime.blocks import gather
from shampoo_ref.runtime.layout import Slot, plan
from shampoo_ref.runtime.state import ParameterState
from shampoo_ref.runtime.tiling import Region
from shampoo_ref.theory.arguments import HOST


@dataclasses.dataclass(frozen=True)
class Block:
    """One block after a step. Dictionaries are by axis, for the axes that have a factor.

    Attributes:
        index: Where the block lies in the merged parameter, whose batch axes are one, and first.
        spectra: Each factor's eigenvalues, largest first, after any bias correction.
        ridges: Each factor's ε_A.
        signal: What was preconditioned: M, or G in classic Shampoo. None without a gradient.
        direction: U, after any graft or cap. Likewise.
        muon: Exact Muon's direction for the same signal, before its scaling. Likewise.
    """

    index: tuple[slice, ...]
    spectra: dict[int, Array]
    ridges: dict[int, float]
    signal: Array | None
    direction: Array | None
    muon: Array | None
    _roots: dict[int, Array] = dataclasses.field(repr=False)
    _method: Shampoo | AdamWShampoo = dataclasses.field(repr=False)

    @property
    def ridge_active(self) -> bool:
        """Whether the ridge rule has raised a factor's ridge above ε."""
        eps = np.dtype(self._method.state_dtype).type(self._method.eps)
        return any(value > eps for value in self.ridges.values())

    @property
    def polar(self) -> Array:
        """PVᵀ for the signal PΣVᵀ: `muon`, with the weak directions that Muon drops as noise."""
        left, _, right = self._decomposition
        return left @ right.T

    def row_str(self) -> Array:
        """The row STR matrix (L+εI)^(−1/2p)·(MMᵀ)^(1/2p). It is I if the side has no factor."""
        return self._str(0)

    def column_str(self) -> Array:
        """The column STR matrix (MᵀM)^(1/2q)·(R+εI)^(−1/2q).

        `row_str() @ polar @ column_str()` is U, before any graft or cap.
        """
        return self._str(1).T

    def _str(self, axis: int) -> Array:
        left, values, right = self._decomposition
        basis = (left, right)[axis]
        if not self._roots:
            raise ValueError("this step used no roots, so it has no STR matrices")
        limit = max(self._method.max_dim or 0, DEFAULT_MAX_DIM)
        if len(basis) > limit:
            raise ValueError(
                f"this STR matrix would have {len(basis):,} rows, and the limit is {limit:,}. "
                "Set block_size"
            )
        if axis not in self._roots:
            return np.eye(len(basis))
        shape = tuple(cut.stop - cut.start for cut in self.index[bool(self._method.batch_axes) :])
        # 1/p or 1/q. Free exponents share Σ out in the same proportion, which keeps the identity.
        exponents = self._method.axis_exponents(shape)
        power = (basis * values ** (exponents[axis] / sum(exponents.values()))) @ basis.T
        return mode_product(HOST, power[None], self._roots[axis][None], 0)[0]

    @functools.cached_property
    def _decomposition(self) -> tuple[Array, Array, Array]:
        """P, Σ and V, to the signal's numerical rank. A vector counts as one column."""
        if self.signal is None:
            raise ValueError("this needs the step's gradient, and it must be finite")
        if self.signal.ndim > 2:
            raise ValueError(
                f"the STR identity is about matrices, but this block is shaped "
                f'{self.signal.shape}. merge="first" or "last" makes it a matrix'
            )
        matrix = self.signal.reshape(len(self.signal), -1)
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        kept = values > max(matrix.shape) * np.finfo(matrix.dtype).eps * values[0]
        return left[:, kept], values[kept], right[kept].T


def read_blocks(
    method: Shampoo | AdamWShampoo, slot: Slot, state: ParameterState, grad: Array | None
) -> Iterator[Block]:
    dtype = np.dtype(method.state_dtype)
    for number, (region, saved) in enumerate(zip(slot.tiling.regions, state.regions, strict=True)):
        (stack,) = plan({0: slot.only(number)})
        grads = None if grad is None else gather(HOST, stack, [grad], dtype)
        step = Step(HOST, stack.blocks, stack.block, dtype, "cpu", state.steps, grads)
        axes = method.axis_exponents(step.shape)
        factors = {axis: method.estimate(step, saved[f"factor{axis}"]) for axis in axes}
        spectra = {axis: _spectra(factor) for axis, factor in factors.items()}
        ridges = {
            axis: _ridges(factor, method.eps, method.relative_ridge)
            for axis, factor in factors.items()
        }
        entries = {} if grad is None else _repeat_step(method, step, saved)
        rooted = axes if entries and step.k >= (method.start_step or 1) else {}
        for at, index in enumerate(_indices(region)):
            yield Block(
                index,
                {axis: spectra[axis][at] for axis in axes},
                {axis: float(ridges[axis][at]) for axis in axes},
                entries["signal"][at] if entries else None,
                entries["direction"][at] if entries else None,
                entries["muon"][at] if entries else None,
                {axis: entries[f"root{axis}"][at] for axis in rooted},
                method,
            )


def angle(these: Sequence[Array], those: Sequence[Array]) -> float:
    """In degrees, between two arrays given block by block. NaN if either is zero."""
    pair = np.stack([np.concatenate(of, axis=None, dtype=np.float64) for of in (these, those)])
    norms = block_norms(HOST, pair)
    if not norms.all():
        return math.nan
    one, other = pair / norms[:, None]
    # Unlike the arc cosine, this stays accurate near zero.
    return math.degrees(2 * math.atan2(np.linalg.norm(one - other), np.linalg.norm(one + other)))


def _repeat_step(method: Shampoo | AdamWShampoo, step: Step, saved: Entries) -> Entries:
    """The method's own stages after `statistics`, whose results are the saved state."""
    entries = saved | {"signal": _signal(method, step, saved)}
    if not method.keeps_roots:
        entries |= method.roots(step, entries)
    entries |= method.direction(step, entries)
    entries |= method.scaling(step, entries)
    muon = Muon(iterations="exact", scale=None)
    return entries | {"muon": muon.direction(step, entries)["direction"]}


def _signal(method: Shampoo | AdamWShampoo, step: Step, saved: Entries) -> Array:
    return method.signal(step, saved["momentum"]) if isinstance(method, AdamWShampoo) else step.grad


def _spectra(factors: Array) -> Array:
    values = np.sort(factors) if factors.ndim == 2 else np.linalg.eigvalsh(factors)
    return np.maximum(values[:, ::-1], 0)


def _ridges(factors: Array, eps: float, relative: float) -> Array:
    norms = block_norms(HOST, factors)
    return (
        np.maximum(eps, relative * norms)
        if factors.ndim == 2
        else ridge(HOST, norms, eps, relative)
    )


def _indices(region: Region) -> Iterator[tuple[slice, ...]]:
    cuts = [
        [slice(start + at * size, start + (at + 1) * size) for at in range(count)]
        for start, count, size in zip(region.start, region.grid, region.cell, strict=True)
    ]
    return itertools.product(*cuts)

"""Plausible wrong ports of the options. Each docstring completes "It matches …"."""

import itertools
import math
from typing import Any

import numpy as np

from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import Shape

# exponents


class ReversedExponents(PlainShampoo):
    """`exponents` read from the last axis; expected the first for axis 0."""

    def exponents(self, order: int) -> list[float]:
        return super().exponents(order)[:: -1 if "exponents" in self.options else 1]


class NormalizedExponents(PlainShampoo):
    """`exponents` rescaled to sum to 1/2; expected them as given."""

    def exponents(self, order: int) -> list[float]:
        given = super().exponents(order)
        return [exponent / (2 * sum(given)) for exponent in given]


# merge


class MergeBelowLimit(PlainShampoo):
    """axes merged only if their product is below s; expected at most s."""

    def join(self, lengths: list[int], limit: int) -> Shape:
        return PlainShampoo().join(lengths, limit - 1)


class MergeKeepsOnes(PlainShampoo):
    """a merge that keeps axes of length 1; expected them dropped first."""

    def merged_shape(self, shape: Shape) -> Shape:
        merge = self.options.get("merge")
        return self.join([*shape], merge) if isinstance(merge, int) else super().merged_shape(shape)


class MergeAddsAnAxis(PlainShampoo):
    """a merge that puts an axis of length 1 before a first axis longer than s, which turns a
    matrix's exponents into −1/6; expected no such axis."""

    def places(self, shape: Shape) -> list[Floats]:
        merge, places = self.options.get("merge"), super().places(shape)
        is_long = isinstance(merge, int) and len(shape) > 0 and shape[0] > merge
        return [index[None] for index in places] if is_long else places


class FoldedTheOtherWay(PlainShampoo):
    """merge "first" and "last" swapped; expected "first" to keep axis 0 apart."""

    def merged_shape(self, shape: Shape) -> Shape:
        if isinstance(merge := self.options.get("merge"), str):
            self.options["merge"] = "last" if merge == "first" else "first"
        return super().merged_shape(shape)


# batch_axes


class BatchAxesInFront(PlainShampoo):
    """the leading axes taken as the batch; expected the ones that `batch_axes` names."""

    def unstack(self, array: Floats) -> list[Floats]:
        batch = self.options.get("batch_axes", [])
        return super().unstack(np.moveaxis(array, range(len(batch)), batch))


# relative_ridge


class RelativeRidgeAdded(PlainShampoo):
    """ε + ρ‖A‖_F as the ridge; expected the larger of the two."""

    def raised_eps(self, factor: Floats, eps: float) -> float:
        return eps + super().raised_eps(factor, 0)


class RelativeRidgeOfTrace(PlainShampoo):
    """`relative_ridge` times the factor's trace; expected its Frobenius norm."""

    def raised_eps(self, factor: Floats, eps: float) -> float:
        return super().raised_eps(np.sum(factor.diagonal() if factor.ndim == 2 else factor), eps)


# block_size and max_dim


class BlockSizesReversed(PlainShampoo):
    """`block_size`'s entries read from the last axis; expected the first for axis 0."""

    def block_sizes(self, order: int) -> list[Any]:
        sizes = super().block_sizes(order)
        return sizes if any(isinstance(size, list) for size in sizes) else sizes[::-1]


class RemainderFirst(PlainShampoo):
    """the short block first; expected the remainder last."""

    def cuts(self, length: int, size: int) -> list[int]:
        return [0, *range(length % size or size, length, size)]


class EvenBlocks(PlainShampoo):
    """blocks of nearly equal lengths; expected full blocks, and then the remainder."""

    def cuts(self, length: int, size: int) -> list[int]:
        pieces = np.array_split(np.arange(length), math.ceil(length / size))
        return [int(piece[0]) for piece in pieces]


class BlocksOfRowsOnly(PlainShampoo):
    """blocks cut along axis 0 alone; expected every axis to be cut."""

    def blocks(self, shape: Shape) -> list[tuple[slice, ...]]:
        return [(rows,) for rows, _ in itertools.groupby(b[0] for b in super().blocks(shape))]


class SqueezedBlocks(PlainShampoo):
    """a block's axes of length 1 dropped; expected a block to keep every axis."""

    def direction(self, grad: Floats) -> Floats:
        kept = np.atleast_1d(grad.squeeze()) if "block_size" in self.options else grad
        return super().direction(kept).reshape(grad.shape)


class DiagonalAtMaxDim(PlainShampoo):
    """a diagonal for an axis of length `max_dim`; expected one only for a longer axis."""

    def is_diagonal(self, length: int) -> bool:
        return super().is_diagonal(length + 1)


class LongAxisSkipped(PlainShampoo):
    """no preconditioning of an axis beyond `max_dim`; expected its factor's diagonal."""

    def root(self, factor: Floats, exponent: float) -> Floats:
        return super().root(factor, exponent if factor.ndim == 2 else 0)


class RidgeRuleOnDiagonal(PlainShampoo):
    """the ridge rule on a diagonal factor; expected plain ε there."""

    def inverse_root(self, factor: Floats, exponent: float, eps: float) -> Floats:
        return super().inverse_root(factor, exponent, self.ridge(factor, eps))


# nesterov and bias_correction


class NesterovFromOldMomentum(PlainShampoo):
    """plain momentum, or Nesterov's from the old M, which is the same; expected the updated M."""

    def uses_nesterov(self) -> bool:
        return False


class NesterovCorrectedAtK(PlainShampoo):
    """Nesterov's signal divided by 1−θᵏ; expected 1−θᵏ⁺¹."""

    def signal_correction(self) -> float:
        return 1 if super().signal_correction() == 1 else 1 - self.betas()[0] ** self.k


class UncorrectedFactors(PlainShampoo):
    """bias correction of the momentum alone; expected the factors divided by 1−βᵏ too."""

    def factor_correction(self) -> float:
        return 1


class EpsBeforeCorrection(PlainShampoo):
    """ε added before the bias correction; expected A/(1−βᵏ) + εI."""

    @property
    def eps(self) -> float:
        return super().eps / self.factor_correction()


# refresh_every and start_step


class NoEarlyRefreshes(PlainShampoo):
    """refreshes on step 1 and on multiples of F; expected each of steps 1 to F too."""

    def refreshes(self) -> bool:
        is_early = 1 < self.k < self.interval(1)
        return super().refreshes() and not is_early


class RefreshCountsFromZero(PlainShampoo):
    """refreshes on steps F+1, 2F+1, …; expected multiples of F, with k counted from 1."""

    def refreshes(self) -> bool:
        every = self.interval(self.k)
        if self.k <= every or "start_step" in self.options:
            return super().refreshes()
        return bool((self.k - 1) % every == 0)


class FactorsOnlyOnRefresh(PlainShampoo):
    """factors updated only on steps that refresh; expected an update on every step."""

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        return super().accumulate(grad, axis) if self.refreshes() else self.factor(grad, axis)


class FreshDiagonalRoots(PlainShampoo):
    """diagonal roots recomputed on every step; expected them to go stale with the others."""

    def current_root(self, factor: Floats, axis: int, exponent: float) -> Floats:
        stale = super().current_root(factor, axis, exponent)
        return stale if factor.ndim == 2 else self.root(factor, exponent)


class CapAlsoStretches(PlainShampoo):
    """every stale direction rescaled to the last refresh's norm; expected only longer ones."""

    def limit(self, direction: Floats, norm: float) -> Floats:
        return self.with_norm(direction, norm)


class NoQuietRule(PlainShampoo):
    """a cap that is always the last refresh's norm, however small; expected the quiet rule from a
    port that claims it."""

    def recorded(self, before: float, size: float) -> float:
        return size

    def raised(self, before: float, shortest: float) -> float:
        return before


class RefreshCountsFromStart(PlainShampoo):
    """refreshes on steps S, S+F, S+2F, …; expected S, and then the multiples of F."""

    def refreshes(self) -> bool:
        if start := self.options.get("start_step"):
            return self.has_started() and (self.k - start) % self.interval(self.k) == 0
        return super().refreshes()


class LateStart(PlainShampoo):
    """the grafted direction on step S itself; expected Shampoo's from step S on."""

    def has_started(self) -> bool:
        return bool(self.k > self.options.get("start_step", 0))


# graft and diagonal


class GraftFromGradient(PlainShampoo):
    """a grafted direction from the gradient; expected it from the same signal N as Shampoo's."""

    def grafted(self, method: str, grad: Floats, signal: Floats) -> Floats:
        return super().grafted(method, grad, signal if "diagonal" in self.options else grad)


class UncorrectedAdamGraft(PlainShampoo):
    """Adam's V corrected only under `bias_correction`; expected it corrected always."""

    def squares_correction(self, method: str) -> float:
        asked = self.options.keys() & {"bias_correction", "diagonal"}
        return super().squares_correction(method) if asked else 1


class GraftBetaFromAdam(PlainShampoo):
    """a default `graft_beta` of 0.999; expected the factors' β in AdamW-style Shampoo."""

    def graft_beta(self) -> float:
        return float(self.options.get("graft_beta", 0.999))


class GraftBySpectralNorm(PlainShampoo):
    """grafting by the spectral norm; expected the Frobenius norm."""

    def graft(self, direction: Floats, grafted: Floats) -> Floats:
        ours, theirs = (np.linalg.norm(self.unfold(each, 0), 2) for each in (direction, grafted))
        return direction * float(theirs / (ours or 1))


class UncorrectedDiagonal(PlainShampoo):
    """`diagonal` with uncorrected momentum; expected both of AdamW's bias corrections."""

    def diagonal(self, grad: Floats, signal: Floats) -> Floats:
        return super().diagonal(grad, signal * self.signal_correction())


class DiagonalFollowsGraft(PlainShampoo):
    """`diagonal` taking the direction that `graft` names; expected Adam's always."""

    def diagonal(self, grad: Floats, signal: Floats) -> Floats:
        return self.grafted(self.options.get("graft", "adam"), grad, signal)

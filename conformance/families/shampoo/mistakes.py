"""Plausible wrong ports of the algorithms. Each docstring completes "It matches …"."""

from typing import Any

import numpy as np

from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.plain import Shape

# Exponents and sides


class DoubledExponent(PlainShampoo):
    """exponent −1/r, which is −1/2 per side of a matrix; expected −1/2r, which is −1/4."""

    def exponents(self, order: int) -> list[float]:
        return [2 * exponent for exponent in super().exponents(order)]


class ChainedFactors(PlainShampoo):
    """factors built from the gradient as earlier axes left it; expected the raw gradient."""

    def precondition(self, grad: Floats, signal: Floats) -> Floats:
        for axis, exponent in enumerate(self.exponents(grad.ndim)):
            if exponent:
                root = self.current_root(self.accumulate(grad, axis), axis, exponent)
                grad, signal = (self.mode_product(each, root, axis) for each in (grad, signal))
        return signal


class QuarterForEveryOrder(PlainShampoo):
    """exponent −1/4 for arrays of every order; expected −1/2r for r axes."""

    def exponents(self, order: int) -> list[float]:
        return super().exponents(order) if order == 2 else [0.25] * order


class SwappedPQ(PlainShampoo):
    """p and q swapped; expected −1/2p on the left and −1/2q on the right."""

    def sides(self) -> list[float]:
        return super().sides()[::-1]


class IgnoredPQ(PlainShampoo):
    """exponent −1/4 per side whatever p and q are; expected −1/2p and −1/2q."""

    def sides(self) -> list[float]:
        return [0.25, 0.25]


class SwappedFactors(PlainShampoo):
    """L and R swapped on a square matrix; expected GGᵀ on the left, and GᵀG on the right."""

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        return super().accumulate(grad.T if grad.shape == (len(grad),) * 2 else grad, axis)


class FlattenedMatrix(PlainShampoo):
    """a matrix flattened to a vector; expected one factor for each axis."""

    def merged_shape(self, shape: Shape) -> Shape:
        merged = super().merged_shape(shape)
        return (merged[0] * merged[1],) if len(merged) == 2 else merged


class SqueezedAxes(PlainShampoo):
    """axes of length 1 dropped; expected a 1×n matrix to stay a matrix."""

    def merged_shape(self, shape: Shape) -> Shape:
        return super().merged_shape(tuple(length for length in shape if length != 1))


class UnpreconditionedScalar(PlainShampoo):
    """a scalar with no preconditioner; expected a vector of length 1, with exponent −1/2."""

    def merged_shape(self, shape: Shape) -> Shape:
        if not shape:
            self.options["exponents"] = [0]
        return super().merged_shape(shape)


class ReshapeWithoutMove(PlainShampoo):
    """unfolding by a reshape alone; expected the axis moved to the front first."""

    def unfold(self, tensor: Floats, axis: int) -> Floats:
        return tensor.reshape(tensor.shape[axis], -1)


class TransposedProduct(PlainShampoo):
    """a mode product with Pᵀ; expected Y[j] = Σ P[j, l]·T[l]."""

    def mode_product(self, tensor: Floats, matrix: Floats, axis: int) -> Floats:
        return super().mode_product(tensor, matrix.T, axis)


# Momentum and factors


class SwappedBetas(PlainShampoo):
    """θ and β swapped; expected betas = (θ for the momentum, β for the factors)."""

    def betas(self) -> tuple[float, float]:
        return super().betas()[::-1] if self.averages else super().betas()


class UnaskedBiasCorrection(PlainShampoo):
    """bias correction that was not asked for; expected none by default."""

    def direction(self, grad: Floats) -> Floats:
        self.options["bias_correction"] = self.averages
        return super().direction(grad)


class UndampedMomentum(PlainShampoo):
    """M ← θM + G; expected M ← θM + (1−θ)G."""

    def blend(self, momentum: Any, grad: Floats) -> Floats:
        return np.asarray(self.betas()[0] * momentum + grad)


class FactorsFromMomentum(PlainShampoo):
    """factors built from the momentum M; expected them built from the gradient G."""

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        return super().accumulate(self.state.get("momentum", grad), axis)


class RootBeforeUpdate(PlainShampoo):
    """roots taken before the factors' update; expected them to include the current gradient."""

    def accumulate(self, grad: Floats, axis: int) -> Floats:
        before = self.factor(grad, axis)
        super().accumulate(grad, axis)
        return before


class UndampedFactors(PlainShampoo):
    """L ← βL + GGᵀ; expected L ← βL + (1−β)GGᵀ."""

    def factor_weights(self) -> tuple[float, float]:
        return super().factor_weights()[0], 1


# Roots


class EpsOutsideRoot(PlainShampoo):
    """ε outside the root, 1/(wᵉ + ε); expected (w + ε)^(−e)."""

    def power(self, values: Floats, exponent: float, ridge: float) -> Floats:
        return np.asarray(1 / (np.maximum(values, 0) ** exponent + ridge))


class EpsTwice(PlainShampoo):
    """ε added twice, as when factors also start at εI; expected it once."""

    def ridge(self, factor: Floats, eps: float) -> float:
        return super().ridge(factor, 2 * eps)


class DecayingEps(PlainShampoo):
    """an ε that decays with β, as when averaged factors start at εI; expected a constant ε."""

    @property
    def eps(self) -> float:
        return super().eps * self.betas()[1] ** self.k


class EpsAsFloor(PlainShampoo):
    """eigenvalues clamped at ε, max(w, ε); expected w + ε."""

    def power(self, values: Floats, exponent: float, ridge: float) -> Floats:
        return np.asarray(np.maximum(values, ridge) ** -exponent)


class ElementwiseRoot(PlainShampoo):
    """a power of each entry of the factor; expected a power of the matrix."""

    def inverse_root(self, factor: Floats, exponent: float, eps: float) -> Floats:
        return self.power(np.abs(factor), exponent, eps)


class EigenvectorsAsRows(PlainShampoo):
    """eigenvectors read as rows, Qᵀ·diag·Q; expected columns, Q·diag·Qᵀ."""

    def eigh(self, matrix: Floats) -> tuple[Floats, Floats]:
        values, vectors = super().eigh(matrix)
        return values, vectors.T


class NoRidgeRule(PlainShampoo):
    """the papers' plain ε; expected ε_A from a port that claims the ridge rule."""

    def ridge(self, factor: Floats, eps: float) -> float:
        return eps


class LowRidgeFloor(PlainShampoo):
    """a ridge of 4u‖A‖_F, which is "ridge_rule"; expected 2⁻⁴²·‖A‖_F in float64, from a port that
    claims "raised_ridge_rule"."""

    wrong_in = ("float64",)

    def ridge(self, factor: Floats, eps: float) -> float:
        return max(eps, 4 * self.u * self.norm(factor))


class SpectralRidge(PlainShampoo):
    """a ridge from the largest eigenvalue; expected the Frobenius norm."""

    def ridge(self, factor: Floats, eps: float) -> float:
        return max(eps, max(4 * self.u, 2.0**-42) * float(np.linalg.norm(factor, 2)))


# Weight decay


class DecayWithoutLr(PlainShampoo):
    """weight decay without η, (1−λ)X; expected (1−λη)X."""

    def update(self, param: Floats, direction: Floats) -> Floats:
        return super().update(param / self.lr, direction)


class Ascent(PlainShampoo):
    """the update with its sign reversed; expected the new parameter minus the old."""

    def update(self, param: Floats, direction: Floats) -> Floats:
        return -super().update(param, direction)


# Full-matrix AdaGrad


class DeltaInsideRoot(PlainShampoo):
    """δ inside the root, (δI + S)^(1/2); expected δI + S^(1/2)."""

    def metric(self, values: Floats, delta: float) -> Floats:
        return super().metric(values + delta, 0)


class DiagonalAdaGrad(PlainShampoo):
    """diagonal AdaGrad; expected the full matrix S."""

    def adagrad(self, g: Floats) -> Floats:
        super().adagrad(g)
        h = self.metric(self.state["factor"].diagonal(), self.options.get("delta", 0))
        return np.where(h > 0, g / h, 0)


class LowRankCutoff(PlainShampoo):
    """a rank cutoff near the rounding level; expected τ = u^(3/4)·‖S‖_F."""

    def cutoff(self, factor: Floats) -> float:
        return 4 * self.u * self.norm(factor)

"""SOAP's conventions. Each docstring completes "It matches …"."""

from typing import ClassVar

import numpy as np

from shampoo_ref.conformance.conventions import shared
from shampoo_ref.conformance.conventions.shared import NUMBER, words
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.model import Floats


class _OfSoap(shared.Convention, PlainRelatives):
    of: ClassVar[tuple[str, ...]] = ("soap",)


class StepOnFirstGradient(_OfSoap):
    """SOAP taking a step on its first gradient, so that t = k"""

    name = "step_on_first_gradient"

    def first_direction(self, grad: Floats) -> Floats:
        return self.step_and_refresh(grad)

    def adam_steps(self) -> int:
        return super().adam_steps() + 1


class IdentityFirstBasis(_OfSoap):
    """SOAP's bases starting at I, and not at the first factors' eigenvectors"""

    name = "identity_first_basis"

    def first_basis(self, axis: int) -> Floats:
        return np.eye(len(self.state[f"factor{axis}"]), dtype=self.dtype)


class RefreshBeforeStep(_OfSoap):
    """SOAP refreshing its bases before it forms the step, and not after"""

    name = "refresh_before_step"

    def step_and_refresh(self, grad: Floats) -> Floats:
        if self.refresh_is_due(self.interval(self.k)):
            self.refresh_bases()
        return self.adam(grad)


class BasisRefresh(_OfSoap):
    """SOAP refreshing its bases by `eigh`, or sorting them after the QR step"""

    name = "basis_refresh"
    takes = words("eigh", "qr_then_sort")
    usual = ("eigh", "qr_then_sort")

    def refresh_basis(self, axis: int) -> None:
        if self.conventions[BasisRefresh.name] == "eigh":
            self.sort_basis(axis, self.ranking(self.estimates(axis)))
            self.state[f"basis{axis}"] = self.eigenbasis(axis)
        else:
            self.improve_basis(axis)
            self.sort_basis(axis, self.ranking(self.estimates(axis)))


class UnsortedSquares(_OfSoap):
    """SOAP's V left in place when the bases are sorted"""

    name = "unsorted_squares"

    def sort_squares(self, ranking: Floats, axis: int) -> None:
        pass


class BasisShift(_OfSoap):
    """a shift in SOAP's QR step of this share of the largest eigenvalue for each entry of the
    axis, and of at most an eighth"""

    name = "basis_shift"
    takes = NUMBER
    usual = (2.0**-17,)

    def shift(self, axis: int) -> float:
        share = self.conventions[BasisShift.name] * self.length(self.state["squares"], axis)
        return float(min(share, 1 / 8) * self.estimates(axis).max())


class EpsInRefresh(_OfSoap):
    """SOAP's QR step taken on A + εI, with Adam's ε"""

    name = "eps_in_refresh"

    def shift(self, axis: int) -> float:
        largest = float(self.state[f"factor{axis}"].diagonal().max())
        return super().shift(axis) + self.eps / (largest or 1)


class RotatedVectors(_OfSoap):
    """SOAP rotating the only axis of a vector too"""

    name = "rotated_vectors"

    def rotated_axes(self, grad: Floats) -> list[int]:
        return self.short_axes(grad)


class SummedSquares(_OfSoap):
    """SOAP's V as a sum without bias correction, V ← V + G², as with β = 1"""

    name = "summed_squares"

    def squares_weights(self) -> tuple[float, float]:
        return 1, 1

    def adam_corrections(self) -> tuple[float, float]:
        return super().adam_corrections()[0], 1


class NoBiasCorrection(_OfSoap):
    """SOAP without Adam's two bias corrections"""

    name = "no_bias_correction"

    def adam_corrections(self) -> tuple[float, float]:
        return 1, 1


class EpsAfterCorrection(_OfSoap):
    """SOAP's ε applied after V's bias correction, √(V/(1−βᵗ)) + ε"""

    name = "eps_after_correction"

    def spread(self, squares: Floats, correction: float) -> Floats:
        return super().spread(squares / correction, 1)

"""Wrong ports of the relatives. Each docstring completes "It matches …"."""

import numpy as np

from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.model import Floats


class SoapCountsItsFirstStep(PlainRelatives):
    """SOAP's bias correction with k; expected k − 1, since the first step only builds the bases."""

    def adam_steps(self) -> int:
        return super().adam_steps() + 1


class SoapRisingOrder(PlainRelatives):
    """SOAP's bases sorted by rising eigenvalue after each QR step, which the next one undoes, so
    that they never converge; expected falling order."""

    def refresh_basis(self, axis: int) -> None:
        self.improve_basis(axis)
        self.sort_basis(axis, np.argsort(self.estimates(axis), kind="stable"))


class SoapDropsSquares(PlainRelatives):
    """SOAP's new V kept only on steps that refresh; expected it kept on every step."""

    def soap(self, grad: Floats) -> Floats:
        before = self.state.get("squares", 0 * grad)
        direction = super().soap(grad)
        if not self.refresh_is_due(self.interval(self.k)):
            self.state["squares"] = before
        return direction


class SoapStaleMomentum(PlainRelatives):
    """SOAP's momentum left in the old bases at a refresh; expected it rotated into the new."""

    def carry_momentum(self, momentum: Floats) -> None:
        pass


class KlFactorsFromZero(PlainRelatives):
    """KL-Shampoo's factors starting at 0; expected I."""

    def first_factor(self, identity: Floats) -> Floats:
        return 0 * identity


class KlSumsFibres(PlainRelatives):
    """KL-Shampoo's G R⁻¹ Gᵀ as it is; expected it divided by the number of columns."""

    def fibres(self, grad: Floats, axis: int) -> int:
        return 1


class KlFourthRoots(PlainRelatives):
    """KL-Shampoo with exponents −1/4; expected −1/2."""

    def kl_root(self, factor: Floats, exponent: float) -> Floats:
        return super().kl_root(factor, exponent if "exponents" in self.options else 0.25)


class MuonWithoutFloor(PlainRelatives):
    """Muon dividing by ‖N‖ however small it is; expected max(‖N‖, 1e-16) from a port that claims
    the norm floor rule."""

    wrong_in = ("float64",)

    def divisor(self, norm: float) -> float:
        return norm or 1


class MuonTransposedScale(PlainRelatives):
    """Muon's scale with m and n swapped; expected √max(1, m/n) for m rows."""

    def gain(self, m: int, n: int) -> float:
        return super().gain(n, m)


class MuonScaleAfterTranspose(PlainRelatives):
    """Muon's scale taken from the shape after a tall matrix was transposed; expected the
    parameter's own m and n."""

    def gain(self, m: int, n: int) -> float:
        return super().gain(min(m, n), max(m, n))


class MuonScaleByAspect(PlainRelatives):
    """Muon's scale taken from the longer side over the shorter, as if every matrix were tall;
    expected the parameter's own m and n."""

    def gain(self, m: int, n: int) -> float:
        return super().gain(max(m, n), min(m, n))


class MuonNotTransposedBack(PlainRelatives):
    """a tall matrix that Muon transposes for its iteration, and then only reshapes; expected it
    transposed back."""

    def iterate_tall(self, x: Floats, steps: list[list[float]]) -> Floats:
        return self.iterate(x.T, steps).reshape(x.shape)


class MuonReshapesToWide(PlainRelatives):
    """a tall matrix that Muon makes wide by a reshape; expected a transpose."""

    def iterate_tall(self, x: Floats, steps: list[list[float]]) -> Floats:
        return self.iterate(x.reshape(x.shape[::-1]), steps).reshape(x.shape)

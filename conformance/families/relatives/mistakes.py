"""Wrong ports of the relatives. Each docstring completes "It matches …"."""

from typing import Any

from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.model import Floats


class SoapCountsItsFirstStep(PlainRelatives):
    """SOAP's bias correction with k; expected k − 1, since the first step only builds the bases."""

    def adam(self, momentum: Floats, spread: Floats, t: int) -> Any:
        return super().adam(momentum, spread, t + 1)


class SoapRefreshesEarly(PlainRelatives):
    """SOAP's bases improved on the multiples of F; expected one step later."""

    def refresh_is_due(self, every: int) -> bool:
        return self.k % every == 0


class SoapUnsortedSquares(PlainRelatives):
    """SOAP's V left in place when the bases are sorted; expected the same permutation."""

    def sort_squares(self, ranking: Floats, axis: int) -> None:
        pass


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

    def unit(self, matrix: Floats) -> Floats:
        return matrix / (self.norm(matrix) or 1)


class MuonTransposedScale(PlainRelatives):
    """Muon's scale with m and n swapped; expected √max(1, m/n) for m rows."""

    def gain(self, m: int, n: int) -> float:
        return super().gain(n, m)

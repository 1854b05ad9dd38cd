"""Muon's conventions. Each docstring completes "It matches …"."""

import math
from typing import ClassVar

from shampoo_ref.conformance.conventions import shared
from shampoo_ref.conformance.conventions.shared import NUMBER
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.model import Floats


class _OfMuon(shared.Convention, PlainRelatives):
    of: ClassVar[tuple[str, ...]] = ("muon",)


class SummedMomentum(_OfMuon):
    """Muon's momentum as M ← θM + G, which matters only beside an ε in the norm"""

    name = "summed_momentum"

    def unit(self, matrix: Floats) -> Floats:
        return super().unit(matrix / (1 - self.betas()[0]))


class NesterovAsSum(_OfMuon):
    """Nesterov's signal as M + G"""

    name = "nesterov_as_sum"

    def look_ahead(self, momentum: Floats, grad: Floats) -> Floats:
        return momentum + grad


class NormSafetyFactor(_OfMuon):
    """Muon's ‖N‖ multiplied by a safety factor, before any ε is applied"""

    name = "norm_safety_factor"
    takes = NUMBER
    usual = (1.01, 1.02)

    def divisor(self, norm: float) -> float:
        return super().divisor(self.conventions[NormSafetyFactor.name] * norm)


class NormEpsAdded(_OfMuon):
    """Muon dividing by ‖N‖ + ε"""

    name = "norm_eps_added"
    takes = NUMBER
    usual = (1e-7, 1e-8)

    def divisor(self, norm: float) -> float:
        return super().divisor(norm + self.conventions[NormEpsAdded.name])


class NormEpsClamped(_OfMuon):
    """Muon dividing by max(‖N‖, ε)"""

    name = "norm_eps_clamped"
    takes = NUMBER
    usual = (1e-7, 1e-8)

    def divisor(self, norm: float) -> float:
        return super().divisor(max(norm, self.conventions[NormEpsClamped.name]))


class RatioScale(_OfMuon):
    """Muon's scale as √(m/n), which is below 1 for a wide matrix"""

    name = "ratio_scale"

    def gain(self, m: int, n: int) -> float:
        return math.sqrt(m / n)

"""The algorithms as classes of stages. Subclass one to write a variant."""

from shampoo_ref.algorithms.adagrad import FullMatrixAdaGrad
from shampoo_ref.algorithms.kl_shampoo import KLShampoo
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.muon import Muon
from shampoo_ref.algorithms.shampoo import AdamWShampoo, Shampoo
from shampoo_ref.algorithms.soap import SOAP

__all__ = ["SOAP", "AdamWShampoo", "FullMatrixAdaGrad", "KLShampoo", "Method", "Muon", "Shampoo"]

"""The algorithms as classes of stages. Subclass one to write a variant."""

from shampoo_ref.algorithms.adagrad import FullMatrixAdaGrad
from shampoo_ref.algorithms.classic_shampoo import Shampoo
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.relatives.kl_shampoo import KLShampoo
from shampoo_ref.algorithms.relatives.muon import Muon
from shampoo_ref.algorithms.relatives.soap import SOAP
from shampoo_ref.algorithms.shampoo import AdamWShampoo

__all__ = ["SOAP", "AdamWShampoo", "FullMatrixAdaGrad", "KLShampoo", "Method", "Muon", "Shampoo"]

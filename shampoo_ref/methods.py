"""The algorithms as classes of stages. Subclass one to write a variant."""

from shampoo_ref.adagrad import FullMatrixAdaGrad
from shampoo_ref.relatives.kl_shampoo import KLShampoo
from shampoo_ref.relatives.muon import Muon
from shampoo_ref.relatives.soap import SOAP
from shampoo_ref.stages import Method
from shampoo_ref.step import AdamWShampoo, Shampoo

__all__ = ["SOAP", "AdamWShampoo", "FullMatrixAdaGrad", "KLShampoo", "Method", "Muon", "Shampoo"]

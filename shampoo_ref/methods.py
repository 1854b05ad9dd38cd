"""The algorithms as classes of stages. Subclass one to write a variant."""

from shampoo_ref.adagrad import FullMatrixAdaGrad
from shampoo_ref.stages import Method
from shampoo_ref.step import AdamWShampoo, Shampoo

__all__ = ["AdamWShampoo", "FullMatrixAdaGrad", "Method", "Shampoo"]

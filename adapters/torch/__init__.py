"""Torch optimizers: `recommended(model, lr=3e-3)`, or `AdamWShampoo(model.named_parameters())`."""

from shampoo_ref import methods
from shampoo_ref.adapters.torch.optimizer import Optimizer, from_method
from shampoo_ref.adapters.torch.recipe import mixed_groups, recommended
from shampoo_ref.adapters.torch.saving import load_by_name

AdamWShampoo = from_method(methods.AdamWShampoo)
Shampoo = from_method(methods.Shampoo)
FullMatrixAdaGrad = from_method(methods.FullMatrixAdaGrad)
SOAP = from_method(methods.SOAP)
KLShampoo = from_method(methods.KLShampoo)
Muon = from_method(methods.Muon)

__all__ = [
    "SOAP",
    "AdamWShampoo",
    "FullMatrixAdaGrad",
    "KLShampoo",
    "Muon",
    "Optimizer",
    "Shampoo",
    "from_method",
    "load_by_name",
    "mixed_groups",
    "recommended",
]

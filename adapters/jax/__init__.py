"""optax transformations: `recommended(3e-3)`, or `adamw_shampoo(0.02, b1=0.95, b2=0.95)`."""

from shampoo_ref import methods
from shampoo_ref.adapters.jax.recipe import mixed, recommended
from shampoo_ref.adapters.jax.state import ShampooState
from shampoo_ref.adapters.jax.transformation import Transformation, from_method

adamw_shampoo = from_method(methods.AdamWShampoo)
shampoo = from_method(methods.Shampoo)
full_matrix_adagrad = from_method(methods.FullMatrixAdaGrad)
soap = from_method(methods.SOAP)
kl_shampoo = from_method(methods.KLShampoo)
muon = from_method(methods.Muon)

__all__ = [
    "ShampooState",
    "Transformation",
    "adamw_shampoo",
    "from_method",
    "full_matrix_adagrad",
    "kl_shampoo",
    "mixed",
    "muon",
    "recommended",
    "shampoo",
    "soap",
]

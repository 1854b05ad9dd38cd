"""In-place optimizers for CuPy arrays: `AdamWShampoo([w, b], lr=0.02).step([gw, gb])`."""

from collections.abc import Callable

import array_api_compat.cupy

from shampoo_ref import methods
from shampoo_ref.adapters.cupy_backend import CuPyBackend
from shampoo_ref.adapters.inplace import InPlaceOptimizer, optimizer_class


def from_method[**P](method: Callable[P, methods.Method]) -> type[InPlaceOptimizer[P]]:
    """A CuPy optimizer class that takes the parameters, then the method's options."""
    return optimizer_class(method, CuPyBackend(array_api_compat.cupy), __name__)


AdamWShampoo = from_method(methods.AdamWShampoo)
Shampoo = from_method(methods.Shampoo)
FullMatrixAdaGrad = from_method(methods.FullMatrixAdaGrad)
SOAP = from_method(methods.SOAP)
KLShampoo = from_method(methods.KLShampoo)
Muon = from_method(methods.Muon)

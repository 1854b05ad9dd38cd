"""What the adapters know of a CPU, mostly by measurement."""

import math

from shampoo_ref.backend import Shape

# From n = 32 up, `eigh` takes as long as a + b/n products: (a, b) by library and bits.
_EIGH_IN_PRODUCTS = {
    ("numpy", 32): (17, 2300),
    ("numpy", 64): (5, 850),
    ("torch", 32): (14, 550),
    ("torch", 64): (6, 500),
    ("jax", 32): (20, 1800),
    ("jax", 64): (12, 1500),
}
# A product's calls take as long as this many multiplications. JAX's allows for compiling them.
_CALL_OVERHEAD = {"numpy": 1.3e5, "torch": 2.6e5, "jax": 2e5}
_MAX_ITERATED_ENTRIES = 2**20  # The iteration holds nearly twenty arrays of this size.


def eigh_cost(library: str, bits: int, shape: Shape) -> float:
    """How many products of a stack of this shape take as long as its `eigh`. 0 rules them out."""
    if math.prod(shape) >= _MAX_ITERATED_ENTRIES:
        return 0
    constant, slope = _EIGH_IN_PRODUCTS[library, bits]
    work = math.prod(shape) * shape[1]
    return (constant + slope / max(shape[1], 32)) * work / (work + _CALL_OVERHEAD[library])

"""A rough cost of a block's step, good enough to share work among threads and processes."""

import math

from shampoo_ref.algorithms.method import Method
from shampoo_ref.backend.aliases import Shape

# An eigendecomposition, and a pass through memory, in the flops of a product that takes as long.
_EIGH_CUBIC, _EIGH_QUADRATIC = 10, 2000
_FLOPS_PER_PASS = 50
_PASSES = 4


def flops(method: Method, block: Shape, refresh: float | None = None) -> float:
    """`refresh` is 1 on a step that refreshes and 0 on another. By default, it is the average."""
    if refresh is None:
        refresh = 1 / getattr(method, "refresh_every", 1)
    longest = 0 if getattr(method, "diagonal", False) else getattr(method, "max_dim", math.inf)
    sizes = [size for size in block if size <= longest]
    products = math.prod(block) * (4 * sum(sizes) + _PASSES * _FLOPS_PER_PASS)
    return products + refresh * sum(_EIGH_CUBIC * n**3 + _EIGH_QUADRATIC * n**2 for n in sizes)

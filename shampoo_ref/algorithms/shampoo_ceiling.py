"""Bounds on Shampoo's step, from norms alone. They may be loose, but they are never too low."""

from collections.abc import Mapping

import numpy as np

from shampoo_ref.algorithms.grafting import squares_decay
from shampoo_ref.algorithms.shampoo_options import KroneckerOptions, MomentumOptions
from shampoo_ref.backend import Array, Shape


def shampoo_ceiling(
    options: KroneckerOptions, shape: Shape, norms: Mapping[str, Array]
) -> tuple[Array, Array]:
    grad = norms["grad"]
    zero = 0 * grad  # Adding it makes a number that overflows to inf, and does not raise.
    betas = options.betas if isinstance(options, MomentumOptions) else ()
    debias = sum(1 / (zero + 1 - decay) for decay in (*betas, squares_decay(options)))
    signal = debias * (norms.get("momentum", 0) + grad)
    seconds = debias * (norms.get("squares", 0) + grad * grad)

    # A stale root is in the state. A fresh one is below ε^(−e), and below u^(−e) on the way there.
    preconditioned, ulp = signal + 1, float(np.finfo(options.state_dtype).eps)
    for axis, exponent in options.axis_exponents(shape).items():
        seconds = seconds + debias * norms[f"factor{axis}"]
        fresh = (zero + options.eps) ** -exponent + (zero + ulp) ** -exponent
        preconditioned = preconditioned * (norms.get(f"root{axis}", 0) + fresh)

    grafted = (signal + 1) * (1 + debias / options.graft_eps) * (1 + options.graft_gain)
    direction = grafted if options.graft_kind else preconditioned
    return seconds + options.eps + preconditioned + direction, direction

"""Full-matrix AdaGrad's step, on a stack of blocks."""

import dataclasses
import math

from shampoo_ref.aliases import Entries
from shampoo_ref.config import DEFAULT_MAX_DIM
from shampoo_ref.factors import accumulate_gram
from shampoo_ref.options import COUNT, NON_NEGATIVE, option
from shampoo_ref.roots import normalize
from shampoo_ref.stages import Method, Step


@dataclasses.dataclass(frozen=True)
class FullMatrixAdaGrad(Method):
    """Full-matrix AdaGrad (Duchi, Hazan and Singer, 2011), on each array flattened to a vector:

        S ← S + ggᵀ        H = δI + S^(1/2)        x ← x − ηH⁺g

    H⁺ follows the rank rule. With float64 state and a small δ, directions a million times weaker
    than the strongest stand still.
    """

    delta: float = option(0.0, NON_NEGATIVE, "δ, outside the root.", traceable=True)
    _: dataclasses.KW_ONLY
    max_dim: int = option(DEFAULT_MAX_DIM, COUNT, "Refuse a block with more entries than this.")

    def init(self, step: Step) -> Entries:
        size = math.prod(step.shape)
        if size > self.max_dim:
            gigabytes = size**2 * step.xp.finfo(step.dtype).bits / 8e9
            raise ValueError(
                f"full-matrix AdaGrad on {size:,} entries needs a {gigabytes:,.1f} GB matrix, and "
                f"max_dim is {self.max_dim}. Set block_size, raise max_dim, or use Shampoo"
            )
        return {"factor": step.zeros(size, size)}

    def statistics(self, step: Step, state: Entries) -> Entries:
        """S ← S + ggᵀ."""
        flat = step.xp.reshape(step.grad, (step.blocks, -1))
        factor = accumulate_gram(step.backend, state["factor"], 1, flat, 1, axis=0)
        return {"flat_grad": flat, "factor": factor}

    def roots(self, step: Step, state: Entries) -> Entries:
        """H = basis·diag(spectrum)·basisᵀ, where the rank rule has zeroed part of the spectrum."""
        xp, limits = step.xp, step.xp.finfo(step.dtype)
        normalized, scale = normalize(step.backend, state["factor"], limits.smallest_normal)
        values, basis = step.backend.eigh(normalized)
        cutoff = limits.eps**0.75 * xp.linalg.vector_norm(values, axis=1, keepdims=True)
        zeros = xp.zeros_like(values)
        spectrum = self.delta + xp.sqrt(xp.where(values <= cutoff, zeros, values)) * xp.sqrt(scale)
        spectrum = xp.where(spectrum <= xp.sqrt(cutoff) * xp.sqrt(scale), zeros, spectrum)

        # With no ε to hide it, underflow in S would change the step. NaN gets the step refused.
        smallest = limits.smallest_normal / limits.eps
        moving = xp.any(state["flat_grad"] != 0, axis=1, keepdims=True)
        underflowed = moving & (scale + (limits.eps * self.delta) ** 2 < smallest)
        return {"basis": basis, "spectrum": xp.where(underflowed, zeros + math.nan, spectrum)}

    def direction(self, step: Step, state: Entries) -> Entries:
        """U = H⁺g."""
        xp, basis, spectrum = step.xp, state["basis"], state["spectrum"]
        along_basis = (state["flat_grad"][:, None, :] @ basis)[:, 0, :]
        solved = along_basis / xp.where(spectrum == 0, spectrum + math.inf, spectrum)
        return {"direction": xp.reshape(basis @ solved[:, :, None], step.grad.shape)}

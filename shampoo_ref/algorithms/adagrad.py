"""Full-matrix AdaGrad's step, on a stack of blocks."""

import dataclasses
import math
from typing import ClassVar

from shampoo_ref.algorithms.composite.options import PENALTIES, CompositeOptions
from shampoo_ref.algorithms.composite.problem import Problem
from shampoo_ref.algorithms.composite.step import composite_update
from shampoo_ref.algorithms.declarations import COUNT, GRAM, NON_NEGATIVE, NONE, Entry, option
from shampoo_ref.algorithms.method import Cost, Method, Step
from shampoo_ref.algorithms.shampoo_options import DEFAULT_MAX_DIM
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram
from shampoo_ref.linalg.roots import normalize


@dataclasses.dataclass(frozen=True)
class FullMatrixAdaGrad(CompositeOptions):
    """Full-matrix AdaGrad (Duchi, Hazan and Singer, 2011), on each array flattened to a vector:

        S ← S + ggᵀ        H = δI + S^(1/2)        x ← x − ηH⁺g

    H⁺ follows the rank rule. With float64 state and a small δ, directions a million times weaker
    than the strongest stand still.

    With a penalty φ or a constraint 𝒳, the step is composite mirror descent:

        x ← argmin over y in 𝒳 of  η⟨g, y⟩ + ηφ(y) + ½(y−x)ᵀH(y−x)

    A penalty needs `delta`. With δ = 0, nothing resists it where no gradient has pointed yet.
    """

    delta: float | None = option(
        None,
        NON_NEGATIVE | NONE,
        "δ, outside the root. By default it is 0, but with a penalty you must choose it.",
        traceable=True,
        unset=0.0,
    )
    _: dataclasses.KW_ONLY
    max_dim: int = option(DEFAULT_MAX_DIM, COUNT, "Refuse a block with more entries than this.")

    scratch: ClassVar[tuple[str, ...]] = (*Method.scratch, "flat_grad", "basis", "spectrum")

    def check_combination(self) -> None:
        super().check_combination()
        for name in self.given(*PENALTIES) if self.delta is None else ():
            weight = getattr(self, name)
            if not isinstance(weight, int | float) or weight:
                raise ValueError(
                    f"{name} needs delta. With delta=0 the penalty wipes out, in one step, all "
                    "that no gradient has pointed at yet. Try the size of one gradient's norm"
                )

    def cost(self, shape: Shape) -> Cost:
        return Cost(6 * math.prod(shape) ** 2, (math.prod(shape),))

    def init(self, step: Step) -> Entries:
        size = math.prod(step.shape)
        if size > self.max_dim:
            gigabytes = size**2 * step.xp.finfo(step.dtype).bits / 8e9
            raise ValueError(
                f"full-matrix AdaGrad on {size:,} entries needs a {gigabytes:,.1f} GB matrix, and "
                f"max_dim is {self.max_dim}. Set block_size, raise max_dim, or use Shampoo"
            )
        self.check_bounds_fit(step.shape)
        return {"factor": step.zeros(size, size)}

    def entries(self, shape: Shape) -> dict[str, Entry]:
        return {"factor": Entry("sum", GRAM, axis="flat")}

    def statistics(self, step: Step, state: Entries) -> Entries:
        """S ← S + ggᵀ."""
        flat = step.xp.reshape(step.grad, (step.blocks, -1))
        factor = accumulate_gram(step.backend, state["factor"], 1, flat, 1, axis=0)
        return {"flat_grad": flat, "factor": factor}

    def roots(self, step: Step, state: Entries) -> Entries:
        """H = basis·diag(spectrum)·basisᵀ, where the rank rule has zeroed part of the spectrum."""
        xp, limits = step.xp, step.xp.finfo(step.dtype)
        delta = 0.0 if self.delta is None else self.delta
        normalized, scale = normalize(step.backend, state["factor"], limits.smallest_normal)
        values, basis = step.backend.eigh(normalized)
        cutoff = limits.eps**0.75 * xp.linalg.vector_norm(values, axis=1, keepdims=True)
        zeros = xp.zeros_like(values)
        spectrum = delta + xp.sqrt(xp.where(values <= cutoff, zeros, values)) * xp.sqrt(scale)
        spectrum = xp.where(spectrum <= xp.sqrt(cutoff) * xp.sqrt(scale), zeros, spectrum)

        # With no ε to hide it, underflow in S would change the step. NaN gets the step refused.
        smallest = limits.smallest_normal / limits.eps
        moving = xp.any(state["flat_grad"] != 0, axis=1, keepdims=True)
        underflowed = moving & (scale + (limits.eps * delta) ** 2 < smallest)
        return {"basis": basis, "spectrum": xp.where(underflowed, zeros + math.nan, spectrum)}

    def direction(self, step: Step, state: Entries) -> Entries:
        """U = H⁺g."""
        xp, basis, spectrum = step.xp, state["basis"], state["spectrum"]
        along_basis = (state["flat_grad"][:, None, :] @ basis)[:, 0, :]
        solved = along_basis / xp.where(spectrum == 0, spectrum + math.inf, spectrum)
        return {"direction": xp.reshape(basis @ solved[:, :, None], step.grad.shape)}

    def update(self, step: Step, state: Entries) -> Entries:
        """The plain step ends at z. The composite one minimises ½(y−z)ᵀH(y−z) + ηφ(y) over 𝒳."""
        entries = super().update(step, state)
        if not self.is_composite:
            return entries
        plain = step.xp.reshape(entries["update"], (step.blocks, 1, -1))
        update = composite_update(self._problem(step, state, plain), plain)
        return {"update": step.xp.reshape(update, step.grad.shape)}

    def _problem(self, step: Step, state: Entries, plain: Array) -> Problem:
        self.check_combination()  # Traced options were not there when this was built.
        self.check_bounds_fit(step.shape)
        xp, zero = step.xp, step.zeros(1, 1)

        def bound(value: Array, default: float) -> Array:
            value = default if value is None else value
            entries = xp.asarray(value, dtype=step.dtype, device=step.device)
            return xp.reshape(step.zeros(*step.shape) + entries, plain.shape)

        param, spectrum = xp.reshape(step.param, plain.shape), state["spectrum"][:, None, :]
        # An entry that has had no gradient lies exactly in H's null space, whatever eigh rounds.
        unseen = xp.linalg.diagonal(state["factor"])[:, :, None] == 0
        unseen = unseen & xp.any(spectrum == 0, axis=2, keepdims=True) & (spectrum != 0)
        penalty = next(iter(self.given(*PENALTIES)), None)
        has_box = self.given("lower", "upper")
        return Problem(
            step.backend,
            basis=xp.where(unseen, zero, state["basis"]),
            spectrum=spectrum,
            target=param + plain,
            start=param,
            penalty=penalty,
            weight=zero + self.lr * getattr(self, penalty) if penalty else zero,
            radius=None if self.radius is None else zero + self.radius,
            box=(bound(self.lower, -math.inf), bound(self.upper, math.inf)) if has_box else None,
            max_iterations=self.max_iterations,
        )

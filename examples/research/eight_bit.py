"""Shampoo whose factors are kept in 8 bits, after Wang and others, 2024, arXiv 2405.18144.

Rounding a factor's entries would swamp its small eigenvalues. So its diagonal stays exact, and
only its correlations, which lie in [−1, 1], become int8. They are rounded at random, since an
average moves too little in one step to reach the next level otherwise.
"""

from dataclasses import dataclass

from shampoo_ref import variants as v

LEVELS = 127


@dataclass(frozen=True, kw_only=True)
class EightBitShampoo(v.AdamWShampoo):
    relative_ridge: float = v.option(0.02, v.DECAY, "It must cover the rounding of a factor.")

    def init(self, step):
        state = super().init(step)
        for axis in self.axis_exponents(step.shape):
            size = state.pop(f"factor{axis}").shape[1]
            state[f"spread{axis}"] = step.zeros(size)
            state[f"correlation{axis}"] = step.zeros(size, size, dtype=step.xp.int8)
        return state

    def second_moments(self, step, state, keep, weight):
        """The factors are scratch: unpacked here, and used by the later stages of this step."""
        xp, axes, factors = step.xp, self.axis_exponents(step.shape), {}
        for axis in axes:
            correlation = xp.astype(state[f"correlation{axis}"], step.dtype) / LEVELS
            factors[f"factor{axis}"] = correlation * outer(state[f"spread{axis}"])
        new = super().second_moments(step, state | factors, keep, weight)
        for axis in axes:
            factor, size = new[f"factor{axis}"], step.shape[axis]
            spread = xp.sqrt(xp.linalg.diagonal(factor))
            levels = LEVELS * factor / (outer(spread) + xp.finfo(step.dtype).smallest_normal)
            noise = xp.triu(step.normal(size, size), k=1) / 3
            levels = xp.clip(xp.round(levels + noise + noise.mT), -LEVELS, LEVELS)
            new |= {f"spread{axis}": spread, f"correlation{axis}": xp.astype(levels, xp.int8)}
        return new


def outer(vectors):
    return vectors[:, :, None] * vectors[:, None, :]

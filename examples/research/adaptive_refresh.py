"""Eigenvalue-corrected Shampoo that refreshes a block's bases only when they no longer fit.

After Eschenhagen and others, 2025, arXiv 2506.03595: Adam runs in the factors' eigenbases, and a
basis Q is stale once too much of QᵀAQ lies off its diagonal.
"""

from dataclasses import dataclass

from shampoo_ref import variants as v


@dataclass(frozen=True, kw_only=True)
class AdaptiveEShampoo(v.MixedMethod):
    tolerance: float = v.option(0.3, v.DECAY, "The share of QᵀAQ's norm off its diagonal.")
    check_every: int = v.option(5, v.COUNT, "The steps between two looks at the bases.")

    def init(self, step):
        state = {"momentum": step.zeros(*step.shape), "squares": step.zeros(*step.shape)}
        for axis, size in enumerate(step.shape):
            state |= {f"factor{axis}": step.zeros(size, size), f"basis{axis}": step.eye(size)}
        return state

    def statistics(self, step, state):
        backend, (theta, beta) = step.backend, self.betas
        new = {"momentum": theta * state["momentum"] + (1 - theta) * step.grad}
        for axis in range(len(step.shape)):
            name = f"factor{axis}"
            new[name] = v.accumulate_gram(backend, state[name], beta, step.grad, 1 - beta, axis)
        return new

    def refreshes(self, k):
        return (k - 1) % self.check_every == 0

    def stale(self, step, state):
        stale = step.zeros() > 0
        for axis in range(len(step.shape)):
            a, q = state[f"factor{axis}"], state[f"basis{axis}"]
            diagonal = v.block_norms(step.backend, step.xp.sum(q * (a @ q), axis=1))
            stale |= diagonal < (1 - self.tolerance**2) ** 0.5 * v.block_norms(step.backend, a)
        return stale

    def roots(self, step, state):
        axes = range(len(step.shape))
        return {f"basis{axis}": v.eigenbasis(step, state[f"factor{axis}"]) for axis in axes}

    def direction(self, step, state):
        xp, (theta, beta), grad, u = step.xp, self.betas, step.grad, state["momentum"]
        bases = [state[f"basis{axis}"] for axis in range(len(step.shape))]
        for axis, q in enumerate(bases):
            grad, u = (v.mode_product(step.backend, x, q.mT, axis) for x in (grad, u))
        squares = beta * state["squares"] + (1 - beta) * grad * grad
        spread = xp.sqrt(step.debias(squares, beta))
        peak = xp.max(spread, axis=tuple(range(1, u.ndim)), keepdims=True)
        u = step.debias(u, theta) / (spread + self.eps + v.noise_floor(step) * peak)
        for axis, q in enumerate(bases):
            u = v.mode_product(step.backend, u, q, axis)
        return {"squares": squares, "direction": u}

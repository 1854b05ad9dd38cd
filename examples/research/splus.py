"""SPlus (Frans, Levine and Abbeel, 2025, arXiv 2506.07254): signs in the factors' eigenbases.

Its iterates are noisy, so a model is evaluated at their average:

    averaged = {name: optimizer.read(name, "average") for name in matrices}
"""

from dataclasses import dataclass

from shampoo_ref import variants as v


@dataclass(frozen=True, kw_only=True)
class SPlus(v.MixedMethod):
    refresh_every: int = v.option(20, v.COUNT, "The steps between two decompositions.")
    average_decay: float = v.option(0.95, v.DECAY, "The decay of the iterates' average.")

    needs_params = True

    def init(self, step):
        state = {"momentum": step.zeros(*step.shape), "average": step.zeros(*step.shape)}
        state["weight"] = step.zeros(*[1] * len(step.shape))  # That of the iterates so far.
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
        return (k == 1) | (k % self.refresh_every == 0)

    def roots(self, step, state):
        axes = range(len(step.shape))
        return {f"basis{axis}": v.eigenbasis(step, state[f"factor{axis}"]) for axis in axes}

    def direction(self, step, state):
        xp, axes, u = step.xp, range(len(step.shape)), state["momentum"]
        for axis in axes:
            u = v.mode_product(step.backend, u, state[f"basis{axis}"].mT, axis)
        peak = xp.max(xp.abs(u), axis=tuple(range(1, u.ndim)), keepdims=True)
        # The sign of rounding noise would be a full step.
        u = xp.sign(u) * xp.astype(xp.abs(u) > v.noise_floor(step) ** 0.5 * peak, step.dtype)
        for axis in axes:
            u = v.mode_product(step.backend, u, state[f"basis{axis}"], axis)
        return {"direction": u * len(step.shape) / sum(step.shape)}

    def update(self, step, state):
        update, rate = super().update(step, state)["update"], 1 - self.average_decay
        weight = state["weight"] + rate * (1 - state["weight"])
        average = state["average"] + rate / weight * (step.param + update - state["average"])
        return {"update": update, "average": average, "weight": weight}

"""PSGD with a Kronecker whitening preconditioner (Li, 2018, arXiv 1512.04202 and 1809.10232).

Each axis has a triangular Q, and U = M ×ᵢ QᵢᵀQᵢ. Random probes fit the Qs, with no decomposition.
"""

from dataclasses import dataclass

from shampoo_ref import variants as v


@dataclass(frozen=True, kw_only=True)
class PSGDKron(v.MixedMethod):
    fit_lr: float = v.option(0.1, v.POSITIVE, "The step of each fit of Q.", traceable=True)

    def init(self, step):
        factors = {f"q{axis}": step.eye(size) for axis, size in enumerate(step.shape)}
        return {"momentum": step.zeros(*step.shape)} | factors

    def statistics(self, step, state):
        theta = self.betas[0]
        momentum = theta * state["momentum"] + (1 - theta) * step.grad
        return {"momentum": momentum, "signal": step.debias(momentum, theta)}

    def roots(self, step, state):
        """A relative gradient step on ‖M ×ᵢ Qᵢ‖² + ‖probe ×ᵢ Qᵢ⁻ᵀ‖²."""
        backend, whitened, probe = step.backend, state["signal"], step.normal(*step.shape)
        for axis, size in enumerate(step.shape):
            q = state[f"q{axis}"]
            whitened = v.mode_product(backend, whitened, q, axis)
            probe = v.mode_product(backend, probe, backend.solve(q.mT, step.eye(size)), axis)
        fitted = {}
        for axis in range(len(step.shape)):
            a, b = (backend.gram(v.unfold(backend, x, axis)) for x in (whitened, probe))
            q, rate = state[f"q{axis}"], self.fit_lr / self.spectral_norm(step, a + b)
            fitted[f"q{axis}"] = q - rate * step.xp.triu(a - b) @ q
        return fitted

    def direction(self, step, state):
        backend, u = step.backend, state["signal"]
        for axis in range(len(step.shape)):
            u = v.mode_product(backend, u, backend.gram(state[f"q{axis}"].mT), axis)
        # Until the Qs have found their scale, keep U's root mean square to 1.1.
        axes = tuple(range(1, u.ndim))
        rms = step.xp.sqrt(step.xp.mean(u * u, axis=axes, keepdims=True))
        return {"direction": u / step.xp.maximum((rms + 1e-6) / 1.1, step.xp.ones_like(rms))}

    def spectral_norm(self, step, a):
        """A lower bound: one and a half power iterations from the longest column."""
        xp = step.xp
        longest = xp.argmax(xp.sum(a * a, axis=1, keepdims=True), axis=2, keepdims=True)
        x = a @ xp.take_along_axis(a, xp.broadcast_to(longest, a[:, :, :1].shape), axis=2)
        return xp.linalg.matrix_norm(a @ x, keepdims=True) / xp.linalg.matrix_norm(x, keepdims=True)

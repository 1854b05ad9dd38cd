"""The composite step by another route than the core's: one textbook method for all twelve cells.

With 50 digits, a term ½μ‖y − z‖² can pick the nearest minimiser and leave no visible bias.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from shampoo_ref.conformance.families.shampoo.oracle import oracle as plain_oracle
from shampoo_ref.conformance.oracle.exact import Arithmetic, Block, Exact, Number, exact, mp, norm

_OWN_OPTIONS = ("l1", "l2_norm", "squared_l2", "radius", "lower", "upper")
_TIE = mp.mpf(10) ** -28
_NOISE = mp.mpf(10) ** -45
_LOG_RIDGES = (mp.mpf(-95), mp.mpf(60))


def oracle(ar: Arithmetic, block: Block) -> Exact:
    block.refuse_all_but("delta", *_OWN_OPTIONS)
    options, x = block.options, block.param.ravel()
    plain = {name: value for name, value in options.items() if name not in _OWN_OPTIONS}
    z = ar.stored(x + plain_oracle(ar, dataclasses.replace(block, options=plain)).ravel())
    metric = _metric(ar, block.state["factor"], options.get("delta", 0))
    l1, l2_norm, squared_l2 = (
        options["lr"] * options.get(name, 0) for name in ("l1", "l2_norm", "squared_l2")
    )
    lower, upper = (
        exact(np.broadcast_to(exact(options.get(name, default)), block.param.shape)).ravel()
        for name, default in (("lower", -mp.inf), ("upper", mp.inf))
    )
    metric = metric + exact(np.eye(x.size)) * _TIE
    program = _Program(metric, metric @ z, l1, lower, upper, np.clip(z, lower, upper))

    ridge = squared_l2
    if l2_norm:  # Away from zero, κ‖y‖ has the gradient of ½ν‖y‖², with ν = κ/‖y‖.
        ridge = _root(lambda ridge: ridge * norm(program.solve(ridge)) / l2_norm - 1)
    if ridge < mp.inf and norm(program.solve(ridge)) > options.get("radius", mp.inf):
        ridge = _root(lambda ridge: 1 - norm(program.solve(ridge)) / options["radius"])
    y = program.solve(ridge) if ridge < mp.inf else x * 0
    # A solver's error is relative to its whole answer, but it leaves zeros and bounds exact.
    size = exact([max(abs(z))] * x.size)
    error = np.where((y == 0) | (y == lower) | (y == upper), 0, ar.stored(size) - size)
    return exact(y + error - x).reshape(block.param.shape)


def _metric(ar: Arithmetic, factor: Exact, delta: Number) -> Exact:
    """H, under the rank rule."""
    values, vectors = ar.eigh(factor)
    cutoff = ar.u ** mp.mpf(0.75) * norm(factor)
    h = exact([delta + (mp.sqrt(w) if w > cutoff else 0) for w in values])
    return exact((vectors * np.where(h > mp.sqrt(cutoff), h, 0)) @ vectors.T)


def _root(rising: Callable[[Number], Number]) -> Number:
    """Where a rising function of ν crosses zero, or infinity if it never does."""
    low, high = _LOG_RIDGES
    if rising(mp.exp(high)) < 0:
        return mp.inf
    while high - low > 0.1:
        middle = (low + high) / 2
        low, high = (middle, high) if rising(mp.exp(middle)) < 0 else (low, middle)
    return mp.exp(mp.findroot(lambda t: rising(mp.exp(t)), (low, high), "anderson", tol=1e-20))


@dataclasses.dataclass
class _Program:
    """½yᵀ(H + νI)y − bᵀy + κ‖y‖₁ over a box. `point` is feasible, and starts the next solve."""

    metric: Exact
    pull: Exact
    weight: Number
    lower: Exact
    upper: Exact
    point: Exact

    def solve(self, ridge: Number) -> Exact:
        """The primal active-set method, which pins or releases one entry at a time."""
        matrix = self.metric + np.diag([ridge] * self.point.size)
        signs = {i: mp.sign(y) for i, y in enumerate(self.point) if y not in self._stops(i)}
        while True:
            while signs and (blocked := self._descend(matrix, signs)):
                signs = {i: sign for i, sign in signs.items() if i not in blocked}
            gradient = matrix @ self.point - self.pull
            rates = [
                (way * (gradient[i] + self.weight * (mp.sign(y) or way)), i, mp.sign(y) or way)
                for i, y in enumerate(self.point)
                for way, end in ((1, self.upper[i]), (-1, self.lower[i]))
                if i not in signs and y != end
            ]
            rate, entry, sign = min(rates, default=(0, 0, 0))
            if rate >= -_NOISE:
                return self.point.copy()
            signs[entry] = sign

    def _stops(self, i: int) -> list[Number]:
        return [self.lower[i], self.upper[i], *([mp.zero] if self.weight else [])]

    def _descend(self, matrix: Exact, signs: dict[int, Number]) -> list[int]:
        """Move the entries in `signs` toward their optimum. Returns those that a stop halts."""
        free, point = list(signs), self.point
        pinned = point.copy()
        pinned[free] = mp.zero
        force = (self.pull - matrix @ pinned)[free] - exact(list(signs.values())) * self.weight
        best = exact(list(mp.lu_solve(matrix[np.ix_(free, free)].tolist(), force.tolist())))
        meetings = [
            ((stop - point[i]) / (goal - point[i]), i, stop)
            for i, goal in zip(free, best, strict=True)
            for stop in self._stops(i)
            if point[i] < stop <= goal or goal <= stop < point[i]
        ]
        if not meetings:
            point[free] = best
            return []
        share = min(meetings)[0]
        point[free] += (best - point[free]) * share
        blocked = {i: stop for reached, i, stop in meetings if reached <= share + _NOISE}
        point[list(blocked)] = list(blocked.values())
        return list(blocked)

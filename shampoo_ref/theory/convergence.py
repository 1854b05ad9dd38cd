"""What the papers prove: the rate of convergence, the regret, and the length of a step."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.algorithms.declarations import (
    COUNT,
    DECAY,
    FLAG,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    number,
    one_of,
    sequence_of,
)
from shampoo_ref.algorithms.shampoo import AdamWShampoo
from shampoo_ref.backend import Array
from shampoo_ref.linalg.factors import unfold
from shampoo_ref.runtime.tiling import tile
from shampoo_ref.theory.arguments import HOST, checked, on_host

_FRACTION = number("a number in (0, 1]", lambda value: 0 < value <= 1)
_RULES = {
    "smoothness": POSITIVE,
    "gap": POSITIVE,
    "variance": NON_NEGATIVE,
    "steps": COUNT,
    "shape": sequence_of(COUNT, 2),
    "gamma": _FRACTION,
    "tau": _FRACTION,
    "eps_hat": POSITIVE | NONE,
}
_ROUNDING = 1e-9
_ANOTHER_ALGORITHM = (
    "bias_correction",
    "nesterov",
    "graft",
    "diagonal",
    "refresh_every",
    "relative_ridge",
)


class Violation(NamedTuple):
    """A condition of the theorem that `option` breaks."""

    option: str
    value: Any
    condition: str

    def __str__(self) -> str:
        return f"{self.option} is {self.value!r}, but the theorem needs {self.condition}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Theorem:
    """Li, Dong and Lin's theorem (arXiv 2601.07326), for one problem and one length of run.

    Args:
        smoothness: L, the Lipschitz constant of ∇f in the Frobenius norm.
        gap: Δ = f(X₁) − f*.
        variance: σ² = (tr Σ_L + tr Σ_R)/2, for bounds on the noise's row and column covariances.
        steps: K.
        shape: (m, n).
        gamma: γ, the most that 1−θ may be.
        tau: τ, which scales ε.
        eps_hat: ε̂ ≥ ε, a lower bound on the ridged factors at every step. By default ε.

    >>> theorem = Theorem(smoothness=1, gap=1, variance=4, steps=2500, shape=(12, 4))
    >>> theorem.theta, theorem.eps, theorem.lr, round(theorem.bound, 6)
    (0.99, 0.25, 0.0025, 101.6)
    """

    smoothness: float
    gap: float
    variance: float
    steps: int
    shape: tuple[int, int]
    gamma: float = 1.0
    tau: float = 1.0
    eps_hat: float | None = None

    def __post_init__(self) -> None:
        for name, rule in _RULES.items():
            object.__setattr__(self, name, checked(name, getattr(self, name), rule))
        try:
            AdamWShampoo(**self.options())
        except (ArithmeticError, ValueError) as error:
            raise ValueError(f"float64 cannot hold the settings of {self}: {error}") from None
        if self._floor < self.eps * (1 - _ROUNDING):
            raise ValueError(f"eps_hat must be at least ε = {self.eps:.6g}; got {self.eps_hat!r}")

    @property
    def effective_variance(self) -> float:
        """σ̂² = max(σ², LΔ/(Kγ²))."""
        return max(self.variance, self._descent / self.gamma**2)

    @property
    def theta(self) -> float:
        """θ = 1 − √(LΔ/(Kσ̂²)). β may be anything from θ to √θ."""
        return 1 - math.sqrt(self._descent / self.effective_variance)

    @property
    def eps(self) -> float:
        """ε = τσ̂²/(m+n)."""
        return self.tau * self.effective_variance / sum(self.shape)

    @property
    def lr(self) -> float:
        """η = √(ε̂Δ/(4KLσ̂²))."""
        return self.max_initial_norm / (2 * self.steps)

    @property
    def max_weight_decay(self) -> float:
        """The largest λ: (L³σ̂²/Δ)^(1/4) / (√(1152ε̂)·K^(3/4))."""
        scale = (self.smoothness / self.steps) ** 0.75 * (
            self.effective_variance / self.gap
        ) ** 0.25
        return float(scale / math.sqrt(1152 * self._floor))

    @property
    def max_initial_norm(self) -> float:
        """The largest ‖X₁‖_op: √(ε̂KΔ/(Lσ̂²))."""
        ratio = self._floor / self.effective_variance
        return math.sqrt(ratio * self.steps * self.gap / self.smoothness)

    @property
    def bound(self) -> float:
        """The bound on (1/K) Σ E‖∇f(X_k)‖_*.

        (8√(m+n) + 119σ̂/√ε̂) · max{(σ²LΔ/K)^(1/4), √(LΔ/(γK))}
        """
        size = 8 * math.sqrt(sum(self.shape))
        noise = 119 * math.sqrt(self.effective_variance / self._floor)
        rate = max((self.variance * self._descent) ** 0.25, math.sqrt(self._descent / self.gamma))
        return float((size + noise) * rate)

    def options(self) -> dict[str, Any]:
        """The prescribed settings, with β = θ and the largest λ. Any p goes with them."""
        return {
            "lr": self.lr,
            "betas": (self.theta, self.theta),
            "eps": self.eps,
            "weight_decay": self.max_weight_decay,
        }

    def optax_options(self) -> dict[str, Any]:
        """`options()`, as optax spells them."""
        options = self.options()
        lr, (b1, b2) = options.pop("lr"), options.pop("betas")
        return {"learning_rate": lr, "b1": b1, "b2": b2} | options

    def violations(self, *, initial_norm: float = 0.0, **options: Any) -> list[Violation]:
        """The conditions that a run breaks, given ‖X₁‖_op and its optimizer's options.

        An option that is left out has the optimizer's default. optax's spelling works too.
        """
        initial_norm = checked("initial_norm", initial_norm, NON_NEGATIVE)
        method = AdamWShampoo.create(**_without_optax_spelling(options))
        return [*self._broken_ranges(method, initial_norm), *self._broken_structure(method)]

    def _broken_ranges(self, method: AdamWShampoo, initial_norm: float) -> Iterator[Violation]:
        theta, beta = method.betas
        # Without decay the method does not depend on the origin, so neither does the theorem.
        reach = self.max_initial_norm if method.weight_decay else math.inf
        for option, value, formula, low, high in (
            ("betas[0]", theta, "θ = 1 − √(LΔ/(Kσ̂²))", self.theta, self.theta),
            ("betas[1]", beta, "θ ≤ β ≤ √θ", theta, math.sqrt(theta)),
            ("eps", method.eps, "ε = τσ̂²/(m+n)", self.eps, self.eps),
            ("lr", method.lr, "η = √(ε̂Δ/(4KLσ̂²))", self.lr, self.lr),
            ("weight_decay", method.weight_decay, "a small λ", 0, self.max_weight_decay),
            ("initial_norm", initial_norm, "a small ‖X₁‖_op", 0, reach),
        ):
            if not low * (1 - _ROUNDING) <= value <= high * (1 + _ROUNDING):
                allowed = f"{low:.10g}" if low == high else f"from {low:.10g} to {high:.10g}"
                yield Violation(option, value, f"{formula}: {allowed}")

    def _broken_structure(self, method: AdamWShampoo) -> Iterator[Violation]:
        for option in _ANOTHER_ALGORITHM:
            default = method.declarations()[option].default
            if getattr(method, option) != default:
                yield Violation(option, getattr(method, option), repr(default))
        if method.batch_axes:
            yield Violation("batch_axes", method.batch_axes, "one matrix")
        if tile(self.shape, None, method.merge, None).merged != self.shape:
            yield Violation("merge", method.merge, "the matrix to stay a matrix")
        if tile(self.shape, None, None, method.block_size).regions[0].block != self.shape:
            yield Violation("block_size", method.block_size, "one block")
        exponents = method.axis_exponents(self.shape)
        if any(self.shape[axis] > (method.max_dim or math.inf) for axis in exponents):
            yield Violation("max_dim", method.max_dim, "full factors")
        if exponents and not math.isclose(sum(exponents.values()), 0.5):
            yield Violation("exponents", method.exponents, "exponents that sum to 1/2")

    @property
    def _descent(self) -> float:
        """LΔ/K."""
        return self.smoothness * self.gap / self.steps

    @property
    def _floor(self) -> float:
        """ε̂."""
        return self.eps_hat or self.eps


def _without_optax_spelling(options: dict[str, Any]) -> dict[str, Any]:
    if "learning_rate" in options and "lr" not in options:
        options["lr"] = options.pop("learning_rate")
    if options.keys() & {"b1", "b2"} and "betas" not in options:
        theta, beta = AdamWShampoo().betas
        options["betas"] = options.pop("b1", theta), options.pop("b2", beta)
    return options


# Bounds on Σ f_k(X_k) − f_k(X*), for convex losses and any X*, from a run's own gradients.


def shampoo_regret_bound(
    grads: Iterable[Array], *, lr: float, distance: float, eps: float = 1e-12
) -> float:
    """(D²/2η + ηϱ) · Π tr (Hⁱ)^(1/2r), for classic Shampoo on one block with r axes.

    Hⁱ = εI + Σ matᵢ(G)matᵢ(G)ᵀ, and `distance` is D = max ‖X_k − X*‖_F. ϱ is the geometric mean,
    over the axes, of the largest numerical rank of any matᵢ(G).
    """
    lr, eps = checked("lr", lr, POSITIVE), checked("eps", eps, NON_NEGATIVE)
    distance = checked("distance", distance, NON_NEGATIVE)
    stack = _stacked(grads)
    order = stack.ndim - 1
    rank = traces = 1.0
    for axis in range(order):
        rank *= np.linalg.matrix_rank(unfold(HOST, stack, axis)).max() ** (1 / order)
        # The run's unfoldings side by side. Forming Hⁱ would round its small eigenvalues away.
        values = np.linalg.svdvals(unfold(HOST, stack[None], axis + 1)[0])
        values = np.pad(values, (0, stack.shape[axis + 1] - len(values)))
        traces *= np.sum(np.hypot(values, math.sqrt(eps)) ** (1 / order))
    return float((distance**2 / (2 * lr) + lr * rank) * traces)


def adagrad_regret_bound(
    grads: Iterable[Array],
    *,
    lr: float,
    distance: float,
    delta: float = 0.0,
    optimum_norm: float | None = None,
    diagonal: bool = False,
) -> float:
    """(δ/η)‖x*‖² + (D²/2η + η) · tr S^(1/2), for full-matrix AdaGrad from x₁ = 0.

    `distance` is D = max ‖x_k − x*‖₂, and `optimum_norm` is ‖x*‖₂, which only δ > 0 needs.
    `diagonal` gives the bound of diagonal AdaGrad, which is `block_size=1`: S keeps only its
    diagonal, and D may be taken in the ∞-norm.
    """
    lr, delta = checked("lr", lr, POSITIVE), checked("delta", delta, NON_NEGATIVE)
    distance = checked("distance", distance, NON_NEGATIVE)
    norm = checked("optimum_norm", optimum_norm, NON_NEGATIVE if delta else NON_NEGATIVE | NONE)
    stack = _stacked(grads)
    rows = stack.reshape(len(stack), -1)
    roots = (
        np.hypot.reduce(rows) if checked("diagonal", diagonal, FLAG) else np.linalg.svdvals(rows)
    )
    trace = np.sum(np.abs(roots))
    return float(delta / lr * (norm or 0) ** 2 + (distance**2 / (2 * lr) + lr) * trace)


def _stacked(grads: Iterable[Array]) -> Array:
    arrays = [np.atleast_1d(on_host("each of grads", grad)) for grad in grads]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or 0 in shapes[0]:
        raise ValueError(f"grads must hold one or more gradients of one shape; got shapes {shapes}")
    stack = np.stack(arrays)
    if not np.isfinite(stack).all():
        raise ValueError("grads contains NaN or inf")
    return stack


# How long a step of AdamW-style Shampoo can be.


def step_bound(theta: float, beta: float, k: float = math.inf) -> float:
    """c_k, which bounds each block's ‖U_k‖_op whatever the gradients. By default, for every k.

        c_k² = (1−θ)²/(1−β) · Σ_{j<k} (θ²/β)ʲ

    It needs conjugate p and q, full factors and fresh roots, and no grafting, Nesterov or bias
    correction. Allow 1e-3 of it for rounding.

    >>> round(step_bound(0.9, 0.9, 1) ** 2, 12), round(step_bound(0.9, 0.9), 12)
    (0.1, 1.0)
    """
    theta, beta = checked("theta", theta, DECAY), checked("beta", beta, DECAY)
    k = checked("k", k, COUNT | one_of(math.inf))
    return float((1 - theta) * math.sqrt(_geometric_sum(theta, beta, k) / (1 - beta)))


def _geometric_sum(theta: float, beta: float, k: float) -> float:
    """Σ_{j<k} (θ²/β)ʲ, which stays accurate where the ratio is near 1."""
    if k == 1 or theta == 0:
        return 1.0
    if beta == 0:
        return math.inf
    log_ratio = 2 * math.log(theta) - math.log(beta)
    try:
        return math.expm1(k * log_ratio) / math.expm1(log_ratio) if log_ratio else k
    except OverflowError:
        return math.inf

"""The oracle for cases too large or too long for mpmath, against which the tests prove it.

It is the plain ports' equations in another arithmetic: `Accurate` gives the expected values, and
`Perturbed` shows how far rounding can move them.
"""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from shampoo_ref.conformance.conventions import concerning, port_with
from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo
from shampoo_ref.conformance.model import (
    PARAM_DTYPE,
    STATE_DTYPE,
    Case,
    Conventions,
    Floats,
    Outputs,
    Profile,
    Rule,
)
from shampoo_ref.conformance.ports.plain import Mixin, PlainPort

BFLOAT16_ROUNDING = 2.0**-8
_TIE = 1e3  # In units of u.
_UNSEEN = 1e-13  # A relative change that no tolerance is tight enough to see.
_OPTIONS = {
    *("lr", "weight_decay", "betas", "eps", "delta", "p", "q", "exponents", "relative_ridge"),
    *("batch_axes", "merge", "block_size", "max_dim", "refresh_every", "start_step"),
    *("graft", "graft_beta", "graft_eps", "graft_gain", "nesterov", "bias_correction", "diagonal"),
    *("factor_beta", "iterations", "coefficients", "scale", "on_nonfinite"),
}


class IllPosed(ValueError):
    """Rounding could decide a choice in this case, so that right ports could differ widely."""


def plain_of(algorithm: str) -> type[PlainPort]:
    return PlainRelatives if algorithm in PlainRelatives.algorithms else PlainShampoo


def can_run(case: Case) -> bool:
    """It has no composite step, and takes no given state."""
    return case.tier == "trajectory" and case.options.keys() <= _OPTIONS


@dataclasses.dataclass
class Float64Oracle:
    """`rules` collects those that take effect. SOAP's shift is too slight to count as one.

    `variant` changes the port, and a run that passes the `deadline` raises TimeoutError.
    """

    profile: Profile
    conventions: Conventions = dataclasses.field(default_factory=dict)
    variant: Sequence[Mixin] = ()
    deadline: float = math.inf
    rules: set[Rule] = dataclasses.field(default_factory=set)

    def expected(self, case: Case) -> Outputs:
        _require_runnable(case)
        return self._port(case, [Accurate]).answer(case, self.profile)

    def plain(self, case: Case) -> Outputs:
        """As accurate as any port in float64. It takes every tier."""
        return self._port(case, []).answer(case, self.profile)

    def perturbed(self, case: Case, seed: int, gain: float = 1) -> Outputs:
        """With random errors of `gain` times the profile's rounding."""
        _require_runnable(case)
        port = self._port(case, [Perturbed])
        u = float(np.finfo(STATE_DTYPE[self.profile]).eps)
        of_iteration = BFLOAT16_ROUNDING if self.profile == "bfloat16" else u
        of_params = float(np.finfo(PARAM_DTYPE[self.profile]).eps)
        if case.param_dtype:  # Libraries round to 16 bits by way of float32.
            of_params = float(np.finfo(np.float32).eps) / 2
        cast(Perturbed, port).disturb(seed, gain * u, gain * of_iteration, gain * of_params)
        return port.answer(case, self.profile)

    def _port(self, case: Case, arithmetic: Sequence[Mixin]) -> PlainPort:
        plain = plain_of(case.algorithm)
        watcher = _RelativesRules if plain is PlainRelatives else _ShampooRules
        conventions = concerning(self.conventions, case)
        port = port_with(plain, conventions, arithmetic=[*self.variant, *arithmetic, watcher, Wide])
        cast(_Rules, port).oracle = self
        return port


def _require_runnable(case: Case) -> None:
    if not can_run(case):
        raise ValueError(f"the float64 oracle lacks the tier or an option of {case.id}")


class Unshifted(PlainRelatives):
    """SOAP without the shift cI, as a port that lacks the rank rule may be."""

    def shift(self, axis: int) -> float:
        return super().shift(axis) - self.floor * ("basis_shift" not in self.conventions)


class Wide(PlainPort):
    """It computes in float64, but its rules use the u of the profile's state."""

    def state_dtype(self, profile: Profile) -> np.dtype[Any]:
        self._u = float(np.finfo(STATE_DTYPE[profile]).eps)
        return np.dtype(float)

    def param_dtype(self, profile: Profile) -> str:
        return "float64"

    @property
    def u(self) -> float:
        return self._u

    def move(self, param: Floats, update: Floats) -> Floats:
        param += update
        return update


class History:
    """A factor A as rows H with A = HᵀH. A is never formed, and H has twice its digits."""

    ndim = 2

    def __init__(self, rows: Floats) -> None:
        self.rows, self.shape = rows, (rows.shape[1],) * 2

    def __len__(self) -> int:
        return int(self.shape[0])

    def __truediv__(self, divisor: float) -> "History":
        return History(self.rows / math.sqrt(divisor))

    def __matmul__(self, matrix: Floats) -> Floats:
        return np.asarray(self.rows.T @ (self.rows @ matrix))

    def diagonal(self) -> Floats:
        return np.asarray(np.sum(self.rows**2, axis=0))

    def trace(self) -> float:
        return float(self.diagonal().sum())


class Accurate(PlainPort):
    """It holds each factor as its history, and iterates on Muon's singular values alone."""

    def gram_update(
        self, factor: Any, gradient: Floats, axis: int, keep: float, weight: float
    ) -> Any:
        if factor.ndim == 1:
            return super().gram_update(factor, gradient, axis, keep, weight)
        # A factor starts as a multiple of I.
        old = factor.rows if isinstance(factor, History) else np.sqrt(factor[factor.any(axis=1)])
        rows = np.vstack([math.sqrt(keep) * old, math.sqrt(weight) * self.unfold(gradient, axis).T])
        is_long = len(rows) > 2 * len(factor)
        return History(np.asarray(np.linalg.qr(rows, mode="r")) if is_long else rows)

    def eigh(self, matrix: Any) -> tuple[Floats, Floats]:
        nulls = max(len(matrix) - len(matrix.rows), 0)
        _, values, vectors = np.linalg.svd(matrix.rows, full_matrices=nulls > 0)
        return np.append(np.zeros(nulls), values[::-1] ** 2), vectors[::-1].T

    def norm(self, array: Any) -> float:
        if not isinstance(array, History):
            return super().norm(array)
        peak = float(np.abs(array.rows).max()) or 1
        return peak**2 * super().norm((array.rows / peak) @ (array.rows / peak).T)

    def iterate(self, x: Floats, steps: list[list[float]]) -> Floats:
        left, values, right = np.linalg.svd(x, full_matrices=False)
        return np.asarray(left * iterated(values, steps) @ right)


def iterated(singular_values: Floats, steps: Sequence[Sequence[Any]]) -> Floats:
    """What Muon's iteration makes of each singular value."""
    x = singular_values
    for a, b, c in steps:
        squares = x * x
        x = x * (a + squares * (b + squares * c))
    return x


class Perturbed(PlainPort):
    """The Gram form that ports compute, with a random error in each result."""

    def disturb(self, seed: int, size: float, of_iteration: float, of_params: float = 0) -> None:
        """Errors are uniform up to these relative sizes. Negated sizes make opposite errors."""
        self._random = np.random.default_rng(seed)
        self.size, self._of_iteration, self._of_params = size, of_iteration, of_params

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        return {name: self._rounded(value) for name, value in super().read(options).items()}

    def stored(self, value: Any) -> Any:
        return value + self.noise(value)

    def step(self, param: Floats, grad: Floats) -> Floats:
        return np.asarray(self.stored(super().step(param, self.stored(grad))))

    def move(self, param: Floats, update: Floats) -> Floats:
        seen = update + self.noise(param + update, self._of_params)
        return super().move(param, np.where(update == 0, 0, seen))

    def target(self, param: Floats, update: Floats) -> Floats:
        target = super().target(param, update)
        return np.asarray(target + self.noise(target, self._of_params))

    def matmul(self, left: Floats, right: Floats) -> Floats:
        errors = self.noise(np.abs(left) @ np.abs(right))
        return np.asarray(super().matmul(left, right) + errors)

    def eigh(self, matrix: Floats) -> tuple[Floats, Floats]:
        """A solver's error follows the whole matrix's norm, so small eigenvalues suffer most."""
        if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
            return super().eigh(self.stored(matrix))  # It has nothing to solve.
        ones = np.ones_like(matrix)
        largest = np.linalg.eigvalsh(matrix)[-1]
        values, vectors = super().eigh(matrix + self.noise(largest * ones))
        return values, vectors + self.noise(ones)

    def iterate(self, x: Floats, steps: list[list[float]]) -> Floats:
        """In 16 bits, a product is summed in float32, and then rounded like any other result."""

        def rounded(array: Floats) -> Floats:
            return np.asarray(array + self.noise(array, self._of_iteration))

        x = rounded(x) * rounded(np.ones(1))  # The norm is rounded too.
        for a, b, c in steps:
            gram = rounded(self.matmul(x, x.T))
            polynomial = rounded(rounded(b * gram) + rounded(c * self.matmul(gram, gram)))
            x = rounded(rounded(a * x) + rounded(self.matmul(polynomial, x)))
        return x

    def noise(self, sizes: Any, share: float | None = None) -> Any:
        share = self.size if share is None else share
        return self._random.uniform(-1, 1, np.shape(sizes)) * share * sizes

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._rounded(item) for item in value]
        is_narrow = isinstance(value, float) and self.u > 2.0**-52
        return float(np.float32(value)) if is_narrow else value


class _Rules(PlainPort):
    """It notes each of the specification's rules that takes effect."""

    oracle: Float64Oracle

    def step(self, param: Floats, grad: Floats) -> Floats:
        if time.monotonic() > self.oracle.deadline:
            raise TimeoutError
        return super().step(param, grad)

    def note(self, rule: Rule, acts: Any) -> None:
        if acts:
            self.oracle.rules.add(rule)

    def ridge(self, factor: Floats, eps: float) -> float:
        ridge = super().ridge(factor, eps)
        is_raised = self.algorithm != "kl_shampoo" and 4 * self.u < 2.0**-42
        acts = ridge > eps and "pseudo_inverse" not in self.conventions
        self.note("raised_ridge_rule" if is_raised else "ridge_rule", acts)
        return ridge

    def recorded(self, before: float, size: float) -> float:
        most = super().recorded(before, size)
        self.note("quiet_rule", most != size and "no_cap" not in self.conventions)
        return most

    def raised(self, before: float, shortest: float) -> float:
        most = super().raised(before, shortest)
        self.note("quiet_rule", most != before and "no_cap" not in self.conventions)
        return most


class _ShampooRules(_Rules, PlainShampoo):
    def inverse_metric(self, values: Floats, cutoff: float) -> Floats:
        inverse = super().inverse_metric(values, cutoff)
        is_cut = (values > 1e-12 * cutoff) & (values <= cutoff)
        self.note("rank_rule", not inverse.all() or is_cut.any())
        return inverse


class _RelativesRules(_Rules, PlainRelatives):
    def adam_eps(self, squares: Floats) -> float:
        eps = super().adam_eps(squares)
        self.note("rank_rule", eps > self.eps)
        return eps

    def eigenbasis(self, axis: int) -> Floats:
        basis = super().eigenbasis(axis)
        self.state[f"null{axis}"] = basis[:, len(basis) - self._nulls :]
        return basis

    def null_basis(self, vectors: Floats) -> Floats:
        self._nulls = vectors.shape[1]
        return super().null_basis(vectors)

    def step_and_refresh(self, grad: Floats) -> Floats:
        """The basis of a null space matters once it leaves a choice, and a gradient reaches it."""
        for axis in self.axes:
            null = self.state.get(f"null{axis}")
            if null is not None and null.shape[1] > 1:
                inside = null.T @ self.unfold(grad, axis)
                # Adam is linear in entries far below ε, and then no basis matters.
                effect = self.norm(inside) * np.abs(inside).max() / self.eps
                self.note("rank_rule", effect > _UNSEEN * self.norm(grad))
        return super().step_and_refresh(grad)

    def improve_basis(self, axis: int) -> None:
        is_null = self.estimates(axis) <= self.floor
        super().improve_basis(axis)
        self.state[f"null{axis}"] = self.state[f"basis{axis}"][:, is_null]

    def ranking(self, estimates: Floats) -> Floats:
        ordered = np.sort(estimates)
        gaps = np.diff(ordered)
        is_tie = (gaps > 0) & (gaps < _TIE * self.u * ordered[:-1])
        if isinstance(self, Accurate) and is_tie.any():  # In another run, rounding may make one.
            raise IllPosed("SOAP's sort meets a near tie")
        return super().ranking(estimates)

    def divisor(self, norm: float) -> float:
        has_eps = self.conventions.keys() & {"norm_eps_added", "norm_eps_clamped"}
        self.note("norm_floor_rule", 0 < norm < 1e-16 and not has_eps)
        return super().divisor(norm)

    def is_signal(self, singular_values: Floats) -> Floats:
        kept = super().is_signal(singular_values)
        self.note("rank_rule", not kept.all())
        return kept

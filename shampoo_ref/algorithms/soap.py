"""SOAP: Adam in the eigenbases of Shampoo's factors."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar, Self

from shampoo_ref.algorithms.adamw_fallback import MixedMethod
from shampoo_ref.algorithms.declarations import (
    COUNT,
    DECAY,
    GRADIENT,
    GRAM,
    NONE,
    SQUARES,
    Entry,
    option,
)
from shampoo_ref.algorithms.method import Cost, Step, noise_floor
from shampoo_ref.algorithms.shampoo_options import (
    DEFAULT_MAX_DIM,
    INTERVAL,
    Interval,
    has_full_factor,
    interval_at,
    longest_interval,
)
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg.factors import accumulate_gram, mode_product
from shampoo_ref.linalg.roots import normalize


@dataclasses.dataclass(frozen=True, kw_only=True)
class SOAP(MixedMethod):
    """SOAP (Vyas and others, 2024). With Q_L and Q_R the eigenbases of Shampoo's factors:

    G̃ = Q_Lᵀ G Q_R        M ← θM + (1−θ)G̃        V ← βV + (1−β)G̃²
    U = Q_L · M/(√V+ε) · Q_Rᵀ, with Adam's bias correction

    The first step only builds the bases. Vectors are not rotated.
    """

    refresh_every: Interval = option(
        10, INTERVAL, "F: improve the bases by one QR iteration after every F steps."
    )
    factor_beta: float | None = option(
        None, DECAY | NONE, "The decay of the factors. By default β.", traceable=True
    )
    max_dim: int | None = option(
        None,
        COUNT | NONE,
        "An axis longer than this after blocking is not rotated. By default, one longer than "
        f"{DEFAULT_MAX_DIM} is refused.",
        unset=DEFAULT_MAX_DIM,
    )

    # The direction uses the bases from before this gradient.
    order: ClassVar[tuple[str, ...]] = ("statistics", "direction", "roots", "scaling", "update")

    @property
    def factor_decay(self) -> Array:
        return self.betas[1] if self.factor_beta is None else self.factor_beta

    def rotated_axes(self, shape: Shape) -> list[int]:
        return [
            axis
            for axis, size in enumerate(shape)
            if len(shape) > 1 and not self.diagonal and has_full_factor(size, self.max_dim)
        ]

    def refreshes(self, k: Array) -> Array:
        return (k - 1) % interval_at(self.refresh_every, k) == 0

    def init(self, step: Step) -> Entries:
        state = {"momentum": step.zeros(*step.shape), "squares": step.zeros(*step.shape)}
        for axis in self.rotated_axes(step.shape):
            state[f"factor{axis}"] = step.zeros(step.shape[axis], step.shape[axis])
            state[f"basis{axis}"] = step.eye(step.shape[axis])
        return state

    def entries(self, shape: Shape) -> dict[str, Entry]:
        (theta, beta), rotated = self.betas, tuple(self.rotated_axes(shape))
        declared = {
            "momentum": Entry("average", GRADIENT, theta, rotated=rotated),
            "squares": Entry("average", SQUARES, beta, rotated=rotated),
        }
        for axis in rotated:
            declared[f"factor{axis}"] = Entry("average", GRAM, self.factor_decay, axis)
            declared[f"basis{axis}"] = Entry("basis", "eigenvectors", axis=axis, rotated=(1,))
        return declared

    def cost(self, shape: Shape) -> Cost:
        longest = 0 if self.diagonal else self.max_dim or math.inf
        sizes = tuple(size for size in shape if size <= longest)
        products = math.prod(shape) * (4 * sum(sizes) + 10)
        return Cost(products, sizes, longest_interval(self.refresh_every))

    def without_limits(self) -> Self:
        return self.with_traced({"max_dim": math.inf}) if self.max_dim is None else self

    def statistics(self, step: Step, state: Entries) -> Entries:
        """The momentum is kept in the bases, which saves rotating it on every step."""
        backend, (theta, beta), started = step.backend, self.betas, step.k > 1
        rotated = self.into_bases(step, state, step.grad)
        entries = {
            "momentum": backend.blend(state["momentum"], theta, rotated, started * (1 - theta)),
            "squares": backend.blend_squares(state["squares"], beta, rotated, started * (1 - beta)),
        }
        keep = self.factor_decay
        for axis in self.rotated_axes(step.shape):
            name = f"factor{axis}"
            entries[name] = accumulate_gram(backend, state[name], keep, step.grad, 1 - keep, axis)
        return entries

    def direction(self, step: Step, state: Entries) -> Entries:
        xp, (theta, beta) = step.xp, self.betas
        spread = xp.sqrt(state["squares"])
        # Rotating a low-rank gradient leaves rounding noise, which Adam would make a full step.
        peak = xp.max(spread, axis=tuple(range(1, spread.ndim)), keepdims=True)
        eps = xp.maximum(noise_floor(step) * peak, xp.zeros_like(peak) + self.eps)
        lag = (step.k > 1) * -1  # Adam starts one step late. Until then M is zero.
        correction = step.debias(1.0, theta, lag) / step.debias(1.0, beta, lag) ** 0.5
        adam = state["momentum"] / step.backend.blend(spread, 1 / correction, eps, 1 / correction)
        return {"direction": self.out_of_bases(step, state, adam)}

    def roots(self, step: Step, state: Entries) -> Entries:
        return step.cond(
            step.k == 1,
            lambda: self._first_bases(step, state),
            lambda: self._next_bases(step, state),
        )

    def ceiling(self, shape: Shape, norms: Mapping[str, Array]) -> tuple[Array, Array]:
        axes, (theta, beta) = self.rotated_axes(shape), self.betas
        rotation = math.prod(1 + norms[f"basis{axis}"] for axis in axes)
        moment = rotation * (norms["momentum"] + norms["grad"]) + 1
        direction = rotation * moment / (1 - theta) / self.eps
        seconds = norms["squares"] + sum(norms[f"factor{axis}"] for axis in axes)
        return (seconds + moment * moment + self.eps) / (1 - beta) + direction, direction

    def into_bases(self, step: Step, state: Entries, stack: Array) -> Array:
        for axis in self.rotated_axes(step.shape):
            stack = mode_product(step.backend, stack, state[f"basis{axis}"].mT, axis)
        return stack

    def out_of_bases(self, step: Step, state: Entries, stack: Array) -> Array:
        for axis in self.rotated_axes(step.shape):
            stack = mode_product(step.backend, stack, state[f"basis{axis}"], axis)
        return stack

    def _first_bases(self, step: Step, state: Entries) -> Entries:
        return {"momentum": state["momentum"], "squares": state["squares"]} | {
            f"basis{axis}": eigenbasis(step, state[f"factor{axis}"])
            for axis in self.rotated_axes(step.shape)
        }

    def _next_bases(self, step: Step, state: Entries) -> Entries:
        """M moves into the new bases. V cannot, and only follows the sorting."""
        entries, squares = {}, state["squares"]
        for axis in self.rotated_axes(step.shape):
            name = f"basis{axis}"
            entries[name], ranking = improve_basis(step, state[f"factor{axis}"], state[name])
            squares = permute(step, squares, ranking, axis)
        momentum = self.into_bases(step, entries, self.out_of_bases(step, state, state["momentum"]))
        return entries | {"momentum": momentum, "squares": squares}


# SOAP's bases. A solver is free to choose within a null space, and signs, so both are pinned.


def eigenbasis(step: Step, factor: Array) -> Array:
    """Eigenvectors as columns, by falling eigenvalue.

    With P the projector onto the null space, the basis there is that of P·diag(1…d)·P.
    """
    xp, backend, size = step.xp, step.backend, factor.shape[1]
    factor = _normalized(step, factor)
    values, vectors = backend.eigh(factor)
    null = backend.gram(vectors * xp.astype(values <= noise_floor(step), step.dtype)[:, None, :])
    ramp = xp.arange(1, size + 1, dtype=step.dtype, device=step.device) / size
    values, vectors = backend.eigh(factor - backend.matmul(null * ramp, null))
    return _pin_signs(step, permute(step, vectors, _falling(step, values), axis=1))


def improve_basis(step: Step, factor: Array, basis: Array) -> tuple[Array, Array]:
    """Sort Q by diag(QᵀAQ), then take qr((A + cI)Q). Also returns the order of the sort.

    The shift moves no eigenvector. It keeps the old basis where AQ is only rounding noise.
    """
    xp, floor = step.xp, noise_floor(step)
    image = step.backend.matmul(_normalized(step, factor), basis)
    values = xp.sum(basis * image, axis=1)
    ranking = _falling(step, xp.maximum(values, step.zeros(1) + floor))
    shifted = permute(step, step.backend.blend(image, 1, basis, floor), ranking, axis=1)
    improved = step.backend.batched(lambda matrices: xp.linalg.qr(matrices)[0], shifted)
    return _pin_signs(step, improved), ranking


def permute(step: Step, stack: Array, order: Array, axis: int) -> Array:
    """Reorder each block along `axis`, by its own row of `order`."""
    along_axis = [size if other == axis else 1 for other, size in enumerate(stack.shape[1:])]
    indices = step.xp.broadcast_to(step.xp.reshape(order, (step.blocks, *along_axis)), stack.shape)
    return step.xp.take_along_axis(stack, indices, axis=axis + 1)


def _normalized(step: Step, factor: Array) -> Array:
    return normalize(step.backend, factor, step.xp.finfo(step.dtype).smallest_normal)[0]


def _falling(step: Step, values: Array) -> Array:
    return step.xp.argsort(-values, axis=1, stable=True)


def _pin_signs(step: Step, basis: Array) -> Array:
    """Make Σⱼ qⱼ/(j + π) positive. Signs change no update, but this makes states comparable."""
    xp = step.xp
    weights = 1 / (xp.arange(basis.shape[1], dtype=step.dtype, device=step.device) + xp.pi)
    leaning = weights[None, :] @ basis
    return basis * xp.copysign(xp.ones_like(leaning), leaning)

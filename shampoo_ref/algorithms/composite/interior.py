"""Mehrotra's interior-point method, which finds the optimal face however ill-conditioned H is.

With t ≥ |y| in place of ℓ₁, each entry has four slacks: t + y, t − y, y − lower and upper − y.
They and their multipliers are shaped (blocks, 4, d).
"""

from typing import Any, NamedTuple

from shampoo_ref.algorithms.composite.faces import Face, Program, side
from shampoo_ref.algorithms.composite.linear import factorize
from shampoo_ref.algorithms.composite.loop import iterate, select
from shampoo_ref.algorithms.composite.problem import clamp
from shampoo_ref.backend import Array

_FIRST_GAP = 0.1
_TO_THE_BOUNDARY = 0.995


class Path(NamedTuple):
    point: Array
    slacks: Array
    multipliers: Array
    stiffness: Array  # The barrier's curvature on each entry.
    free: Array  # A guess at the optimal face.


def unstarted(program: Program) -> Path:
    """A path of the right shapes, which `follow` replaces by a real start."""
    xp, zeros = program.backend.xp, program.target * 0
    slacks = xp.concat([zeros] * 4, axis=1)
    return Path(zeros, slacks, slacks, zeros, zeros != 0)


def follow(program: Program, path: Path, active: Array, limit: int) -> tuple[Path, Face]:
    """Go on until the guess at the face holds still, and return that face."""
    backend, xp = program.backend, program.backend.xp
    fresh = path.slacks[:, :1, :1] == 0
    path = select(xp, fresh, _start(program), path)
    options = {"dtype": path.point.dtype, "device": backend.device(path.point)}
    by_point = xp.asarray([[1.0], [-1.0], [1.0], [-1.0]], **options)
    by_cap = xp.asarray([[1.0], [1.0], [0.0], [0.0]], **options)
    weight, size = _weight(program), path.point.shape[2]

    def advance(path: Path, _: Array) -> tuple[Path, Array]:
        point, slacks, multipliers = path[:3]
        ratios = multipliers / slacks
        total = by_cap.mT @ ratios
        tilt = (ratios[:, :1, :] - ratios[:, 1:2, :]) / total
        # t is eliminated, which leaves one system in y.
        solve = factorize(
            backend, program.matrix + (path.stiffness + program.shift) * program.identity
        )
        along = by_point - by_cap * tilt
        gradient = program.gradient(point)

        def newton(aim: Array) -> tuple[Array, Array, Array, Array]:
            """The step toward multipliers = `aim`, and 1 / the length that reaches a wall."""
            move = solve(xp.sum(along * aim, axis=1, keepdims=True) - (gradient - tilt * weight))
            d_slacks = along * move + by_cap * ((by_cap.mT @ aim - weight) / total)
            d_multipliers = aim - multipliers - ratios * d_slacks
            rates = xp.minimum(d_slacks / slacks, d_multipliers / multipliers)
            return move, d_slacks, d_multipliers, -xp.min(rates, axis=(1, 2), keepdims=True)

        gap = xp.sum(slacks * multipliers, axis=(1, 2), keepdims=True)
        _, d_slacks, d_multipliers, rate = newton(slacks * 0)
        predicted = (slacks + d_slacks / rate) * (multipliers + d_multipliers / rate)
        fall = xp.sum(predicted, axis=(1, 2), keepdims=True) / gap
        goal = fall * fall * fall * gap / (4 * size)
        move, d_slacks, d_multipliers, rate = newton((goal - d_slacks * d_multipliers) / slacks)
        length = 1 / xp.maximum(rate / _TO_THE_BOUNDARY, xp.ones_like(rate))
        point, multipliers = point + length * move, multipliers + length * d_multipliers
        slacks = _realigned(xp, slacks + length * d_slacks, point)

        # The barrier stiffens without limit on a pinned entry, and fades on a free one.
        stiffness = _stiffness(multipliers / slacks)
        free = (stiffness < path.stiffness) | (stiffness < program.weakest)
        changes = xp.sum(xp.astype(free != path.free, point.dtype), axis=2, keepdims=True)
        more = changes > size // 100
        return Path(point, slacks, multipliers, stiffness, free), more

    path, _ = iterate(backend, advance, path, active, limit)
    return path, _face(program, path)


def _weight(program: Program) -> Array:
    """κ, kept positive so that t has a finite optimum."""
    return program.weight + program.backend.xp.finfo(program.weight.dtype).eps ** 1.5


def _realigned(xp: Any, slacks: Array, point: Array) -> Array:
    """A tiny κ starts with a huge t, so that t + y and t − y lose y's digits. Put them back."""
    pair = slacks[:, :2, :]
    cap = xp.sum(pair, axis=1, keepdims=True) / 2
    pair = xp.where(
        cap > 2 * xp.abs(point) + 1, xp.concat([cap + point, cap - point], axis=1), pair
    )
    return xp.concat([pair, slacks[:, 2:, :]], axis=1)


def _stiffness(ratios: Array) -> Array:
    above, below, lower, upper = (ratios[:, row : row + 1, :] for row in range(4))
    return 4 / (1 / above + 1 / below) + lower + upper


def _start(program: Program) -> Path:
    """A point well inside the box, which is made finite, and given a width where it has none."""
    xp, weight = program.backend.xp, _weight(program)
    one, u = xp.ones_like(weight), xp.finfo(weight.dtype).eps
    far = one * u**-0.5
    lower = xp.maximum(program.lower, -far)
    upper = xp.maximum(xp.minimum(program.upper, far), lower + 8 * u)
    margin = xp.minimum((upper - lower) / 2, one)
    point = clamp(xp, one * 0, lower + margin, upper - margin)
    cap = xp.abs(point) + 2 * _FIRST_GAP / weight
    slacks = xp.concat([cap + point, cap - point, point - lower, upper - point], axis=1)
    halves = xp.broadcast_to(weight / 2, point.shape)
    multipliers = xp.concat([halves, halves, _FIRST_GAP / slacks[:, 2:, :]], axis=1)
    return Path(point, slacks, multipliers, _stiffness(multipliers / slacks), point != point)


def _face(program: Program, path: Path) -> Face:
    """Move each pinned entry to the nearer end of its piece."""
    xp = program.backend.xp
    # A bound can lie too near zero for the path to tell them apart. The gradient's push can.
    gradient = program.gradient(path.point)
    push = xp.sign(clamp(xp, gradient, -program.weight, program.weight) - gradient)
    point = path.point + 16 * xp.finfo(push.dtype).eps * push
    point = clamp(xp, point, program.lower, program.upper)
    sign = side(xp, point)
    low, high = program.piece(sign)
    end = xp.where(point - low < high - point, low, high)
    free = path.free | xp.isinf(end)
    return Face(xp.where(free, point, end), free, sign, point)

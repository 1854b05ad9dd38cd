"""A positive definite quadratic with ℓ₁ and a box: how its optimal face is found and solved on."""

import math
from typing import Any, NamedTuple

from shampoo_ref.algorithms.composite.problem import Problem, clamp, factorize, iterate, select
from shampoo_ref.backend import Array, Backend

_PATIENCE = 3


class Program(NamedTuple):
    """Minimise ½(y−z)ᵀH(y−z) + ½·shift·‖y‖² − pull·y + κ‖y‖₁ over lower ≤ y ≤ upper."""

    backend: Backend
    half: Array  # H = half·halfᵀ.
    matrix: Array  # H.
    identity: Array
    target: Array  # z.
    shift: Array
    pull: Array
    weight: Array  # κ.
    lower: Array
    upper: Array
    positive_lower: Array  # The bounds of an entry that must not cross ℓ₁'s kink at zero.
    negative_upper: Array
    weakest: Array  # The least eigenvalue of H + shift·I.
    refine: Array  # Whether to solve twice on a face, to mend the error in H's null space.
    slopes: bool  # Whether the caller needs `Face.slope`.

    def gradient(self, point: Array) -> Array:
        """Of the smooth part. Going through `half` keeps rounding out of H's null space."""
        return (point - self.target) @ self.half @ self.half.mT + (self.shift * point - self.pull)

    def piece(self, sign: Array) -> tuple[Array, Array]:
        """The intervals on which entries of these signs see a linear penalty."""
        where = self.backend.xp.where
        return (
            where(sign > 0, self.positive_lower, self.lower),
            where(sign < 0, self.negative_upper, self.upper),
        )


class Face(NamedTuple):
    """A feasible point, whose entries are either free or pinned to zero or to a bound."""

    point: Array
    free: Array
    sign: Array
    slope: Array  # −dy/dν on this face, for a term ½ν‖y‖².


class _Pivoting(NamedTuple):
    face: Face
    changes: Array  # How many entries the last pivot pinned or released.
    allowance: Array  # The next pivot must make fewer changes than this.


def side(xp: Any, point: Array) -> Array:
    """The sign, with zero counted as positive so that it lies at the end of a piece."""
    return xp.sign(point) + xp.astype(point == 0, point.dtype)


def face_at(program: Program, point: Array, gradient: Array, free: Array, slack: Array) -> Face:
    """Add to `free` each entry that would lower the objective faster than `slack` by moving."""
    xp = program.backend.xp
    sign = xp.sign(xp.where(point == 0, -gradient, point))
    low, high = program.piece(sign)
    force = gradient + program.weight * sign
    released = ((force < -slack) & (point < high)) | ((force > slack) & (point > low))
    return Face(point, free | released, sign, point)


def pivot(
    program: Program, face: Face, slack: Array, active: Array, limit: int
) -> tuple[Face, Array]:
    """Primal-dual active sets: solve on the face, pin what left it, and release what wants to move.

    A face on which nothing changes meets the KKT conditions, and is flagged as optimal. The method
    can cycle, so it gives up once the number of changes stops falling.
    """
    backend, xp = program.backend, program.backend.xp
    shifted = program.matrix + program.shift * program.identity

    def advance(state: _Pivoting, active: Array) -> tuple[_Pivoting, Array]:
        old, free = state.face, state.face.free & active
        mask = xp.astype(free, old.point.dtype)
        solve = factorize(backend, xp.where(free & free.mT, shifted, program.identity))
        best = old.point - solve(mask * (program.gradient(old.point) + program.weight * old.sign))
        point = clamp(xp, best, *program.piece(old.sign))
        new = face_at(program, point, program.gradient(best), free, slack)
        slope = solve(mask * point) if program.slopes else point
        new = Face(point, new.free & (point == best), new.sign, slope)
        changes = xp.sum(xp.astype(new.free != free, point.dtype), axis=2, keepdims=True)
        more = xp.where(
            changes > 0, changes < state.allowance, program.refine & (state.changes > 0)
        )
        return _Pivoting(new, changes, xp.minimum(state.allowance - 1, changes + _PATIENCE)), more

    plenty = xp.full_like(slack, math.inf)
    end, _ = iterate(backend, advance, _Pivoting(face, plenty, plenty), active, limit)
    return end.face, end.changes == 0


# Mehrotra's interior-point method, which finds the optimal face however ill-conditioned H is.
#
# With t ≥ |y| in place of ℓ₁, each entry has four slacks: t + y, t − y, y − lower and upper − y.
# They and their multipliers are shaped (blocks, 4, d).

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


# The optimum of a program with a term ½ν‖y‖² added, for a given ν.


class _Attempt(NamedTuple):
    face: Face
    path: Path
    slack: Array


def find_face(problem: Problem, program: Program, face: Face, ridge: Array, active: Array) -> Face:
    """Pivoting is quick, and the interior method is its safety net."""
    backend, xp, limit = problem.backend, problem.xp, problem.max_iterations
    program = with_ridge(problem, program, ridge)

    def advance(old: _Attempt, active: Array) -> tuple[_Attempt, Array]:
        face, optimal = pivot(program, old.face, old.slack, active, limit)
        stuck = active & ~optimal

        def rescue() -> _Attempt:
            path, guess = follow(program, old.path, stuck, limit)
            chosen = select(xp, stuck, guess, face)
            # On a degenerate face, rounding alone can keep an entry changing sides.
            return _Attempt(chosen, path, xp.minimum(1.5 * old.slack, 256 * slack))

        return backend.cond(xp.any(stuck), rescue, lambda: old._replace(face=face)), stuck

    slack = xp.full_like(ridge, 4 * problem.u)
    first = _Attempt(face, unstarted(program), slack)
    last, failed = iterate(backend, advance, first, active, limit)
    return spoil(problem, last.face, failed)


def with_ridge(problem: Problem, program: Program, ridge: Array) -> Program:
    share = tie_share(problem, ridge)
    return program._replace(
        shift=share * program.shift + ridge,
        pull=share * program.pull,
        weakest=program.weakest + ridge,
        refine=program.refine & (share > 0),
    )


def tie_share(problem: Problem, ridge: Array) -> Array:
    """How much of μ's term is needed. A clear ridge leaves no tie, so it fades out."""
    return problem.xp.maximum(1 - ridge / problem.u**0.25, ridge * 0)


def spoil(problem: Problem, face: Face, failed: Array) -> Face:
    """NaN gets the step refused, so that no last iterate passes for an answer."""
    return face._replace(point=problem.xp.where(failed, face.point * math.nan, face.point))

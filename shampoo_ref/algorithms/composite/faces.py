"""A positive definite quadratic with ℓ₁ and a box: the program, and exact solves on its faces."""

import math
from typing import Any, NamedTuple

from shampoo_ref.algorithms.composite.linear import factorize
from shampoo_ref.algorithms.composite.loop import iterate
from shampoo_ref.algorithms.composite.problem import clamp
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

"""The optimum of a program with a term ½ν‖y‖² added, for a given ν."""

import math
from typing import NamedTuple

from shampoo_ref.algorithms.composite import interior
from shampoo_ref.algorithms.composite.faces import Face, Program, pivot
from shampoo_ref.algorithms.composite.loop import iterate, select
from shampoo_ref.algorithms.composite.problem import Problem
from shampoo_ref.backend import Array


class _Attempt(NamedTuple):
    face: Face
    path: interior.Path
    slack: Array


def find_face(problem: Problem, program: Program, face: Face, ridge: Array, active: Array) -> Face:
    """Pivoting is quick, and the interior method is its safety net."""
    backend, xp, limit = problem.backend, problem.xp, problem.max_iterations
    program = with_ridge(problem, program, ridge)

    def advance(old: _Attempt, active: Array) -> tuple[_Attempt, Array]:
        face, optimal = pivot(program, old.face, old.slack, active, limit)
        stuck = active & ~optimal

        def rescue() -> _Attempt:
            path, guess = interior.follow(program, old.path, stuck, limit)
            chosen = select(xp, stuck, guess, face)
            # On a degenerate face, rounding alone can keep an entry changing sides.
            return _Attempt(chosen, path, xp.minimum(1.5 * old.slack, 256 * slack))

        return backend.cond(xp.any(stuck), rescue, lambda: old._replace(face=face)), stuck

    slack = xp.full_like(ridge, 4 * problem.u)
    first = _Attempt(face, interior.unstarted(program), slack)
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

"""The cells with ℓ₁ or a box, as three nested loops around programs that are positive definite.

From the outside in: break ties where H is singular, find the ridge ν that stands in for a ball or
an ℓ₂ norm, and find the optimal face. Most steps pass through each loop once.
"""

import math
from typing import NamedTuple

from shampoo_ref.algorithms.composite.faces import Face, Program, face_at, side
from shampoo_ref.algorithms.composite.fixed_ridge import find_face, tie_share
from shampoo_ref.algorithms.composite.loop import iterate
from shampoo_ref.algorithms.composite.problem import Problem, clamp, largest, nonzero
from shampoo_ref.algorithms.composite.ridge_search import (
    approach,
    find_ridge,
    first_ridge,
    norm_vanishes,
)
from shampoo_ref.backend import Array

_TIE_ROUNDS = 4


class _Round(NamedTuple):
    face: Face
    ridge: Array
    centre: Array
    refine: Array


def solve(problem: Problem, active: Array) -> Array:
    """The answer to a normalized problem, or NaN, for the blocks that are `active`.

    Adding ½μ‖y − z‖², for a tiny μ, picks the minimiser nearest z but biases it. Each later round
    centres that term on the last answer, which removes the bias and keeps the choice.
    """
    xp, program = problem.xp, _program(problem)
    tie, origin = program.shift, clamp(xp, program.pull, program.lower, program.upper)
    searches = program.slopes
    vanishes = norm_vanishes(problem, program) if searches else xp.zeros_like(active)

    def advance(old: _Round, active: Array) -> tuple[_Round, Array]:
        centred = program._replace(pull=tie * old.centre, refine=old.refine)
        if searches:
            face, ridge = find_ridge(problem, centred, old.face, old.ridge, active)
        else:
            face, ridge = find_face(problem, centred, old.face, old.ridge, active), old.ridge
        moved = largest(xp, xp.abs(face.point - old.centre)) > problem.u**0.5
        biased = tie * tie_share(problem, ridge) > 0
        return _Round(face, ridge, face.point, xp.zeros_like(active)), biased & moved

    ridge = first_ridge(problem, program)
    face, active = _first_face(problem, program, ridge), active & ~vanishes
    if searches:
        face, ridge = approach(
            problem, program._replace(pull=tie * problem.target), face, ridge, active
        )
    first = _Round(face, ridge, problem.target, program.refine)
    point = iterate(problem.backend, advance, first, active, _TIE_ROUNDS)[0].face.point
    if problem.penalty == "l1":  # An entry that ties with zero can end a rounding error from it.
        size = xp.abs(point)
        vanishes = (problem.weight > 0) & (size <= 8 * problem.u * largest(xp, size))
    return xp.where(vanishes, origin, point)


def _program(problem: Problem) -> Program:
    """The program for ν = 0. Its shift is μ."""
    backend, xp, target = problem.backend, problem.xp, problem.target
    zeros, weight = xp.zeros_like(target), problem.weight_of("l1")
    lower, upper = problem.box or (zeros - math.inf, zeros + math.inf)
    pieces = lower, upper
    if problem.penalty == "l1":
        origin = clamp(xp, zeros, lower, upper)
        pieces = xp.where(weight > 0, origin, lower), xp.where(weight > 0, origin, upper)
    half = problem.basis * xp.sqrt(problem.spectrum)
    weakest = xp.min(problem.spectrum, axis=2, keepdims=True)
    singular = weakest < 256 * problem.u
    tie = backend.cond(xp.any(singular), lambda: _tie_weight(problem, singular), lambda: weight * 0)
    return Program(
        backend,
        half,
        backend.gram(half),
        xp.eye(target.shape[2], dtype=target.dtype, device=backend.device(target)),
        target,
        tie,
        zeros,
        weight,
        lower,
        upper,
        *pieces,
        weakest + tie,
        singular,
        slopes=problem.radius is not None or problem.penalty == "l2_norm",
    )


def _tie_weight(problem: Problem, singular: Array) -> Array:
    """μ: far below κ and H's nonzero eigenvalues, but above the rounding errors in H."""
    xp, u = problem.xp, problem.u
    faintest = xp.min(nonzero(xp, problem.spectrum), axis=2, keepdims=True)
    tie = u ** (1 / 3) * xp.minimum(faintest, nonzero(xp, problem.weight))
    return clamp(xp, tie, tie * 0 + 256 * u, tie * 0 + u**0.6) * xp.astype(singular, tie.dtype)


def _first_face(problem: Problem, program: Program, ridge: Array) -> Face:
    """In a run, the last step's zeros and bounds are mostly this step's too."""
    xp = problem.xp
    point = clamp(xp, problem.start, program.lower, program.upper)
    low, high = program.piece(side(xp, point))
    gradient = program.gradient(point) + ridge * point
    return face_at(program, point, gradient, (low < point) & (point < high), ridge * 0)

"""The ridge ν that stands in for a ball with ℓ₁, or for the ℓ₂ norm in a box."""

import math
from typing import NamedTuple

from shampoo_ref.algorithms.composite.faces import Face, Program, pivot
from shampoo_ref.algorithms.composite.fixed_ridge import find_face, spoil, with_ridge
from shampoo_ref.algorithms.composite.loop import iterate
from shampoo_ref.algorithms.composite.problem import Problem, clamp, dot, largest, nonzero, norm
from shampoo_ref.algorithms.composite.spectral import newton_step, root_tolerance
from shampoo_ref.backend import Array

_SMALL_RIDGE = 1e-3
_HEAD_START = 8


class _Guess(NamedTuple):
    face: Face
    ridge: Array


class _Search(NamedTuple):
    face: Face
    ridge: Array
    low: Array
    high: Array
    last_miss: Array


def find_ridge(
    problem: Problem, program: Program, face: Face, ridge: Array, active: Array
) -> tuple[Face, Array]:
    """Newton's method on ν, in a bracket, since ‖y(ν)‖ has a kink wherever the face changes."""
    xp, u, ball = problem.xp, problem.u, problem.radius is not None
    zero, held = xp.zeros_like(ridge), _ball_held(problem) if ball else None

    def advance(old: _Search, active: Array) -> tuple[_Search, Array]:
        ridge = old.ridge
        face = find_face(problem, program, old.face, ridge, active)
        ratio, newton = _newton(problem, face, ridge)
        too_low = ratio > 1 if ball else ratio < 1
        low, high = xp.where(too_low, ridge, old.low), xp.where(too_low, old.high, ridge)

        curvature, miss = program.weakest + ridge, xp.abs(ratio - 1)
        tolerance = clamp(xp, zero + 8 * u, curvature * root_tolerance(problem), curvature * u**0.4)
        close = xp.abs(newton - ridge) <= tolerance
        idle = (ridge == 0) & ~too_low if ball else problem.weight == 0
        more = (miss > 4 * u) & (high - xp.maximum(low, zero) > 4 * u * curvature) & ~close & ~idle
        # The last step is too short to need a solve: it follows the tangent.
        point = face.point - xp.where(close & ~idle, newton - ridge, zero) * face.slope
        face = face._replace(point=clamp(xp, point, *program.piece(face.sign)))

        if ball:  # It may need no ridge at all, so zero gets one try: `low` starts below it.
            # A small ridge makes a harder program, so go down slowly if the ball held x.
            newton = xp.maximum(newton, xp.where(held & (ridge > _SMALL_RIDGE), ridge / 4, zero))
        closed = (low >= 0) & xp.isfinite(high)
        trusted = (low < newton) & (newton < high) & (ball | (newton > 0))
        trusted = trusted & ~(closed & (miss > 0.7 * old.last_miss))
        middle = xp.sqrt(low + program.weakest) * xp.sqrt(high + program.weakest) - program.weakest
        fallback = xp.where(closed, middle, xp.where(too_low, 16 * curvature, ridge / 16))
        ridge = xp.where(more, xp.where(trusted, newton, fallback), ridge)
        return _Search(face, ridge, low, high, xp.where(trusted, miss, zero + math.inf)), more

    first = _Search(face, ridge, zero - 1, zero + math.inf, zero + math.inf)
    last, failed = iterate(problem.backend, advance, first, active, problem.max_iterations)
    return spoil(problem, last.face, failed), last.ridge


def approach(
    problem: Problem, program: Program, face: Face, ridge: Array, active: Array
) -> tuple[Face, Array]:
    """A head start for `find_ridge`: move ν after every pivot, until the face settles."""
    xp = problem.xp

    def advance(old: _Guess, active: Array) -> tuple[_Guess, Array]:
        ridged = with_ridge(problem, program, old.ridge)
        face, settled = pivot(ridged, old.face, old.ridge * 0, active, 1)
        newton = _newton(problem, face, old.ridge)[1]
        ridge = xp.where(
            xp.isnan(newton), old.ridge, clamp(xp, newton, old.ridge / 4, 4 * old.ridge)
        )
        return _Guess(face, ridge), ~settled & (ridge > _SMALL_RIDGE)

    active = active & (ridge > _SMALL_RIDGE)
    return iterate(problem.backend, advance, _Guess(face, ridge), active, _HEAD_START)[0]


def _newton(problem: Problem, face: Face, ridge: Array) -> tuple[Array, Array]:
    """‖y‖ over the norm that it should have, and Newton's next ν."""
    xp, radius = problem.xp, problem.radius
    scale = nonzero(xp, largest(xp, xp.abs(face.point)))
    unit = face.point / scale
    length = norm(xp, unit)
    ratio = length * scale * (ridge / problem.weight if radius is None else 1 / radius)
    decay = dot(unit, face.slope) / nonzero(xp, scale * length * length)
    return ratio, ridge + newton_step(ridge, ratio, decay, ball=radius is not None)


def first_ridge(problem: Problem, program: Program) -> Array:
    xp = problem.xp
    if problem.radius is not None:  # Exact if the shrunk Hz is an eigenvector of H.
        pull = problem.target @ program.matrix
        shrunk = pull - clamp(xp, pull, -problem.weight, problem.weight)
        length = norm(xp, shrunk)
        guess = length / problem.radius - norm(xp, shrunk @ program.half / nonzero(xp, length)) ** 2
        least = xp.where(_ball_held(problem), length / problem.radius / 8, guess * 0)
        return xp.maximum(guess, least)
    if problem.penalty == "l2_norm":
        length = norm(xp, clamp(xp, problem.target, program.lower, program.upper))
        return problem.weight / nonzero(xp, length)
    return problem.weight_of("squared_l2")


def _ball_held(problem: Problem) -> Array:
    """Whether the last step ended on the ball's edge, as this one then probably will."""
    return norm(problem.xp, problem.start / problem.radius) > 0.999


def norm_vanishes(problem: Problem, program: Program) -> Array:
    """Whether the ℓ₂ norm holds y at zero, where no ν stands in for it."""
    xp, lower, upper = problem.xp, program.lower, program.upper
    pull = problem.target @ program.matrix
    pull = pull * xp.astype(xp.where(pull > 0, upper > 0, lower < 0), pull.dtype)
    weight = problem.weight_of("l2_norm")
    allowed = xp.all((lower <= 0) & (upper >= 0), axis=2, keepdims=True)
    return allowed & (weight > 0) & (norm(xp, pull) <= weight * (1 + 16 * problem.u))

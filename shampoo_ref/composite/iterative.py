"""The cells with ℓ₁ or a box, as three nested loops around programs that are positive definite.

From the outside in: break ties where H is singular, find the ridge ν that stands in for a ball or
an ℓ₂ norm, and find the optimal face. Most steps pass through each loop once.
"""

import math
from typing import NamedTuple

from shampoo_ref.aliases import Array
from shampoo_ref.composite import interior
from shampoo_ref.composite.faces import Face, Program, face_at, pivot
from shampoo_ref.composite.loop import iterate, select
from shampoo_ref.composite.problem import Problem, clamp, largest, nonzero, norm
from shampoo_ref.composite.spectral import newton_step, root_tolerance

_TIE_ROUNDS = 4


class _Round(NamedTuple):
    face: Face
    ridge: Array
    centre: Array


class _Search(NamedTuple):
    face: Face
    ridge: Array
    low: Array
    high: Array
    last_miss: Array


class _Attempt(NamedTuple):
    face: Face
    path: interior.Path
    slack: Array


def solve(problem: Problem, active: Array) -> Array:
    """The answer to a normalized problem, or NaN, for the blocks that are `active`.

    Adding ½μ‖y − z‖², for a tiny μ, picks the minimiser nearest z but biases it. Each later round
    centres that term on the last answer, which removes the bias and keeps the choice.
    """
    xp, program = problem.xp, _program(problem)
    tie, origin = program.shift, clamp(xp, program.pull, program.lower, program.upper)
    searches = program.slopes
    vanishes = _vanishes(problem, program) if searches else xp.zeros_like(active)

    def advance(old: _Round, active: Array) -> tuple[_Round, Array]:
        centred = program._replace(pull=tie * old.centre)
        if searches:
            face, ridge = _find_ridge(problem, centred, old.face, old.ridge, active)
        else:
            face, ridge = _find_face(problem, centred, old.face, old.ridge, active), old.ridge
        moved = largest(xp, xp.abs(face.point - old.centre)) > problem.u**0.5
        return _Round(face, ridge, face.point), program.singular & moved

    ridge = _first_ridge(problem, program)
    first = _Round(_first_face(problem, program, ridge), ridge, problem.target)
    point = iterate(problem.backend, advance, first, active & ~vanishes, _TIE_ROUNDS)[0].face.point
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
    tie = xp.minimum(u**0.33 * faintest, u**0.5 * nonzero(xp, problem.weight))
    return clamp(xp, tie, tie * 0 + 256 * u, tie * 0 + u**0.6) * xp.astype(singular, tie.dtype)


def _first_face(problem: Problem, program: Program, ridge: Array) -> Face:
    """In a run, the last step's zeros and bounds are mostly this step's too."""
    xp = problem.xp
    point = clamp(xp, problem.start, program.lower, program.upper)
    low, high = program.piece(xp.sign(point) + xp.astype(point == 0, point.dtype))
    gradient = program.gradient(point) + ridge * point
    return face_at(program, point, gradient, (low < point) & (point < high), ridge * 0)


def _find_face(problem: Problem, program: Program, face: Face, ridge: Array, active: Array) -> Face:
    """The optimum for a fixed ν. Pivoting is quick, and the interior method is its safety net."""
    backend, xp, limit = problem.backend, problem.xp, problem.max_iterations
    program = program._replace(shift=program.shift + ridge, weakest=program.weakest + ridge)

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
    return _spoil(problem, last.face, failed)


def _find_ridge(
    problem: Problem, program: Program, face: Face, ridge: Array, active: Array
) -> tuple[Face, Array]:
    """Newton's method on ν, in a bracket, since ‖y(ν)‖ has a kink wherever the face changes."""
    xp, u, ball = problem.xp, problem.u, problem.radius is not None
    zero = xp.zeros_like(ridge)

    def advance(old: _Search, active: Array) -> tuple[_Search, Array]:
        ridge = old.ridge
        face = _find_face(problem, program, old.face, ridge, active)
        scale = nonzero(xp, largest(xp, xp.abs(face.point)))
        unit = face.point / scale
        length = norm(xp, unit)
        ratio = length * scale * (1 / problem.radius if ball else ridge / problem.weight)
        decay = (unit @ face.slope.mT) / nonzero(xp, scale * length * length)
        too_low = ratio > 1 if ball else ratio < 1
        low, high = xp.where(too_low, ridge, old.low), xp.where(too_low, old.high, ridge)
        newton = ridge + newton_step(ridge, ratio, decay, ball=ball)

        curvature, miss = program.weakest + ridge, xp.abs(ratio - 1)
        tolerance = clamp(xp, zero + 8 * u, curvature * root_tolerance(problem), curvature * u**0.4)
        close = xp.abs(newton - ridge) <= tolerance
        idle = (ridge == 0) & ~too_low if ball else problem.weight == 0
        more = (miss > 4 * u) & (high - xp.maximum(low, zero) > 4 * u * curvature) & ~close & ~idle
        # The last step is too short to need a solve: it follows the tangent.
        point = face.point - xp.where(close & ~idle, newton - ridge, zero) * face.slope
        face = face._replace(point=clamp(xp, point, *program.piece(face.sign)))

        # A ball may need no ridge at all, so zero gets one try: `low` starts below it.
        newton = xp.maximum(newton, zero) if ball else newton
        closed = (low >= 0) & xp.isfinite(high)
        trusted = (low < newton) & (newton < high) & (ball | (newton > 0))
        trusted = trusted & ~(closed & (miss > 0.7 * old.last_miss))
        middle = xp.sqrt(low + program.weakest) * xp.sqrt(high + program.weakest) - program.weakest
        fallback = xp.where(closed, middle, xp.where(too_low, 16 * curvature, ridge / 16))
        ridge = xp.where(more, xp.where(trusted, newton, fallback), ridge)
        return _Search(face, ridge, low, high, xp.where(trusted, miss, zero + math.inf)), more

    first = _Search(face, ridge, zero - 1, zero + math.inf, zero + math.inf)
    last, failed = iterate(problem.backend, advance, first, active, problem.max_iterations)
    return _spoil(problem, last.face, failed), last.ridge


def _first_ridge(problem: Problem, program: Program) -> Array:
    xp = problem.xp
    if problem.radius is not None:  # Exact if the shrunk Hz is an eigenvector of H.
        pull = problem.target @ program.matrix
        shrunk = pull - clamp(xp, pull, -problem.weight, problem.weight)
        length = norm(xp, shrunk)
        guess = length / problem.radius - norm(xp, shrunk @ program.half / nonzero(xp, length)) ** 2
        return xp.maximum(guess, guess * 0)
    if problem.penalty == "l2_norm":
        length = norm(xp, clamp(xp, problem.target, program.lower, program.upper))
        return problem.weight / nonzero(xp, length)
    return problem.weight_of("squared_l2")


def _vanishes(problem: Problem, program: Program) -> Array:
    """Whether the ℓ₂ norm holds y at zero, where no ν stands in for it."""
    xp, lower, upper = problem.xp, program.lower, program.upper
    pull = problem.target @ program.matrix
    pull = pull * xp.astype(xp.where(pull > 0, upper > 0, lower < 0), pull.dtype)
    weight = problem.weight_of("l2_norm")
    allowed = xp.all((lower <= 0) & (upper >= 0), axis=2, keepdims=True)
    return allowed & (weight > 0) & (norm(xp, pull) <= weight * (1 + 16 * problem.u))


def _spoil(problem: Problem, face: Face, failed: Array) -> Face:
    """NaN gets the step refused, so that no last iterate passes for an answer."""
    return face._replace(point=problem.xp.where(failed, face.point * math.nan, face.point))

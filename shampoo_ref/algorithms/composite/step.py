"""From the plain AdaGrad update to the composite one."""

import math
from typing import NamedTuple

from shampoo_ref.algorithms.composite.faces import (
    Face,
    Program,
    face_at,
    find_face,
    pivot,
    side,
    spoil,
    tie_share,
    with_ridge,
)
from shampoo_ref.algorithms.composite.problem import (
    Problem,
    clamp,
    dot,
    iterate,
    largest,
    nonzero,
    norm,
)
from shampoo_ref.backend import Array


def composite_update(problem: Problem, plain: Array) -> Array:
    """y − x, where x is `problem.start` and z is x + `plain`. It is NaN if the solver failed."""
    xp, param = problem.xp, problem.start
    answer = minimise(problem)
    # y − x has lost the digits of the plain update that are below x's last one.
    update = xp.where(answer == problem.target, plain, answer - param)
    if problem.box:  # The caller's sum x + (y − x) can round to just outside.
        reached = param + update
        overshoot = reached - clamp(xp, reached, *problem.box)
        update = update - xp.sign(overshoot) * xp.abs(update) * problem.u
    return update


def minimise(problem: Problem) -> Array:
    xp, target = problem.xp, problem.target
    scaled, size = problem.normalized()
    solvable = xp.isfinite(size + scaled.weight + norm(xp, scaled.spectrum))
    solvable = solvable & _is_valid(problem)
    idle = (problem.weight == 0) & _is_feasible(scaled)
    if scaled.radius is not None:  # A ball of radius 0 is left to the rescaling below.
        size = size * xp.astype(scaled.radius != 0, size.dtype)
        scaled = scaled._replace(radius=nonzero(xp, scaled.radius))

    if problem.box or problem.penalty == "l1":
        answer = solve_iteratively(scaled, solvable & ~idle)
    else:
        answer = solve_spectrally(scaled)

    if scaled.radius is not None:
        answer = answer / xp.maximum(norm(xp, answer / scaled.radius), xp.ones_like(size))
    restored = answer * size
    if problem.box and scaled.box:  # Scaling rounds, but an entry on a bound must stay there.
        for bound, scaled_bound in zip(problem.box, scaled.box, strict=True):
            restored = xp.where(answer == scaled_bound, bound, restored)
        restored = clamp(xp, restored, *problem.box)
    return xp.where(solvable, xp.where(idle, target, restored), target * math.nan)


def _is_valid(problem: Problem) -> Array:
    """Traced options have had no other check."""
    valid = problem.weight >= 0
    if problem.box:
        return valid & problem.xp.all(problem.box[0] <= problem.box[1], axis=2, keepdims=True)
    return valid if problem.radius is None else valid & (problem.radius >= 0)


def _is_feasible(problem: Problem) -> Array:
    xp, target = problem.xp, problem.target
    if problem.box:
        return xp.all(clamp(xp, target, *problem.box) == target, axis=2, keepdims=True)
    return norm(xp, target) <= (math.inf if problem.radius is None else problem.radius)


# The cells with no ℓ₁ and no box. Their answer is y(ν) = (H + νI)⁺Hz, for one number ν.


class _Root(NamedTuple):
    ridge: Array  # ν.


def solve_spectrally(problem: Problem) -> Array:
    """The answer to a normalized problem, or NaN."""
    xp, spectrum = problem.xp, problem.spectrum
    target = problem.target @ problem.basis
    pull = spectrum * target  # b = Hz.
    ridge = problem.weight_of("squared_l2")
    if problem.penalty == "l2_norm":
        ridge = _ridge_of_norm(problem, pull)
    if problem.radius is not None:
        ridge = _ridge_of_ball(problem, pull, ridge)
    answer = pull / nonzero(xp, spectrum + ridge)

    # With no ridge, H's null space is free: keep z's part in it, or as much as the ball allows.
    spare = xp.where(spectrum + ridge == 0, target, xp.zeros_like(target))
    if problem.radius is not None:
        room = problem.radius**2 - dot(answer, answer)
        share = xp.sqrt(xp.maximum(room, xp.zeros_like(room)) / nonzero(xp, dot(spare, spare)))
        spare = spare * xp.minimum(share, xp.ones_like(share))
    return (answer + spare) @ problem.basis.mT


def newton_step(ridge: Array, ratio: Array, decay: Array, *, ball: bool) -> Array:
    """Newton's step in ν on 1/‖y‖ = 1/R, which is nearly linear. R is ρ for a ball, or else κ/ν.

    `ratio` is ‖y‖/R, and `decay` is −d log‖y‖/dν.
    """
    return (ratio - 1) / (decay if ball else decay - ratio / ridge)


def root_tolerance(problem: Problem) -> float:
    """One more of Newton's steps takes an error of this size far below rounding."""
    return math.pow(problem.u, 0.6)


def _ridge_of_norm(problem: Problem, pull: Array) -> Array:
    """The ν with ν‖y(ν)‖ = κ, approached from above. It is infinite if y = 0."""
    xp, weight = problem.xp, problem.weight
    excess = norm(xp, pull) - weight
    vanishes = (weight > 0) & (excess <= 16 * problem.u * weight)
    above = weight * largest(xp, problem.spectrum) / nonzero(xp, excess)
    ridge = _find_root(problem, pull, above, (weight > 0) & ~vanishes, ball=False)
    return xp.where(vanishes, xp.full_like(ridge, math.inf), ridge)


def _ridge_of_ball(problem: Problem, pull: Array, ridge: Array) -> Array:
    """The least ν ≥ `ridge` with ‖y(ν)‖ ≤ ρ, approached from below."""
    xp = problem.xp
    below = xp.maximum(ridge, norm(xp, pull) / problem.radius - largest(xp, problem.spectrum))
    outside = norm(xp, pull / nonzero(xp, problem.spectrum + below) / problem.radius) > 1
    return _find_root(problem, pull, below, outside, ball=True)


def _find_root(problem: Problem, pull: Array, start: Array, active: Array, *, ball: bool) -> Array:
    """1/‖y(ν)‖ is concave, so from these starts Newton's method never overshoots."""
    xp = problem.xp
    tolerance = root_tolerance(problem)

    def advance(root: _Root, _: Array) -> tuple[_Root, Array]:
        curvature = nonzero(xp, problem.spectrum + root.ridge)
        relative = pull / (curvature * (problem.radius if ball else problem.weight / root.ridge))
        squared = dot(relative, relative)
        ratio, decay = xp.sqrt(squared), dot(relative, relative / curvature) / squared
        ridge = root.ridge + newton_step(root.ridge, ratio, decay, ball=ball)
        # Where the equation is nearly flat, rounding can make the last step wild.
        sound = (ridge >= root.ridge) if ball else (ridge > 0) & (ridge <= root.ridge)
        return _Root(xp.where(sound, ridge, root.ridge)), ~(xp.abs(ratio - 1) <= tolerance)

    root, unfinished = iterate(
        problem.backend, advance, _Root(start), active, problem.max_iterations
    )
    return xp.where(unfinished, start * math.nan, root.ridge)


# The ridge ν that stands in for a ball with ℓ₁, or for the ℓ₂ norm in a box.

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


# The cells with ℓ₁ or a box, as three nested loops around programs that are positive definite.
#
# From the outside in: break ties where H is singular, find the ridge ν that stands in for a ball or
# an ℓ₂ norm, and find the optimal face. Most steps pass through each loop once.

_TIE_ROUNDS = 4


class _Round(NamedTuple):
    face: Face
    ridge: Array
    centre: Array
    refine: Array


def solve_iteratively(problem: Problem, active: Array) -> Array:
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

"""The cells with no ℓ₁ and no box. Their answer is y(ν) = (H + νI)⁺Hz, for one number ν."""

import math
from typing import NamedTuple

from shampoo_ref.algorithms.composite.loop import iterate
from shampoo_ref.algorithms.composite.problem import Problem, dot, largest, nonzero, norm
from shampoo_ref.backend import Array


class _Root(NamedTuple):
    ridge: Array  # ν.


def solve(problem: Problem) -> Array:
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

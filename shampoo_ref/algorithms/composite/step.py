"""From the plain AdaGrad update to the composite one."""

import math

from shampoo_ref.algorithms.composite import iterative, spectral
from shampoo_ref.algorithms.composite.problem import Problem, clamp, nonzero, norm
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
        answer = iterative.solve(scaled, solvable & ~idle)
    else:
        answer = spectral.solve(scaled)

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

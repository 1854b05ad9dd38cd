"""The gradients of generated cases: dense like a network's, and then with some structure.

A pattern changes, in place, an array whose first axis counts the steps.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import RandomState

from shampoo_ref.conformance.model import Floats

_JUMP = 128
_SUBSPACE = 6
_WAIT = 209  # The next step refreshes with F = 3 or 7.
_ASSORTED = ("", "pauses", "drop", "jump")


def draw(
    random: RandomState, shape: tuple[int, ...], steps: int, pattern: str = "", at: int = 0
) -> Floats:
    """The pattern "assorted" gives a model's parameters different ones, by their place `at`."""
    grads = _dense(random, shape or (1,), steps)
    if pattern := _ASSORTED[at % len(_ASSORTED)] if pattern == "assorted" else pattern:
        (PATTERNS | _OF_LONG_RUNS)[pattern](grads, random)
    return grads.reshape(steps, *shape)


def _dense(random: RandomState, shape: tuple[int, ...], steps: int) -> Floats:
    """Along each axis the covariance is dense, with eigenvalues 1, 1/2, 1/3, …

    Their size varies, and their mean swings, so that a long run's parameter stays small.
    """
    swings = np.cos(np.arange(steps) / 4).reshape(-1, *[1] * len(shape))
    grads = random.standard_normal((steps, *shape)) + swings * random.standard_normal(shape) / 2
    for axis, size in enumerate(shape, 1):
        mixing = _cosines(random, size, size) * np.sqrt(2 / size / (np.arange(size) + 1))
        grads = _along(grads, axis, mixing)
    sizes = 2 ** random.uniform(-1, 1, steps) / np.sqrt(np.sum(grads**2) / steps)
    return np.asarray(grads * sizes.reshape(-1, *[1] * len(shape)))


def _cosines(random: RandomState, size: int, count: int) -> Floats:
    """Dense orthogonal columns, which no solver had a part in."""
    return np.cos(np.pi * np.outer(random.permutation(size) + 0.5, np.arange(count) + 0.5) / size)


def _along(grads: Floats, axis: int, matrix: Floats) -> Floats:
    return np.asarray(np.moveaxis(np.moveaxis(grads, axis, -1) @ matrix.T, -1, axis))


def _by_row(grads: Floats, values: Floats) -> Floats:
    """Shaped to multiply each step's rows."""
    return values.reshape(-1, grads.shape[1], *[1] * (grads.ndim - 2))


# Zeros


def dead_slices(grads: Floats, random: RandomState) -> None:
    """One index of each axis never has a gradient, as with a dead unit."""
    for axis, size in enumerate(grads.shape[1:], 1):
        if size > 2:
            np.moveaxis(grads, axis, 0)[random.randint(size)] = 0


def sparse_rows(grads: Floats, random: RandomState) -> None:
    """After the first, each step reaches only some rows, as with an embedding."""
    grads[1:] *= _by_row(grads, random.uniform(size=grads[1:].shape[:2]) < 0.5)


def late_part(grads: Floats, random: RandomState) -> None:
    """Half of the rows, which may be whole blocks or experts, begin idle."""
    grads[:3, : grads.shape[1] // 2] = 0


def paused_part(grads: Floats, random: RandomState) -> None:
    grads[3:6, grads.shape[1] // 2 :] = 0


def late_start(grads: Floats, random: RandomState) -> None:
    grads[:2] = 0


def pauses(grads: Floats, random: RandomState) -> None:
    """With F = 3, a step that refreshes and one that does not have no gradient."""
    grads[3:6:2] = 0


def long_wait(grads: Floats, random: RandomState) -> None:
    """With β near 1, float32 rounds 1 − βᵏ too far on the first steps to judge them."""
    grads[:_WAIT] = 0


def long_pause(grads: Floats, random: RandomState) -> None:
    """The same for SOAP, which takes no step on the first gradient, and needs it for its bases."""
    grads[1:_WAIT] = 0


# Special factors


def diagonal_start(grads: Floats, random: RandomState) -> None:
    """The first two leave every factor diagonal, with unsorted entries."""
    count = min(grads.shape[1:]) if grads.ndim > 2 else 1
    grads[:2] = 0
    for grad in grads[:2]:
        entries = random.permutation(np.linspace(0.25, 1, count)) * random.choice([-1, 1], count)
        grad[(np.arange(count),) * grad.ndim] = entries


def subspace(grads: Floats, random: RandomState) -> None:
    """Every gradient lies in the few directions that the first one spans."""
    rank = min(_SUBSPACE, *grads.shape[1:])
    found = _dense(random, (rank,) * (grads.ndim - 1), len(grads))
    for axis, size in enumerate(grads.shape[1:], 1):
        found = _along(found, axis, _cosines(random, size, rank) * np.sqrt(2 / size))
    grads[...] = found


def rank_one(grads: Floats, random: RandomState) -> None:
    """After the first, each is an outer product, as from a batch of one."""
    rows = random.standard_normal(grads[1:].shape[:2])
    grads[1:] = grads[1:, :1] * _by_row(grads, rows)


def signs(grads: Floats, random: RandomState) -> None:
    """The entries of each are equally large, and so are those on a factor's diagonal."""
    sizes = 2.0 ** random.randint(-3, 0, len(grads))
    grads[...] = (np.sign(grads).T * sizes).T


def steady(grads: Floats, random: RandomState) -> None:
    """They hardly change, so no momentum cancels."""
    grads[1:] = grads[0] + grads[1:] / 16


# Sizes


def jump(grads: Floats, random: RandomState) -> None:
    grads[:4] /= _JUMP


def drop(grads: Floats, random: RandomState) -> None:
    grads[4:] /= _JUMP


def spike(grads: Floats, random: RandomState) -> None:
    grads[:6] /= _JUMP
    grads[7:] /= _JUMP


def uneven_rows(grads: Floats, random: RandomState) -> None:
    """So blocks and experts differ in size."""
    grads *= _by_row(grads, np.geomspace(1, 1 / _JUMP, grads.shape[1]))


PATTERNS: dict[str, Callable[[Floats, RandomState], None]] = {
    pattern.__name__: pattern
    for pattern in (
        *(dead_slices, sparse_rows, late_part, paused_part, late_start, pauses),
        *(diagonal_start, subspace, rank_one, signs, steady, jump, drop, spike, uneven_rows),
    )
}
_OF_LONG_RUNS = {"long_wait": long_wait, "long_pause": long_pause}

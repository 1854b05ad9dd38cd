"""The relatives' cases. Most share one shape, so that a compiler has little to do."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from shampoo_ref.conformance.generation.drafts import Draft, Drafter

_SHAPE = (4, 3)
_OPTIONS = {"lr": 0.5, "betas": [0.75, 0.875]}
_RANK_ONE = np.outer([1.0, -2.0, 0.5, 3.0], [2.0, 1.0, -1.5])


def cases(seed: int) -> Iterator[Draft]:
    yield from _soap(Drafter("soap", seed, _OPTIONS | {"refresh_every": 2}))
    yield from _kl_shampoo(Drafter("kl_shampoo", seed, _OPTIONS | {"eps": 2.0**-10}))
    yield from _muon(Drafter("muon", seed, _OPTIONS))


def _float64(d: Drafter) -> Drafter:
    return dataclasses.replace(d, profiles=("float64",))


def _common(d: Drafter, rows: int = _SHAPE[0], tiny: str = "tiny") -> Iterator[Draft]:
    """`rows` is for the extreme scales, where no ε steadies a factor's null space."""
    wide, grads = _float64(d), d.random("scaled", 5, *_SHAPE)
    yield d.trajectory("matrix", "Random gradients.", _SHAPE, 6)
    yield d.step("first", "The state after one step.", _SHAPE, 1)
    yield d.step("later", "One step from a given state.", _SHAPE, 4)
    late = np.concatenate([0 * grads[:2], grads[:3]])
    yield d.trajectory("zero_start", "Two zero gradients, then others.", gradients=late)
    yield wide.trajectory("rank_one", "A constant gradient of rank 1.", gradients=[_RANK_ONE] * 4)
    # A zero parameter, since rounding it would hide a tiny update.
    for name, scale in (("huge", 2.0**66), (tiny, 2.0**-66)):
        about = f"Gradients of scale {scale:.0e}."
        scaled = scale * grads[:, :rows]
        yield wide.trajectory(name, about, gradients=scaled, param=np.zeros(scaled.shape[1:]))
    yield wide.trajectory("vector", "An array with one axis.", (3,))
    yield wide.trajectory("tensor", "Three axes, with decay.", (3, 2, 2), 5, weight_decay=0.25)
    yield wide.trajectory("diagonal", "AdamW's step.", _SHAPE, diagonal=True)
    about = "Two 3×3 matrices, counted by the middle axis."
    yield wide.trajectory("batch_axes", about, (3, 2, 3), 5, batch_axes=(1,))
    yield wide.trajectory("fused", "Two 3×3 blocks.", (6, 3), 5, block_size=([3, 3], None))


def _soap(d: Drafter) -> Iterator[Draft]:
    wide, turning = _float64(d), d.random("turning", 5, *_SHAPE)
    yield from _common(d)
    yield d.trajectory("large_eps", "ε is outside the root, uncorrected.", _SHAPE, 2, eps=0.25)
    # The first gradient's strongest directions are the later ones' weakest.
    turning[0] = turning[0] / 8 + np.eye(*_SHAPE) * [4, 2, 1]
    turning[1:] *= [0.5, 2, 8]
    turning = turning.astype(np.float32)
    # A refresh depends on u, so each precision has cases of its own.
    for suffix, each in (("", wide), ("_float32", dataclasses.replace(d, profiles=("float32",)))):
        yield each.step(f"refresh{suffix}", "A step that improves the bases.", _SHAPE, 5)
        about = "A refresh reorders the bases, and V."
        yield each.trajectory(f"sorting{suffix}", about, gradients=turning)
    yield wide.trajectory("null_space", "The factor's null space is pinned.", (5, 2), 4)
    yield wide.trajectory("max_dim", "A long axis is not rotated.", _SHAPE, 5, max_dim=3)
    yield wide.trajectory("factor_beta", "The factors' own decay.", _SHAPE, 5, factor_beta=0.5)
    defaults = Drafter(d.algorithm, d.seed, {"lr": 0.5}, ("float64",))
    yield defaults.trajectory("defaults", "Past the first refresh at the defaults.", (3, 3), 12)


def _kl_shampoo(d: Drafter) -> Iterator[Draft]:
    wide = _float64(d)
    yield from _common(d, rows=_SHAPE[1])
    yield d.trajectory("large_eps", "ε is inside both roots.", _SHAPE, eps=0.25)
    about = "The ridge's floor is above ε, and bounds the roots of a constant rank-1 gradient."
    yield wide.trajectory("floor", about, gradients=[2.0**12 * _RANK_ONE] * 2, eps=1e-12)
    yield wide.trajectory("max_dim", "A long axis has a diagonal factor.", _SHAPE, max_dim=3)
    late = np.concatenate([np.zeros((2, *_SHAPE)), d.random("late", 1, *_SHAPE)])
    about = "The first gradient comes between refreshes, and raises a cap of zero."
    yield wide.trajectory("quiet_start", about, gradients=late, refresh_every=2)
    about = "Stale roots also whiten. Only the momentum's bias is corrected."
    yield wide.trajectory(
        "stale", about, _SHAPE, 6, refresh_every=2, nesterov=True, bias_correction=True
    )


def _muon(d: Drafter) -> Iterator[Draft]:
    wide, small = _float64(d), d.random("small", 3, *_SHAPE) * 2.0**-30
    yield from _common(d, tiny="below_floor")
    about, zero = "‖N‖ is near 1e-16.", np.zeros(_SHAPE)
    yield wide.trajectory("above_floor", about, gradients=small / 2**20, param=zero)
    faint = small / 2**26
    yield wide.trajectory(
        "exact_below_floor", about, gradients=faint, param=zero, iterations="exact"
    )
    yield d.trajectory("small", "The step does not depend on the scale.", gradients=small)
    yield d.trajectory("wide", "More columns than rows.", (2, 5))
    yield wide.trajectory("exact", "The polar factor itself.", _SHAPE, iterations="exact")
    about, quintics = (
        "A set for each iteration, the last a cubic.",
        [[4, -6.5, 3.0], [1.5, -0.5, 0]],
    )
    yield d.trajectory("coefficients", about, (6, 3), iterations=2, coefficients=quintics)
    about = "Null directions stay null."
    yield wide.trajectory("exact_rank_one", about, gradients=[_RANK_ONE] * 2, iterations="exact")
    about = "Plain momentum, four steps, and AdamW's scale."
    yield wide.trajectory("tall", about, (5, 2), nesterov=False, iterations=4, scale="adamw")
    yield wide.trajectory("columns", "Outputs along the columns.", (2, 5), scale="columns")

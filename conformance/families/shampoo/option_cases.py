"""The cases of the options for real training. Each pins one statement of the specification."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.generation.drafts import Draft, Drafter, single
from shampoo_ref.conformance.model import Floats

TALL = (5, 3)


def option_cases(adamw: Drafter, classic: Drafter, adagrad: Drafter) -> Iterator[Draft]:
    for options in (_exponents, _merge, _blocks, _signal, _refresh, _graft, _start, _diagonal):
        yield from options(adamw)
    yield from _relative_ridge(adamw)
    for drafter in (adamw, classic, adagrad):
        yield from _layouts(drafter)
    yield classic.trajectory("block-size", "Four square blocks.", (4, 4), block_size=2)
    yield classic.trajectory("max-dim", "A diagonal sum.", TALL, max_dim=4)
    yield classic.trajectory("refresh-every", "Stale roots of sums.", TALL, 8, refresh_every=3)
    yield classic.trajectory("graft", "N is G, and β′ is 0.999.", TALL, graft="rmsprop")
    yield classic.trajectory("diagonal", "Adam without momentum.", TALL, diagonal=True)
    about = "Merged to 4×2, cut in two, and only then flattened."
    yield adagrad.trajectory("merge-blocks", about, (2, 2, 2), merge="last", block_size=2)
    yield adamw.trajectory(
        "algoperf",
        "The AlgoPerf preset in small: 4 for 1024, and 5 for 100.",
        (8, 2, 2),
        12,
        block_size=4,
        merge=4,
        refresh_every=5,
        start_step=5,
        eps=1e-8,
        bias_correction=True,
        graft="adam",
        weight_decay=0.25,
    )


def ridge_case(name: str, profile: str) -> str:
    """The floor of 2⁻⁴² changes only float64, whose cases of the lower floor had the plain ids."""
    return f"{name}-{'raised' if profile == 'float64' else profile}"


def _scaled(d: Drafter, name: str, scales: list[float]) -> Floats:
    """Random gradients, with a scale for each step."""
    return np.asarray(d.random(name, len(scales), *TALL) * np.reshape(scales, (-1, 1, 1)))


def _exponents(d: Drafter) -> Iterator[Draft]:
    yield d.trajectory("exponents-list", "One for each axis.", TALL, exponents=(0.5, 0.125))
    yield d.trajectory("exponents-number", "One for every axis.", TALL, exponents=0.375)


def _merge(d: Drafter) -> Iterator[Draft]:
    yield d.trajectory("merge-12", "This becomes 6×8.", (2, 3, 1, 4, 2), 3, merge=12)
    about = "From the last axis to the first, this becomes 2×6, and not 6×2."
    yield d.trajectory("merge-order", about, (2, 3, 2), merge=6)
    yield d.trajectory("merge-to-vector", "A product equal to s merges.", (3, 2), merge=6)
    about = "An axis of length 1 is dropped, even between axes longer than s."
    yield d.trajectory("merge-drops-ones", about, (5, 1, 3), merge=2)
    yield d.trajectory("merge-long-axis", "An axis longer than s stays as it is.", TALL, merge=4)
    about = "p refers to the merged 2×6."
    yield d.trajectory("merge-first", about, (2, 3, 2), merge="first", p=3.0)
    yield d.step("merge-last", "The state has the merged shape, 6×2.", (2, 3, 2), merge="last")
    yield d.trajectory("merge-last", "This becomes 6×2.", (2, 3, 2), merge="last")
    yield d.trajectory("merge-keeps-vector", "A vector is not folded.", (6,), merge="first")


def _blocks(d: Drafter) -> Iterator[Draft]:
    about = "7 is cut into 3, 3 and 1, and the last block is still a matrix."
    yield d.trajectory("block-size", about, (7, 3), block_size=3)
    about = "max_dim is applied after blocking, and an axis of just that length is full."
    yield d.trajectory("block-size-max-dim", about, (4, 4), block_size=2, max_dim=2)
    uneven = d.random("uneven", 4, 4, 4) * np.kron([[1, 4], [2.0**-24, 1]], np.ones((2, 2)))
    about = "Each block is grafted by its own norms."
    yield d.trajectory("block-size-graft", about, gradients=uneven, block_size=2, graft="sgd")
    yield d.step("max-dim", "factor0 is a diagonal.", TALL, max_dim=4)
    yield d.trajectory("max-dim", "The diagonal keeps its exponent.", TALL, max_dim=4)
    # R is a full factor, but its entries are diagonal, which keeps the case well-conditioned.
    steep = np.eye(*TALL) * [1, 1, 2.0**-30] * np.reshape([1, -2, 3], (3, 1, 1))
    for profile in ("float64", "float32"):
        yield d.only(profile).trajectory(
            ridge_case("max-dim-plain-eps", profile),
            "A diagonal takes plain ε, where a full factor takes the ridge rule.",
            gradients=steep,
            max_dim=4,
            eps=2.0**-80,
        )


def _layouts(d: Drafter) -> Iterator[Draft]:
    yield d.trajectory("batch-axes", "Two 3×2 matrices.", (2, 3, 2), batch_axes=(0,))
    about = "Axes 1 and 3 count four arrays. merge and block_size see the others, as 4×2."
    layout: dict[str, Any] = {"batch_axes": (-2, 1), "merge": "last", "block_size": 3}
    yield d.trajectory("batch-axes-inner", about, (2, 2, 2, 2, 2), 3, **layout)
    about = "The rows are cut into 1, 3 and 1, and the columns are whole."
    yield d.trajectory("block-size-lengths", about, (5, 2), block_size=([1, 3, 1], None))
    yield d.trajectory("block-size-each-axis", "Blocks of 3×2.", (4, 3), block_size=(3, 2))


def _relative_ridge(d: Drafter) -> Iterator[Draft]:
    about = "ρ‖A‖_F takes the place of ε. It is not added to it."
    yield d.trajectory("relative-ridge", about, TALL, relative_ridge=2.0**-4, eps=2.0**-6)
    about = "It applies after the bias correction, and to a diagonal too."
    options: dict[str, Any] = {"relative_ridge": 0.25, "bias_correction": True, "max_dim": 4}
    yield d.trajectory("relative-ridge-diagonal", about, TALL, **options)


def _signal(d: Drafter) -> Iterator[Draft]:
    yield d.step("nesterov", "The stored M is the plain one.", TALL, nesterov=True)
    yield d.step("bias-correction", "The state is never corrected.", TALL, bias_correction=True)
    yield d.trajectory("nesterov", "N uses the updated M.", TALL, nesterov=True)
    yield d.trajectory("bias-correction", "ε comes after it.", TALL, bias_correction=True)
    about = "Nesterov's correction is 1−θᵏ⁺¹."
    yield d.trajectory("nesterov-bias-correction", about, TALL, nesterov=True, bias_correction=True)


def _refresh(d: Drafter) -> Iterator[Draft]:
    yield d.step("refresh-stale", "Step 5 reuses the given roots.", TALL, 5, refresh_every=3)
    yield d.step("refresh-due", "Step 6 refreshes, and records c.", TALL, 6, refresh_every=3)
    grads = _scaled(d, "refresh", [1, 1, 1, 8, 8, 1, 2.0**-4, 2.0**-4, 1, 4])
    about = "Steps 1, 2, 3, 6 and 9 refresh. The cap shrinks steps 4 and 5, but not 7 and 8."
    yield d.trajectory("refresh-every", about, gradients=grads, refresh_every=3)
    yield d.trajectory(
        "refresh-corrected-diagonal",
        "A diagonal root goes stale too, and a stale root keeps its old bias correction.",
        gradients=grads[:8],
        refresh_every=3,
        bias_correction=True,
        max_dim=4,
    )
    about = "With a graft there is no cap."
    yield d.trajectory("refresh-graft", about, gradients=grads[:6], refresh_every=3, graft="sgd")
    about = "Step 4 refreshes on a tiny direction, and keeps the cap of step 2."
    quiet = _scaled(d, "quiet", [1, 1, 1, 2.0**-8, 1])
    zero = np.zeros(TALL)  # Rounding a parameter would hide the tiny update.
    options: dict[str, Any] = {"refresh_every": 2, "betas": (0.0, 0.875), "param": zero}
    yield d.trajectory("quiet-refresh", about, gradients=quiet, **options)
    about = "Step 4 is just not quiet, and step 6 just is."
    steady = np.eye(*TALL) * np.reshape([1, 1, 1, 2.0**-3.5, 1, 2.0**-7.5, 1], (-1, 1, 1))
    yield d.trajectory("quiet-threshold", about, gradients=single(steady), **options)
    about = "The first gradient comes on step 4, between refreshes, and raises a cap of zero."
    late = _scaled(d, "late", [0, 0, 0, 1, 1])
    options = {"refresh_every": 3, "bias_correction": True, "max_dim": 4}
    yield d.trajectory("quiet-start", about, gradients=late, **options)


def _graft(d: Drafter) -> Iterator[Draft]:
    yield d.step("graft-adam", "V is stored uncorrected.", TALL, graft="adam")
    for method, about in [
        ("sgd", "D is the signal N, and not the gradient."),
        ("adagrad", "V is a sum."),
        ("rmsprop", "β′ is β, and V is not corrected."),
        ("adam", "V is corrected, though bias_correction is off."),
    ]:
        yield d.trajectory(f"graft-{method}", about, TALL, graft=method)
    yield d.trajectory(
        "graft-zero", "U = 0 stays 0.", gradients=_scaled(d, "zero", [0, 1]), graft="adam"
    )
    about = "γ multiplies D, before the start step too."
    yield d.trajectory("graft-gain", about, TALL, graft="adam", graft_gain=2.5, start_step=3)
    about = "ε′ is 1e-8 by default."
    faint = _scaled(d, "faint", [2.0**-26] * 3)
    yield d.trajectory("graft-default-eps", about, gradients=faint, graft="adam")
    about = "ε′ is outside the root, and D uses Nesterov's signal."
    own: dict[str, Any] = {"graft_beta": 0.5, "graft_eps": 0.25}
    yield d.trajectory("graft-beta-eps", about, TALL, graft="adam", nesterov=True, **own)


def _start(d: Drafter) -> Iterator[Draft]:
    late: dict[str, Any] = {"graft": "adagrad", "refresh_every": 3, "start_step": 4}
    yield d.step("start-step", "Step S computes the first roots.", TALL, 4, **late)
    about = "D alone until step 4, which refreshes. The next refresh is on step 6, not 7."
    yield d.trajectory("start-step", about, TALL, 8, **late)
    about = "With S = 1, step 2 does not refresh."
    yield d.trajectory("start-step-1", about, TALL, 4, **(late | {"start_step": 1}))


def _diagonal(d: Drafter) -> Iterator[Draft]:
    yield d.step("diagonal", "There are no factors.", TALL, diagonal=True)
    yield d.trajectory("diagonal", "This is AdamW.", TALL, diagonal=True, weight_decay=0.25)
    about = "graft and start_step change nothing, but nesterov does."
    others: dict[str, Any] = {"graft": "sgd", "start_step": 3, "nesterov": True}
    yield d.trajectory("diagonal-overrides", about, TALL, diagonal=True, **others)

"""The twelve cells, each with a regular and a singular H, and then the corners."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from shampoo_ref.conformance.generation.drafts import Draft, Drafter

_SIZE = 4  # One shape, and few cells in float32, keep JAX's compilations few.
_PENALTIES = {"": 0.0, "squared_l2": 0.75, "l2_norm": 0.5, "l1": 0.5}
_CONSTRAINTS = {"": {}, "ball": {"radius": 0.5}, "box": {"lower": -0.25, "upper": 0.625}}
_IN_FLOAT32 = ("ball", "l2_norm", "squared_l2", "l1_box")
_START = np.array([0.875, -0.5, 0.125, 0.625])


def cases(seed: int) -> Iterator[Draft]:
    wide = Drafter("full_matrix_adagrad", seed, {"lr": 0.5, "delta": 0.0}, ("float64",))
    both = dataclasses.replace(wide, profiles=("float64", "float32"))
    yield from _cells(wide, both)
    yield from _ties(wide, both)
    yield from _corners(wide, both)


def _cells(wide: Drafter, both: Drafter) -> Iterator[Draft]:
    for penalty, weight in _PENALTIES.items():
        for constraint, bounds in _CONSTRAINTS.items():
            if not (cell := "_".join(filter(None, (penalty, constraint)))):
                continue
            drafter = both if cell in _IN_FLOAT32 else wide
            options: dict[str, Any] = {
                "param": _START,
                **bounds,
                **({penalty: weight} if penalty else {}),
            }
            about = f"The composite step with {' and '.join(filter(None, (penalty, constraint)))}"
            yield drafter.step(f"{cell}_regular", f"{about}; δ > 0.", [_SIZE], delta=0.5, **options)
            yield drafter.trajectory(
                f"{cell}_singular", f"{about}; H has rank 1, then 2, then 3.", [_SIZE], 3, **options
            )


def _ties(wide: Drafter, both: Drafter) -> Iterator[Draft]:
    one: dict[str, Any] = {"gradients": [[1.0, 2.0, -1.0, 0.5]], "param": _START}
    about = "Many points minimise, and the nearest is"
    yield both.trajectory("tie_inside_ball", f"{about} the plain step.", radius=4.0, **one)
    yield both.trajectory("tie_on_ball", f"{about} on the ball's edge.", radius=0.875, **one)
    yield wide.trajectory("tie_in_box", f"{about} on a face.", lower=-0.75, upper=0.5, **one)
    still: dict[str, Any] = {"gradients": np.zeros((2, _SIZE)), "param": _START}
    yield both.trajectory("no_metric_ball", "H = 0: x is projected.", radius=0.5, **still)
    yield both.trajectory(
        "no_metric_l1_box", "H = 0: ℓ₁ alone decides.", l1=0.5, lower=0.25, upper=1.0, **still
    )


def _corners(wide: Drafter, both: Drafter) -> Iterator[Draft]:
    common: dict[str, Any] = {"shape": [_SIZE], "param": _START, "delta": 0.5}
    about = "The ℓ₂ norm outweighs the pull, so the answer is zero."
    yield both.trajectory("l2_norm_vanishes", about, l2_norm=64.0, steps=1, **common)
    about = "The box excludes zero, so no weight reaches it."
    yield wide.trajectory(
        "l2_norm_box_off_zero", about, l2_norm=2.0, lower=0.25, upper=2.0, steps=2, **common
    )
    about = "Each entry has bounds of its own, and one has no room."
    bounds: dict[str, Any] = {"lower": [-1.0, 0.0, 0.25, -0.5], "upper": [0.5, 1.0, 0.25, 0.5]}
    yield wide.trajectory("box_per_entry", about, steps=2, **bounds, **common)
    about = "Weight decay moves z, before the penalty acts."
    yield both.trajectory("l2_norm_decay", about, l2_norm=0.25, weight_decay=0.5, steps=2, **common)
    about = "With no lower bound, an entry may fall freely."
    yield both.trajectory("upper_alone", about, upper=0.25, steps=2, **common)

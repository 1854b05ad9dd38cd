"""Which of Muon's iterations maps some singular values to the ones that were seen."""

from collections.abc import Iterator

import numpy as np

from shampoo_ref.conformance.families.relatives.plain import QUINTIC
from shampoo_ref.conformance.identify.guesses import Guess
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.oracle.float64 import iterated

MOST_ITERATIONS = 12
_RESTARTS = 8
# Published coefficients that change from one iteration to the next. The last set is repeated.
SCHEDULES = {
    "modded-nanogpt's": [
        [4.0848, -6.8946, 2.927],
        [3.9505, -6.3029, 2.6377],
        [3.7418, -5.5913, 2.3037],
        [2.8769, -3.1427, 1.2046],
        [2.8366, -3.0525, 1.2012],
    ],
    # Amsel, Persson, Musco and Gower, arXiv 2505.16932, at two settings of its cushion.
    "Polar Express's": [
        [8.2051, -22.9019, 16.4607],
        [4.0664, -2.8612, 0.5184],
        [3.9096, -2.8234, 0.525],
        [3.2856, -2.4153, 0.4853],
        [2.2779, -1.6198, 0.3985],
        [1.8726, -1.2307, 0.3585],
        [1.8564, -1.2132, 0.3568],
        [1.875, -1.25, 0.375],
    ],
    "the five-step Polar Express's": [
        [8.1565545, -22.4832929, 15.8787699],
        [4.0429299, -2.8089175, 0.5000178],
        [3.8916678, -2.7724842, 0.5060648],
        [3.2857537, -2.3681295, 0.4644902],
        [2.3465413, -1.7097828, 0.4232355],
    ],
}
_CONSTANT = ([1.5, -0.5, 0.0], [1.875, -1.25, 0.375], [2.0, -1.5, 0.5])
# A fit within this many times the dtype's rounding needs no other coefficients.
_NOISE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.07}


def best(inputs: Floats, outputs: Floats, guess: Guess) -> Guess:
    """The options that fit best, up to a factor."""

    def error(options: Guess) -> float:
        if options.get("iterations") == "exact":
            return float(_errors(np.ones_like(inputs), outputs))
        given = options.get("coefficients", QUINTIC)
        steps = given if isinstance(given[0], list) else [given] * options.get("iterations", 5)
        safety = options.get("norm_safety_factor", 1)
        # An extra setting has to pay for itself.
        return float(_errors(iterated(inputs / safety, steps), outputs) * 1.1 ** (safety != 1))

    with np.errstate(all="ignore"):
        known = min(_known(), key=error)
        if error(known) < _NOISE[guess["precision"]] / (1 if "norm_safety_factor" in known else 2):
            return known
        for spacing in 0.005 / 10.0 ** np.arange(4):
            factors = known.get("norm_safety_factor", 1) + spacing * np.arange(-20, 61)
            safeties = [known | {"norm_safety_factor": factor} for factor in factors.tolist()]
            known = min([known, *safeties], key=error)
        fits = [_free(inputs, outputs, count, 0) for count in range(1, MOST_ITERATIONS + 1)]
        for seed in range(1, _RESTARTS):
            fits.sort(key=lambda fit: fit[0])
            if min(fits[0][0], error(known)) < _NOISE[guess["precision"]]:
                break
            counts = {5, *(options["iterations"] for _, options in fits[:3])}
            fits += [_free(inputs, outputs, count, seed) for count in counts]
        least, free = min(fits, key=lambda fit: fit[0])
    return free if least + 1e-5 < error(known) / 2 else known


def _known() -> Iterator[Guess]:
    yield {"iterations": "exact"}
    for safety in ({}, {"norm_safety_factor": 1.01}, {"norm_safety_factor": 1.02}):
        for count in range(1, MOST_ITERATIONS + 1):
            options = safety | {"iterations": count}
            yield options
            yield from (options | {"coefficients": each} for each in _CONSTANT)
            for steps in SCHEDULES.values():
                yield options | {"coefficients": (steps + steps[-1:] * count)[:count]}


def _free(inputs: Floats, outputs: Floats, count: int, seed: int) -> tuple[float, Guess]:
    """Any one set. The error has many minima, so random draws gather round the best few."""
    random, inputs, outputs = np.random.default_rng([count, seed]), inputs[:96], outputs[:96]
    # The slope at 0, the value at 1, and the last coefficient.
    draws = random.uniform([1.2, 0.4, 0], [4.6, 1.4, 3.6], (2000, 3))
    for spread in 0.2 * 0.6 ** np.arange(16):
        slope, at_one, last = draws.T[:, :, None]
        errors = _errors(iterated(inputs, [(slope, at_one - slope - last, last)] * count), outputs)
        kept = draws[np.argsort(errors)[:12]]
        nearby = np.repeat(kept, 25, axis=0) + spread * random.standard_normal((300, 3))
        draws = np.vstack([kept, nearby])
    a, total, c = kept[0].tolist()
    options = {"iterations": count, "linear": a, "cubic": total - a - c, "quintic": c}
    return float(errors.min()), options


def _errors(found: Floats, outputs: Floats) -> Floats:
    """Of the best multiple of each row."""
    cosines = found @ outputs / np.linalg.norm(found, axis=-1) / np.linalg.norm(outputs)
    return np.asarray(np.nan_to_num(np.sqrt(np.maximum(1 - cosines**2, 0)), nan=1))

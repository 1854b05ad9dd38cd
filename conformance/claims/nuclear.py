"""A network's gradients have ‖G‖_*/‖G‖_F of the order of √min(m, n), its largest value."""

import itertools
import math

import numpy as np

from shampoo_ref.adapters.numpy import AdamWShampoo
from shampoo_ref.backend import Array
from shampoo_ref.conformance.claims.findings import (
    Attempt,
    Finding,
    Panel,
    Role,
    Series,
    Track,
    Verdict,
    slope,
)
from shampoo_ref.theory import diagnose

BATCH = 128
FLATTEST_SLOPE = 0.75
ROLES: dict[str, Role] = {
    "all the data": "subject",
    "one example (rank 1)": "control",
    "a normal random matrix": "comparison",
}


def run(quick: bool, track: Track) -> Finding:
    from sklearn.datasets import load_digits

    # Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI repository.
    images, labels = load_digits(return_X_y=True)
    widths, steps = ([16, 32, 64], 100) if quick else ([16, 32, 64, 128, 256], 300)
    runs = [_train(images / 16, labels, width, steps) for width in track(widths)]

    roots = np.sqrt(widths)
    series, trials = [Series("the largest possible", "bound", roots, roots)], []
    for name, role in ROLES.items():
        ratios = [float(np.mean(run[name])) for run in runs]
        fitted = slope(roots, ratios)
        series.append(Series(f"{name}: slope {fitted:z.2f}", role, roots, ratios))
        measured = {"slope": fitted, "last ratio/√min(m, n)": float(ratios[-1] / roots[-1])}
        trials.append(Attempt(name, role, measured, fitted >= FLATTEST_SLOPE))
    ks = np.linspace(0, steps, 11)[1:]
    histories = [
        Series(f"width {width}", "subject", ks, np.divide(run["all the data"], math.sqrt(width)))
        for width, run in zip(widths, runs, strict=True)
    ]
    panels = [
        Panel("the hidden matrix, mean over training", "√min(m, n)", "nuclear / Frobenius", series),
        Panel("on all the data, during training", "k", "ratio / √min(m, n)", histories, log=""),
    ]
    claim = "On a network's gradients, nuclear over Frobenius norm grows as √min(m, n)"
    return Finding(panels, [Verdict(claim, f"slope ≥ {FLATTEST_SLOPE} against √min(m, n)", trials)])


def gradients(weights: list[Array], images: Array, labels: Array) -> list[Array]:
    """Of the mean cross-entropy of a ReLU network without biases."""
    inputs = [images]
    for weight in weights[:-1]:
        inputs.append(np.maximum(inputs[-1] @ weight, 0))
    logits = inputs[-1] @ weights[-1]
    error = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    error[np.arange(len(labels)), labels] -= 1
    grads = []
    for weight, layer_input in zip(weights[::-1], inputs[::-1], strict=True):
        grads.append(layer_input.T @ error / len(labels))
        error = (error @ weight.T) * (layer_input > 0)
    return grads[::-1]


def _train(images: Array, labels: Array, width: int, steps: int) -> dict[str, list[float]]:
    """The ratios of the width×width layer at ten points of a run."""
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise([images.shape[1], width, width, 10])
    weights = [rng.standard_normal(shape) * math.sqrt(2 / shape[0]) for shape in shapes]
    optimizer = AdamWShampoo(weights, lr=0.02, weight_decay=0.1)
    ratios: dict[str, list[float]] = {name: [] for name in ROLES}
    for k in range(1, steps + 1):
        batch = rng.choice(len(labels), BATCH, replace=False)
        optimizer.step(gradients(weights, images[batch], labels[batch]))
        if k % (steps // 10) == 0:
            probes = (
                gradients(weights, images, labels)[1],
                gradients(weights, images[batch[:1]], labels[batch[:1]])[1],
                rng.standard_normal((width, width)),
            )
            for name, probe in zip(ROLES, probes, strict=True):
                found = diagnose(optimizer.checkpoint(), {"1": weights[1]}, {"1": probe})
                ratios[name].append(found["1"].scalars["grad_nuclear_ratio"])
    return ratios

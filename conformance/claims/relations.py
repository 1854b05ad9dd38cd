"""The method is Muon between two STR matrices, and in its limits it is Muon or AdamW."""

import math
from collections.abc import Iterator
from typing import Any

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
)
from shampoo_ref.conformance.claims.problems import directions
from shampoo_ref.theory import diagnose

SHAPE = (6, 6)
BETAS = (0.9, 0.95)
EPSILONS = 10.0 ** -np.arange(0, 13, 2)
TOLERANCE = 1e-6

Runs = list[tuple[str, Role, dict[str, Any]]]


def run(quick: bool, track: Track) -> Finding:
    grads = np.random.default_rng(0).standard_normal((20 if quick else 100, *SHAPE))
    parts = [part(grads) for part in track([_identity, _muon, _adamw])]
    return Finding([panel for panel, _ in parts], [verdict for _, verdict in parts])


def _identity(grads: Array) -> tuple[Panel, Verdict]:
    ks, series, trials = np.arange(1, len(grads) + 1), [], []
    runs: list[tuple[str, Role, float, dict[str, Any]]] = [
        ("p = 1", "subject", 1, {}),
        ("p = 2", "subject", 2, {}),
        ("p = 3", "subject", 3, {}),
        ("p = 3, with p and q swapped", "control", 3, {"p": 1.5}),
        ("p = 2, with Nesterov", "control", 2, {"nesterov": True}),
    ]
    for name, role, p, fault in runs:
        options: dict[str, Any] = {"betas": BETAS, "eps": 1e-4, "p": p}
        taken = list(directions(grads, SHAPE, **options | fault))
        errors = _errors(taken, list(_str_products(grads, options)))
        series.append(Series(name, role, ks, errors))
        trials.append(Attempt(name, role, {"error": errors.max()}, errors.max() <= TOLERANCE))
    claim = "U = row STR matrix · polar factor of M · column STR matrix"
    verdict = Verdict(claim, f"relative error ≤ {TOLERANCE} at every step", trials)
    return Panel("the STR identity", "k", "relative error", series, log="y"), verdict


def _muon(grads: Array) -> tuple[Panel, Verdict]:
    left, _, right = np.linalg.svd(grads)
    runs: Runs = [
        ("p = 2", "subject", {"betas": (0, 0)}),
        ("p = 1", "subject", {"betas": (0, 0), "p": 1}),
        ("β = 0.5", "control", {"betas": (0, 0.5)}),
        ("exponents 1/2", "control", {"betas": (0, 0), "exponents": 0.5}),
    ]
    return _limit("θ = β = 0", "Muon", grads, left @ right, runs)


def _adamw(grads: Array) -> tuple[Panel, Verdict]:
    theta, beta = BETAS
    mean, square, wanted = 0.0, 0.0, []
    for k, grad in enumerate(grads, 1):
        mean, square = theta * mean + (1 - theta) * grad, beta * square + (1 - beta) * grad**2
        wanted.append(mean / (1 - theta**k) / np.sqrt(square / (1 - beta**k)))
    entries = {"betas": BETAS, "block_size": 1, "bias_correction": True}
    runs: Runs = [
        ("p = 2", "subject", entries),
        ("p = ∞", "subject", entries | {"p": math.inf}),
        ("2×2 blocks", "control", entries | {"block_size": 2}),
        ("no bias correction", "control", entries | {"bias_correction": False}),
    ]
    return _limit("1×1 blocks and bias correction", "AdamW", grads, wanted, runs)


def _limit(
    setting: str, limit: str, grads: Array, wanted: Array, runs: Runs
) -> tuple[Panel, Verdict]:
    series, trials = [], []
    for name, role, options in runs:
        taken = (list(directions(grads, SHAPE, eps=eps, **options)) for eps in EPSILONS)
        errors = [float(_errors(each, wanted).max()) for each in taken]
        series.append(Series(name, role, EPSILONS, errors))
        trials.append(Attempt(name, role, {"error": errors[-1]}, errors[-1] <= TOLERANCE))
    claim = f"With {setting}, the method tends to {limit} as ε → 0"
    verdict = Verdict(claim, f"relative error ≤ {TOLERANCE} at every step, at ε = 1e-12", trials)
    return Panel(setting, "ε", f"relative distance from {limit}", series), verdict


def _str_products(grads: Array, options: dict[str, Any]) -> Iterator[Array]:
    x = np.zeros(SHAPE)
    optimizer = AdamWShampoo(x, **options)
    for grad in grads:
        optimizer.step(grad)
        (block,) = diagnose(optimizer.checkpoint(), x, grad)["0"].blocks
        yield block.row_str() @ block.polar @ block.column_str()


def _errors(found: Array, wanted: Array) -> Array:
    return np.linalg.matrix_norm(np.subtract(found, wanted)) / np.linalg.matrix_norm(wanted)

"""‖U_k‖_op ≤ c_k, and ‖X_k‖_op < 1/λ."""

import math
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
from shampoo_ref.theory import step_bound

SHAPE = (12, 8)
THETA, BETA = 0.9, math.sqrt(0.9)
DECAY = 0.5
ROUNDING = 1e-3

STEP_RUNS: list[tuple[str, Role, dict[str, Any]]] = [
    ("two-sided, p = 2", "subject", {"p": 2}),
    ("one-sided, p = 1", "subject", {"p": 1}),
    ("bias correction", "control", {"bias_correction": True}),
    ("entry by entry", "control", {"block_size": 1}),
]
DECAY_RUNS: list[tuple[str, Role, dict[str, Any]]] = [
    ("two-sided, p = 2", "subject", {"p": 2}),
    ("one-sided, p = 1", "subject", {"p": 1}),
    ("AdamW", "control", {"diagonal": True}),
    ("no decay", "control", {"weight_decay": 0.0}),
]


def run(quick: bool, track: Track) -> Finding:
    parts = [part(300 if quick else 1000) for part in track([_steps, _parameters])]
    return Finding([panel for panel, _ in parts], [verdict for _, verdict in parts])


def _steps(steps: int) -> tuple[Panel, Verdict]:
    """The gradients that attain the bound, G_k = (β/θ)ᵏG, then heavy-tailed ones of rank 2."""
    rng, ks, worst = np.random.default_rng(0), np.arange(1, steps + 1), 100
    first = rng.standard_normal(SHAPE)
    grads = [first * (BETA / THETA) ** (k - worst) for k in ks[:worst]]
    for _ in ks[worst:]:
        low_rank = rng.standard_normal((SHAPE[0], 2)) @ rng.standard_normal((2, SHAPE[1]))
        grads.append(low_rank * math.exp(2 * rng.standard_normal()))
    bound = np.array([step_bound(THETA, BETA, k) for k in ks.tolist()])
    series, trials = [Series("$c_k$", "bound", ks, bound)], []
    for name, role, options in STEP_RUNS:
        norms = _op_norms(list(directions(grads, SHAPE, betas=(THETA, BETA), **options)))
        series.append(Series(name, role, ks, norms))
        peak = float(np.max(norms / bound))
        trials.append(Attempt(name, role, {"max ‖U‖/c": peak}, abs(peak - 1) <= ROUNDING))
    title = f"worst-case gradients, then random ones from k = {worst + 1}"
    claim = "‖U_k‖_op ≤ c_k, and the bound is attained"
    verdict = Verdict(claim, f"the largest ‖U_k‖_op/c_k is within {ROUNDING} of 1", trials)
    return Panel(title, "k", r"$\|U_k\|_\mathrm{op}$", series), verdict


def _parameters(steps: int) -> tuple[Panel, Verdict]:
    """A linear loss pushes X outwards for ever, so only the decay holds it."""
    rng, ks = np.random.default_rng(0), np.arange(1, steps + 1)
    grads = rng.standard_normal(SHAPE) + 0.1 * rng.standard_normal((steps, *SHAPE))
    series, trials = [Series("1", "bound", ks, np.ones(steps))], []
    for name, role, options in DECAY_RUNS:
        x, path = np.zeros(SHAPE), []
        settings: dict[str, Any] = {"lr": 0.05, "betas": (THETA, THETA), "weight_decay": DECAY}
        optimizer = AdamWShampoo(x, **settings | options)
        for grad in grads:
            optimizer.step(grad)
            path.append(x.copy())
        scaled = DECAY * _op_norms(path)
        series.append(Series(name, role, ks, scaled))
        peak = float(scaled.max())
        trials.append(Attempt(name, role, {"max λ‖X‖": peak}, 0.9 < peak < 1))
    claim = "With β = θ, ‖X_k‖_op stays below 1/λ"
    verdict = Verdict(claim, "pushed outwards, λ‖X_k‖_op passes 0.9 and never reaches 1", trials)
    return Panel("a linear loss, β = θ", "k", r"$\lambda\|X_k\|_\mathrm{op}$", series), verdict


def _op_norms(matrices: list[Array]) -> Array:
    return np.linalg.matrix_norm(matrices, ord=2)

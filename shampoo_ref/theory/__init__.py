"""The papers' theorems as functions, and diagnostics that measure their terms in a real run."""

from shampoo_ref.theory.convergence import (
    Theorem,
    Violation,
    adagrad_regret_bound,
    shampoo_regret_bound,
    step_bound,
)
from shampoo_ref.theory.diagnostics import Diagnostics, ParameterDiagnostics, diagnose
from shampoo_ref.theory.geometry import Block

__all__ = [
    "Block",
    "Diagnostics",
    "ParameterDiagnostics",
    "Theorem",
    "Violation",
    "adagrad_regret_bound",
    "diagnose",
    "shampoo_regret_bound",
    "step_bound",
]

"""The papers' theorems as functions, and diagnostics that measure their terms in a real run."""

from shampoo_ref.theory.steps import step_bound

__all__ = ["step_bound"]

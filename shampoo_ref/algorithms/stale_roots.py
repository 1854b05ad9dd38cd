"""The cap, which keeps stale roots from magnifying a direction that they have never seen."""

from shampoo_ref.algorithms.method import Step
from shampoo_ref.algorithms.shampoo_options import KroneckerOptions
from shampoo_ref.backend.aliases import Entries
from shampoo_ref.linalg.factors import block_norms, limit


def cap(options: KroneckerOptions, step: Step, state: Entries) -> Entries:
    """A refresh records c = ‖U‖, and until the next one no direction is longer."""
    norm = block_norms(step.backend, state["direction"])
    most = step.select(options.refreshes(step.k), norm, state["refresh_norm"])
    return {"direction": limit(step.backend, state["direction"], norm, most), "refresh_norm": most}

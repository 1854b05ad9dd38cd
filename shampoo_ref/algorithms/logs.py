"""The metrics that a step logs, as one number for each block. docs/variants.md defines them."""

import math
import re
from collections.abc import Mapping

from shampoo_ref.algorithms.step import LOG, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.linalg import roots
from shampoo_ref.linalg.solver_choice import inverse_roots, root_and_condition

_FACTOR = re.compile(r"factor\d*")


def logged_roots(
    step: Step,
    requests: Mapping[str, tuple[Array, float]],
    eps: Array,
    solver: str,
    relative_ridge: float,
) -> Entries:
    """`inverse_roots`, and with metrics on, each factor's condition number."""
    if not step.logs:
        return inverse_roots(step.backend, requests, eps, solver, relative_ridge)
    found: Entries = {}
    for name, (factors, exponent) in requests.items():
        found[name], condition = root_and_condition(
            step.backend, factors, exponent, eps, relative_ridge
        )
        found[LOG + name.replace("root", "condition")] = condition
    return found


def refresh_logs(step: Step, entries: Entries, result: Entries) -> Entries:
    """After `roots`: the step's number, and the condition of any factor that it has not logged."""
    if not result:
        return {}
    xp, k = step.xp, step.xp.asarray(step.k, dtype=step.dtype, device=step.device)
    found = {f"{LOG}refreshed": step.zeros() + k}
    for name in filter(_FACTOR.fullmatch, entries):
        values, key = entries[name], LOG + name.replace("factor", "condition")
        if key not in result and values.dtype == step.dtype and values.ndim in (2, 3):
            if values.ndim == 3:
                values, _ = roots.normalize(
                    step.backend, values, xp.finfo(step.dtype).smallest_normal
                )
                values = step.backend.batched(
                    xp.linalg.eigvalsh, xp.where(xp.isfinite(values), values, xp.zeros_like(values))
                )
            floor = roots.ridge_floor(float(xp.finfo(step.dtype).eps))
            shift = floor * xp.linalg.vector_norm(values, axis=1, keepdims=True)
            found[key] = roots.condition(step.backend, xp.maximum(values, 0 * shift) + shift)
    return found


def graft_logs(step: Step, grafted: Array, diagonal: Array, norm: Array, wanted: Array) -> Entries:
    """The two arrays have equal norms, so their distance gives the angle, even a small one."""
    xp = step.xp
    sine = step.backend.norms(grafted - diagonal) / (2 * wanted)
    angle = xp.asin(xp.minimum(sine, xp.ones_like(sine))) * (360 / math.pi)
    known = norm / norm  # NaN while there is no direction, as before the start step.
    return {f"{LOG}graft_ratio": norm / wanted * known, f"{LOG}graft_angle": angle * known}


def update_logs(step: Step, update: Array) -> Entries:
    return {f"{LOG}update_rms": step.backend.norms(update) / math.sqrt(math.prod(step.shape))}

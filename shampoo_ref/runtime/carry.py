"""A 16-bit parameter keeps what rounding drops from its updates, as in Kahan's summation."""

import dataclasses
from collections.abc import Callable

from shampoo_ref.algorithms.declarations import without
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.runtime.run_stack import advance

CARRY = "carry"


def no_carry(step: Step) -> Entries:
    return {CARRY: step.zeros(*step.shape, dtype=step.xp.float32)}


def advance_with_carry(
    method: Method,
    step: Step,
    state: Entries,
    narrow: str,
    always_refresh: bool = False,
    store: Callable[[Entries], None] | None = None,
) -> tuple[Array, Entries]:
    """As `advance`. If X is `narrow`, the stages see X + carry, and the update fits its dtype."""
    if not narrow:
        return advance(method, step, state, None, always_refresh, store)
    xp, param, round_to = step.xp, step.param, step.backend.round_to
    carried = param + xp.astype(state[CARRY], step.dtype, copy=False)
    # A carry that rounding cannot explain is for a value that the user has since overwritten.
    exact = xp.where(round_to(carried, narrow) == param, carried, param)
    seen = dataclasses.replace(step, param=exact if method.needs_params else None)
    update, entries = advance(method, seen, without(state, CARRY), None, always_refresh, store)

    target = exact + update
    moved = round_to(round_to(target, narrow) - param, narrow)
    dropped = target - round_to(param + moved, narrow)
    in_range = xp.isfinite(dropped)  # Otherwise the plain update goes on, to be refused by name.
    result = {CARRY: xp.astype(xp.where(in_range, dropped, xp.zeros_like(dropped)), xp.float32)}
    if store:
        store(result)
    return xp.where(in_range, moved, update), entries | result

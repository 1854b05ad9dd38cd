"""A loop in which each block of a stack stops on its own."""

from collections.abc import Callable
from typing import Any

from shampoo_ref.backend import Array, Backend


def iterate[S: tuple[Any, ...]](
    backend: Backend,
    advance: Callable[[S, Array], tuple[S, Array]],
    state: S,
    active: Array,
    limit: int,
) -> tuple[S, Array]:
    """Repeat `state, active = advance(state, active)`, at most `limit` times.

    `state` is nested named tuples of stacks. A block that is not active keeps its state, so its
    answer does not depend on its neighbours. Also returns the blocks that the limit cut short.
    """
    xp = backend.xp
    alone = active.shape[0] == 1

    def keep_going(carry: tuple[Any, Array, S]) -> Array:
        count, active, _ = carry
        within, pending = count < limit, active[0, 0, 0] if alone else xp.any(active)
        return within and pending if isinstance(within, bool) else within & pending

    def body(carry: tuple[Any, Array, S]) -> tuple[Any, Array, S]:
        count, active, old = carry
        new, more = advance(old, active)
        if alone:
            return count + 1, more, new
        return count + 1, active & more, select(xp, active, new, old)

    _, unfinished, state = backend.while_loop(keep_going, body, (0, active, state))
    return state, unfinished


def select(xp: Any, flags: Array, if_true: Any, if_false: Any) -> Any:
    """`xp.where` on nested named tuples of stacks."""
    if not isinstance(if_true, tuple):
        return xp.where(flags, if_true, if_false)
    pairs = zip(if_true, if_false, strict=True)
    return type(if_true)(*(select(xp, flags, *pair) for pair in pairs))

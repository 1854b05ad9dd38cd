"""A `Run` of an optimizer that is a pair of pure functions."""

from collections.abc import Callable
from typing import Any

from shampoo_ref import Checkpoint
from shampoo_ref.conformance.model import Floats
from shampoo_ref.conformance.ports.backends.base import Run

# From the parameter, a gradient and the state, to the update and the next parameter and state.
Advance = Callable[[Any, Floats, Any], tuple[Floats, Any, Any]]


def pure_run(optimizer: Any, param: Any, advance: Advance) -> Run:
    state = optimizer.init(param)

    def step(gradient: Floats) -> Floats:
        nonlocal param, state
        update, param, state = advance(param, gradient, state)
        return update

    def restore(saved: Checkpoint) -> None:
        nonlocal state
        state = optimizer.restore(saved, param)

    return Run(step, lambda: optimizer.checkpoint(state, param), restore)

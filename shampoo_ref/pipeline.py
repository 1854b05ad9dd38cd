"""Run a method's stages on one stack, and hold each stage to its contract."""

from collections.abc import Callable, Sequence
from functools import partial

from shampoo_ref.aliases import Array, Entries
from shampoo_ref.backend import Backend
from shampoo_ref.blocks import gather
from shampoo_ref.layout import Layout, Stack
from shampoo_ref.stages import Method, Step

_STAGES_THAT_SET_THEIR_NAMESAKE = ("direction", "update")


class StageError(RuntimeError):
    """A stage failed, or returned something that it must not."""


def advance_stack(
    backend: Backend,
    method: Method,
    layout: Layout,
    stack: Stack,
    state: Entries,
    k: Array,
    params: Sequence[Array],
    grads: Sequence[Array],
) -> tuple[Array, Entries]:
    """Gather one stack of `layout` from whole parameters and gradients, and advance it."""
    dtype = getattr(backend.xp, method.state_dtype)
    grad = gather(backend, layout, stack, grads, dtype)
    param = gather(backend, layout, stack, params, dtype) if method.needs_params else None
    step = Step(backend, stack.blocks, stack.block, dtype, backend.device(grad), k, grad, param)
    return advance(method, step, state)


def initialize(method: Method, step: Step) -> Entries:
    """The state of a new stack. A ValueError is the method's refusal of the shape."""
    method = method.delegate(step.shape)
    try:
        state = method.init(step)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        if "memory" in str(error).lower():
            raise
        raise _blame(method, "init", f"failed with {type(error).__name__}: {error}") from error
    return state


def advance(method: Method, step: Step, state: Entries) -> tuple[Array, Entries]:
    """The update of a stack, and its next state."""
    method = method.delegate(step.shape)
    templates = state | {"direction": step.grad, "update": step.grad}
    entries = dict(state)
    for stage in method.order:
        run: Callable[[], Entries] = partial(_run, method, stage, step, entries, templates)
        due = method.refreshes(step.k) if stage == "roots" else True
        if due is True:
            entries |= run()
        elif due is not False:
            entries |= _run_if(due, run, step, {name: entries[name] for name in state})
    return entries["update"], {name: step.backend.contiguous(entries[name]) for name in state}


def _run_if(due: Array, run: Callable[[], Entries], step: Step, kept: Entries) -> Entries:
    return step.backend.cond(due, lambda: kept | run(), lambda: kept)


def _run(method: Method, stage: str, step: Step, entries: Entries, templates: Entries) -> Entries:
    try:
        result: Entries = getattr(method, stage)(step, entries)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if "memory" in str(error).lower():  # Callers retry on their framework's own error.
            raise
        raise _blame(method, stage, f"failed with {type(error).__name__}: {error}") from error
    if not isinstance(result, dict):
        raise _blame(method, stage, f"must return a dict of arrays, not {type(result).__name__}")
    if stage in _STAGES_THAT_SET_THEIR_NAMESAKE and stage not in result:
        raise _blame(method, stage, f"must set the entry {stage!r}")
    for name, value in result.items():
        template = templates.get(name)
        if template is not None and _signature(value) != _signature(template):
            found, expected = _describe(value), _describe(template)
            raise _blame(method, stage, f"returned {name!r} with {found}; expected {expected}")
    return result


def _signature(array: Array) -> tuple[object, object]:
    return getattr(array, "shape", None), getattr(array, "dtype", None)


def _describe(array: Array) -> str:
    if not hasattr(array, "shape"):
        return f"type {type(array).__name__}"
    return f"shape {tuple(array.shape)} and dtype {array.dtype}"


def _blame(method: Method, stage: str, problem: str) -> StageError:
    return StageError(f"the {stage!r} stage of {type(method).__name__} {problem}")

"""Run a method's stages on one stack, and hold each stage to its contract."""

from collections.abc import Callable
from typing import Any, NoReturn

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Entries

_STAGES_THAT_SET_THEIR_NAMESAKE = ("direction", "update")
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")

# What each stage has returned, in the order in which they ran.
Trace = dict[str, Entries]


class StageError(RuntimeError):
    """A stage failed, or returned something that it must not."""


def blame(method: Method, stage: str, problem: str) -> StageError:
    return StageError(f"the {stage!r} stage of {type(method).__name__} {problem}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(s in str(error).lower() for s in _OUT_OF_MEMORY)


def initialize(method: Method, step: Step) -> Entries:
    """The state of a new stack. A ValueError is the method's refusal of the shape."""
    method = method.delegate(step.shape)
    try:
        state = method.init(step)
    except ValueError as error:
        raise ValueError(f"{error} (in the 'init' stage of {type(method).__name__})") from error
    except Exception as error:
        _report(method, "init", error, {})
    _require_dict(method, "init", state)
    for name, array in state.items():
        if getattr(array, "shape", ())[:1] != (step.blocks,) or not _may_store(step, array.dtype):
            wanted = (
                "a stack with the block axis first, as step.zeros makes, of floats no wider than "
                "the state's dtype, or of integers that int32 can hold"
            )
            raise _unexpected(method, "init", name, array, wanted)
    return state


def _may_store(step: Step, dtype: Any) -> bool:
    xp = step.xp
    try:
        if dtype == step.dtype or xp.isdtype(dtype, "bool"):
            return True
        if xp.isdtype(dtype, "integral"):  # JAX keeps float64 as uint32, and may have no int64.
            return bool(xp.iinfo(dtype).max < 2**31)
        is_narrower = xp.finfo(dtype).bits < xp.finfo(step.dtype).bits
        return bool(is_narrower and xp.isdtype(dtype, "real floating"))
    except (AttributeError, TypeError):  # This library does not know the dtype.
        return False


def advance(
    method: Method,
    step: Step,
    state: Entries,
    trace: Trace | None = None,
    may_refresh: bool = True,
    store: Callable[[Entries], None] | None = None,
) -> tuple[Array, Entries]:
    """The update of a stack, and its next state. An empty `trace` is filled on the way.

    A compiled program that runs only between refreshes says so, and then has no `roots` stage.
    `store` sees each stage's result, and may put other arrays with the same values in it.
    """
    method, trace = method.delegate(step.shape), {} if trace is None else trace
    entries = dict(state)
    for stage in method.order:
        due = may_refresh and _is_due(method, step) if stage == "roots" else True
        if due is False:
            continue
        if due is True:
            result = _run(method, stage, step, state, entries, trace)
        else:
            result = _run_roots_if(due, method, step, state, entries, trace)
        if store:
            store(result)
        entries |= result
    if "update" not in entries:
        raise blame(method, "update", f"never runs, since the order is {method.order}")
    return entries["update"], {name: step.backend.contiguous(entries[name]) for name in state}


def _is_due(method: Method, step: Step) -> Array:
    try:
        return method.refreshes(step.k)
    except Exception as error:
        _report(method, "refreshes", error, {})


def _run_roots_if(
    due: Array, method: Method, step: Step, state: Entries, entries: Entries, trace: Trace
) -> Entries:
    kept = {name: entries[name] for name in state}

    def refresh() -> Entries:
        result = _run(method, "roots", step, state, entries, dict(trace))
        if scratch := result.keys() - state.keys():
            problem = f"runs on some steps only, so 'init' must declare {min(scratch)!r}"
            raise blame(method, "roots", problem)
        return kept | result

    trace["roots"] = step.backend.cond(due, refresh, lambda: kept)
    return trace["roots"]


def _run(
    method: Method, stage: str, step: Step, state: Entries, entries: Entries, trace: Trace
) -> Entries:
    try:
        result: Entries = getattr(method, stage)(step, entries)
    except Exception as error:
        _report(method, stage, error, trace)
    _require_dict(method, stage, result)
    if stage in _STAGES_THAT_SET_THEIR_NAMESAKE and stage not in result:
        raise blame(method, stage, f"must set the entry {stage!r}")
    for name, value in result.items():
        template = step.grad if name in _STAGES_THAT_SET_THEIR_NAMESAKE else state.get(name)
        dtype = getattr(value, "dtype", None)
        if template is not None:
            if getattr(value, "shape", None) != template.shape or dtype != template.dtype:
                raise _unexpected(method, stage, name, value, _describe(template))
        elif dtype is not None and dtype != step.dtype and _is_other_float(step, value):
            raise _unexpected(method, stage, name, value, f"dtype {step.dtype}")
    trace[stage] = result
    return result


def _is_other_float(step: Step, array: Array) -> bool:
    """Scratch may be flags, indices or numbers, but not arrays of another precision or library."""
    try:
        return array.ndim > 0 and not step.xp.isdtype(array.dtype, ("bool", "integral"))
    except (AttributeError, TypeError):  # This library does not know the dtype.
        return True


def _report(method: Method, stage: str, error: Exception, trace: Trace) -> NoReturn:
    """Name the stage. The fault may lie in what it was given, so list that too."""
    if is_out_of_memory(error):
        raise error  # Callers retry on their framework's own error.
    failure = blame(method, stage, f"failed with {type(error).__name__}: {error}")
    for earlier, result in trace.items():
        for name, value in result.items():
            failure.add_note(f"The {earlier!r} stage had set {name!r} with {_describe(value)}.")
    raise failure from error


def _require_dict(method: Method, stage: str, result: Any) -> None:
    if not isinstance(result, dict):
        raise blame(method, stage, f"must return a dict of arrays, not {type(result).__name__}")


def _unexpected(method: Method, stage: str, name: str, value: Any, wanted: str) -> StageError:
    return blame(method, stage, f"returned {name!r} with {_describe(value)}; expected {wanted}")


def _describe(array: Array) -> str:
    if not hasattr(array, "shape"):
        return f"type {type(array).__name__}"
    return f"shape {tuple(array.shape)} and dtype {array.dtype}"

"""Run a method's stages on one stack, and hold each stage to its contract."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

from shampoo_ref.algorithms.declarations import Entry, without
from shampoo_ref.algorithms.method import LOG, Method, Step
from shampoo_ref.backend import Array, Entries, Shape
from shampoo_ref.linalg import roots
from shampoo_ref.runtime.signals import comes_from_a_handler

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
    always_refresh: bool = False,
    store: Callable[[Entries], None] | None = None,
) -> tuple[Array, Entries]:
    """The update of a stack, and its next state with any logs. An empty `trace` is filled.

    `store` sees each stage's result, and may put other arrays with the same values in it.
    """
    step.logs, step.place = method.log_metrics, [method.seed, "", 0]
    method, trace = method.delegate(step.shape), {} if trace is None else trace
    entries = dict(state)
    for stage in method.order:
        step.place[1:] = stage, 0
        if stage != "roots":
            result = _run(method, stage, step, state, entries, trace)
        elif always_refresh:
            result = _refresh(method, step, state, entries, trace)
        else:
            due = _is_due(method, step)
            if due is False:
                continue
            result = _refresh_if(due, method, step, state, entries, trace)
        if store:
            store(result)
        entries |= result
    if "update" not in entries:
        raise blame(method, "update", f"never runs, since the order is {method.order}")
    kept = {name: step.backend.contiguous(entries[name]) for name in state}
    if step.logs:
        kept |= {name: x for name, x in entries.items() if name.startswith(LOG)}
        root_of_size = math.sqrt(math.prod(step.shape))
        kept[f"{LOG}update_rms"] = step.backend.norms(entries["update"]) / root_of_size
    return entries["update"], kept


def _is_due(method: Method, step: Step) -> Array:
    try:
        return method.refreshes(step.k)
    except Exception as error:
        _report(method, "refreshes", error, {})


def _refresh(method: Method, step: Step, state: Entries, entries: Entries, trace: Trace) -> Entries:
    result = _run(method, "roots", step, state, entries, trace)
    if step.logs and result:
        return result | _refresh_logs(method, step, entries, result)
    return result


def _refresh_logs(method: Method, step: Step, entries: Entries, result: Entries) -> Entries:
    """The step's number, and the condition of any factor that `roots` has not logged."""
    k = step.xp.asarray(step.k, dtype=step.dtype, device=step.device)
    logs = {f"{LOG}refreshed": step.zeros() + k}
    for name in method.factors(step.shape, entries):
        factor, key = entries[name], LOG + method.condition_name(name)
        if key not in result and factor.dtype == step.dtype and factor.ndim in (2, 3):
            logs[key] = roots.condition_at_the_floor(step.backend, factor)
    return logs


def _refresh_if(
    due: Array, method: Method, step: Step, state: Entries, entries: Entries, trace: Trace
) -> Entries:
    """`due` is True or an array. The method may then choose among the blocks."""
    if due is True and not method.chooses_blocks:
        return _refresh(method, step, state, entries, trace)
    kept = {name: entries[name] for name in state}
    if method.chooses_blocks:  # The later stages can then tell which blocks it chose.
        kept["refreshed"] = step.zeros(dtype=step.xp.bool)

    def refresh(step: Step, entries: Entries) -> Entries:
        result = _refresh(
            method, step, {name: entries[name] for name in state}, entries, dict(trace)
        )
        for name in (name for name in result if name not in state and not name.startswith(LOG)):
            raise blame(method, "roots", f"does not always run, so 'init' must declare {name!r}")
        return result | {"refreshed": step.zeros() == 0} if method.chooses_blocks else result

    def refresh_some(given: Entries) -> Entries:
        grad, param, identities = given["/grad"], given.get("/param"), given["/identities"]
        extras = {name: given.get(f"/extra {name}", x) for name, x in step.extras.items()}
        some = dataclasses.replace(
            step, blocks=grad.shape[0], grad=grad, param=param, extras=extras
        )
        some.identities = lambda: identities
        return refresh(some, entries | given)

    def when_due() -> Entries:
        with step.within("stale"):
            flags = _stale_blocks(method, step, entries, trace)
        if flags is None:
            return kept | refresh(step, entries)
        flags = step.select(step.k == method.first_refresh, step.xp.ones_like(flags), flags)
        stacks = entries | {"/grad": step.grad, "/param": step.param}
        stacks |= {f"/extra {name}": x for name, x in step.extras.items()}
        stacks["/identities"] = step.identities and step.identities()
        given = {n: x for n, x in stacks.items() if getattr(x, "shape", ())[:1] == (step.blocks,)}
        return step.backend.redo(flags, kept, refresh_some, given)

    trace["roots"] = when_due() if due is True else step.backend.cond(due, when_due, lambda: kept)
    return trace["roots"]


def _stale_blocks(method: Method, step: Step, entries: Entries, trace: Trace) -> Array | None:
    try:
        flags = method.stale(step, entries)
    except Exception as error:
        _report(method, "stale", error, trace)
    if flags is None or (
        getattr(flags, "shape", None) == (step.blocks,) and flags.dtype == step.xp.bool
    ):
        return flags
    raise _unexpected(method, "stale", "flags", flags, "one boolean for each block")


def _run(
    method: Method, stage: str, step: Step, state: Entries, entries: Entries, trace: Trace
) -> Entries:
    try:
        result: Entries = getattr(method, stage)(step, entries)
    except Exception as error:
        _report(method, stage, error, trace)
    if not method.is_built_in:
        _check(method, stage, step, state, result)
    trace[stage] = result
    return result


def _check(method: Method, stage: str, step: Step, state: Entries, result: Entries) -> None:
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


def _is_other_float(step: Step, array: Array) -> bool:
    """Scratch may be flags, indices or numbers, but not arrays of another precision or library."""
    try:
        return array.ndim > 0 and not step.xp.isdtype(array.dtype, ("bool", "integral"))
    except (AttributeError, TypeError):  # This library does not know the dtype.
        return True


def _report(method: Method, stage: str, error: Exception, trace: Trace) -> NoReturn:
    """Name the stage. The fault may lie in what it was given, so list that too."""
    if is_out_of_memory(error) or comes_from_a_handler(error):
        raise error  # Callers catch these by their own types.
    failure = blame(method, stage, f"failed with {type(error).__name__}: {error}")
    if "NoneType" in str(error) and not method.needs_params:
        failure.add_note("step.param is None unless the method sets needs_params = True.")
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


# A 16-bit parameter keeps what rounding drops from its updates, as in Kahan's summation.

CARRY = "carry"


def declared_entries(method: Method, block: Shape) -> dict[str, Entry]:
    """What the entries of such a block's state are, with the carry of a 16-bit parameter."""
    return method.delegate(block).entries(block) | {CARRY: Entry("sum", "what rounding dropped")}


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

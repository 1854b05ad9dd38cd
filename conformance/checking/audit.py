"""Find the slips in a variant that leave every backend agreeing on the wrong thing."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shampoo_ref.algorithms.declarations import DECAY, Watched
from shampoo_ref.algorithms.method import LOG, Method, Step
from shampoo_ref.backend import Array, Entries
from shampoo_ref.conformance.checking import tracing
from shampoo_ref.conformance.checking.tracing import History, Inputs
from shampoo_ref.runtime.stages import StageError, blame
from shampoo_ref.runtime.state import template

# The methods that the built-in stages call, and that a variant may override as it does a stage.
_PARTS_OF_STAGES = ("first_moment", "second_moments", "signal", "estimate")


class _BothBranches(Step):
    """A branch that is taken only on late steps reads entries too."""

    def cond[T](self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        with contextlib.suppress(Exception):  # It need not be able to run on this step.
            (if_false if flag else if_true)()
        return super().cond(flag, if_true, if_false)


class _Use:
    """What a method's stages have read and set, on all of its runs."""

    def __init__(self, method: Method, runs: Sequence[Inputs]) -> None:
        self.reads: set[str] = set()
        self.setters: dict[str, str] = {}  # For each entry, a stage that sets it.
        self.declared: dict[str, bool] = {}  # For each entry of the state, whether it starts at 0.
        owner = type(method)
        stages: dict[str, Any] = {x: self._watched(x, getattr(owner, x)) for x in method.order}
        stages["init"] = self._noted(owner.init)
        if method.chooses_blocks:
            stages["stale"] = self._reading(owner.stale)
        stages["refreshes"] = lambda _, k: True  # Or a late refresh would never be seen.
        watched = _with_methods(method, stages)
        for inputs in runs:
            tracing.on_numpy(watched, inputs)

    def _noted(self, init: Callable[..., Entries]) -> Callable[..., Entries]:
        def noted(method: Method, step: Step) -> Entries:
            state = init(method, step)
            self.declared |= {name: not np.any(array) for name, array in state.items()}
            return state

        return noted

    def _reading(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def reading(method: Method, step: Step, state: Entries) -> Any:
            fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
            return function(method, _BothBranches(**fields), Watched(state, self.reads))

        return reading

    def _watched(self, stage: str, function: Callable[..., Entries]) -> Callable[..., Entries]:
        def watched(method: Method, step: Step, state: Entries) -> Entries:
            result = dict(self._reading(function)(method, step, state))
            self.setters |= dict.fromkeys(result, stage)
            return result

        return watched


def require_every_entry_used(method: Method, runs: Sequence[Inputs]) -> None:
    """A misspelt name leaves the entry that was meant as it started."""
    runs = [inputs for inputs in runs if method.delegate(inputs.shape) is method]
    if method.is_built_in or not runs:
        return
    use = _Use(method, runs)
    _check_declarations(method, runs, use)
    unset = [name for name in use.declared if name not in use.setters]
    for name, stage in use.setters.items():
        is_used = name in use.reads or name in use.declared
        if not (is_used or _is_spare(method, runs, name)):
            hint = f"'init' declares {unset[0]!r}, which no stage sets" if unset else "Leave it out"
            raise blame(
                method, stage, f"sets {name!r}, which is not state and is never read. {hint}"
            )
    for name in unset:
        # A constant is read, and is not zero. A variant may also leave its base's state idle.
        if use.declared[name] and (name in use.reads or not _is_inherited(method, runs, name)):
            raise blame(method, "init", f"declares {name!r}, which no stage sets, so it stays zero")


def _check_declarations(method: Method, runs: Sequence[Inputs], use: _Use) -> None:
    base = _built_in_base(method)
    for shape in (inputs.shape for inputs in runs):
        inherited = base.entries(method, shape)
        for name, entry in method.entries(shape).items():
            if name not in use.declared and name not in inherited:
                raise blame(method, "entries", f"declares {name!r}, which 'init' does not make")
            if entry.kind not in ("average", "sum", "derived", "basis"):
                raise blame(method, "entries", f"gives {name!r} the unknown kind {entry.kind!r}")
            if entry.kind == "average" and not DECAY.accepts(entry.decay):
                raise blame(method, "entries", f"must give the average {name!r} its decay")
            is_there = name in template(method, shape)
            if is_there and entry.axis not in (None, "flat", *range(len(shape))):
                problem = (
                    f"gives {name!r} the axis {entry.axis!r}, which blocks shaped {shape} lack"
                )
                raise blame(method, "entries", problem)


def _built_in_base(method: Method) -> Any:
    return next(base for base in type(method).__mro__ if _is_ours(base))


def _is_spare(method: Method, runs: Sequence[Inputs], name: str) -> bool:
    """A variant need not use all the scratch that its base computes."""
    is_declared = any(name in method.entries(inputs.shape) for inputs in runs)
    return is_declared or name in method.scratch or name.startswith(LOG)


def _is_inherited(method: Method, runs: Sequence[Inputs], name: str) -> bool:
    plain = _with_methods(method, {"init": _built_in_base(method).init})
    return any(name in template(plain, inputs.shape) for inputs in runs)


def warn_of_idle_overrides(method: Method, runs: Sequence[Inputs]) -> None:
    """It is only a warning, since an override may be meant for rare gradients or late steps."""
    logging = method.with_traced({"log_metrics": True})
    overrides = list(_overrides(method))
    expected = [tracing.on_numpy(logging, inputs) for inputs in runs] if overrides else []
    for name, inherited in overrides:
        plain = _with_methods(logging, {name: inherited})
        if all(_gives(plain, *pair) for pair in zip(runs, expected, strict=True)):
            warnings.warn(
                f"{type(method).__name__}.{name} changes no result in these runs. If it changes an "
                "entry and then calls super(), see in docs/variants.md what that stage reads",
                stacklevel=3,
            )


def _overrides(method: Method) -> Iterator[tuple[str, Any]]:
    """The stages that the variant overrides, each with the built-in one that it replaces."""
    owner = type(method)
    for name in (*method.order, *_PARTS_OF_STAGES):
        functions = [vars(base)[name] for base in owner.__mro__ if name in vars(base)]
        built_in = [x for x in functions if inspect.isfunction(x) and _is_ours(x)]
        if built_in and built_in[0] is not functions[0]:
            yield name, built_in[0]


def _gives(method: Method, inputs: Inputs, expected: History) -> bool:
    try:
        np.testing.assert_equal(tracing.on_numpy(method, inputs), expected)
    except (AssertionError, StageError):
        return False
    return True


def _is_ours(defined: Any) -> bool:
    return bool(defined.__module__.startswith("shampoo_ref.algorithms."))


def _with_methods(method: Method, methods: dict[str, Any]) -> Method:
    """The same options, in a subclass of the same name."""
    owner = type(method)
    attributes = methods | {"__module__": owner.__module__, "is_stand_in": True}
    changed: Method = object.__new__(type(owner.__name__, (owner,), attributes))
    return changed.with_traced(vars(method))

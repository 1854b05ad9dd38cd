"""One step over all parameters, for eager backends. It is all or nothing, and mutates nothing."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Backend
from shampoo_ref.backend.aliases import Array, Entries
from shampoo_ref.runtime import guards
from shampoo_ref.runtime import run_stack as pipeline
from shampoo_ref.runtime.balance import flops
from shampoo_ref.runtime.blocks import by_region, gather
from shampoo_ref.runtime.layout import Layout, Stack
from shampoo_ref.runtime.state import Cohort, State, regroup

Advance = Callable[[Method, Step, Entries], tuple[Array, Entries]]


class Fault(NamedTuple):
    """A parameter, and its first entry that is not finite."""

    member: int
    entry: str


class Staged(NamedTuple):
    """A step that is computed but not yet taken. If it has a fault, it must not be."""

    state: State
    regions: dict[int, list[Array]]  # Each moving parameter's update, as `by_region` gives it.
    fault: Fault | None


class _Task(NamedTuple):
    """One stack, and the whole arrays of its cohort."""

    method: Method
    layout: Layout
    stack: Stack
    entries: Entries
    k: int
    params: Sequence[Array]
    grads: Sequence[Array]


class _Result(NamedTuple):
    update: Array
    entries: Entries
    checksum: Array  # Of every new array.


def prepare(
    backend: Backend,
    methods: Sequence[Method],
    state: State,
    params: Sequence[Array],
    grads: Sequence[Array | None],
) -> State:
    """Check the input, and return the same state, stacked for the parameters with a gradient."""
    devices = {
        member: guards.check_pair(backend, slot, params[member], grads[member])
        for member, slot in enumerate(state.slots)
        if grads[member] is not None
    }
    return regroup(backend, methods, state, devices)


def step(
    backend: Backend,
    methods: Sequence[Method],
    state: State,
    params: Sequence[Array],
    grads: Sequence[Array | None],
    advance: Advance = pipeline.advance,
) -> tuple[dict[int, list[Array]], State]:
    """From a prepared state: each moving parameter's update, to `assemble`, and the next state."""
    staged = stage(backend, methods, state, params, grads, advance)
    if staged.fault is None:
        return staged.regions, staged.state
    member, entry = staged.fault
    slot, arrays = state.slots[member], (params[member], grads[member])
    with backend.on_device(backend.device(params[member])):
        error = guards.nonfinite_error(backend, methods[slot.group], slot.name, *arrays, entry)
    return {}, refuse(methods, state, error)


def refuse(methods: Sequence[Method], state: State, error: Exception) -> State:
    """Raise the error, or count the step as skipped if every group asks for that."""
    if any(method.on_nonfinite == "raise" for method in methods):
        raise error
    return dataclasses.replace(state, skipped_steps=state.skipped_steps + 1)


def stage(
    backend: Backend,
    methods: Sequence[Method],
    state: State,
    params: Sequence[Array],
    grads: Sequence[Array | None],
    advance: Advance = pipeline.advance,
) -> Staged:
    """Compute the step from a prepared state, with one read back to the host per device."""
    advanced: list[Cohort] = []
    regions: dict[int, list[Array]] = {}
    for cohorts in _by_device(state.cohorts):
        with backend.scope(), backend.on_device(cohorts[0].device):
            tasks = [
                _tasks(methods[state.slots[c.members[0]].group], c, params, grads) for c in cohorts
            ]
            results = _run_all(backend, advance, tasks, cohorts[0].device)
            total = sum(result.checksum for of_cohort in results for result in of_cohort)
            suspect = not math.isfinite(backend.read(total))
            for cohort, of_cohort in zip(cohorts, results, strict=True):
                if suspect and (fault := _find_fault(backend, cohort, of_cohort)):
                    return Staged(state, {}, fault)
                updates = by_region(backend, cohort.layout, [result.update for result in of_cohort])
                regions.update(
                    pair for pair in zip(cohort.members, updates, strict=True) if pair[1]
                )
                stacks = tuple(result.entries for result in of_cohort)
                advanced.append(cohort._replace(steps=cohort.steps + 1, stacks=stacks))
    next_state = State(state.slots, tuple(advanced), state.loose, state.skipped_steps)
    return Staged(next_state, regions, None)


def _by_device(cohorts: Sequence[Cohort]) -> Iterator[list[Cohort]]:
    while cohorts:
        device = cohorts[0].device
        yield [cohort for cohort in cohorts if cohort.device == device]
        cohorts = [cohort for cohort in cohorts if cohort.device != device]


def _tasks(
    method: Method, cohort: Cohort, params: Sequence[Array], grads: Sequence[Array]
) -> list[_Task]:
    params, grads = ([of[member] for member in cohort.members] for of in (params, grads))
    return [
        _Task(method, cohort.layout, stack, entries, cohort.steps + 1, params, grads)
        for stack, entries in zip(cohort.layout.stacks, cohort.stacks, strict=True)
    ]


def _run_all(
    backend: Backend, advance: Advance, tasks: list[list[_Task]], device: object
) -> list[list[_Result]]:
    """The tasks of all cohorts go to the backend at once, so that it can keep its threads busy."""

    def run(task: _Task) -> _Result:
        method, layout, stack, old, k, params, grads = task
        dtype = getattr(backend.xp, method.state_dtype)
        grad = gather(backend, layout, stack, grads, dtype)
        param = gather(backend, layout, stack, params, dtype) if method.needs_params else None
        context = Step(backend, stack.blocks, stack.block, dtype, device, k, grad, param)
        update, entries = advance(method, context, old)
        changed = [array for name, array in entries.items() if array is not old[name]]
        return _Result(update, entries, backend.checksum([update, *changed]))

    flat = [task for of_cohort in tasks for task in of_cohort]
    costs = [t.stack.blocks * flops(t.method, t.stack.block, t.method.refreshes(t.k)) for t in flat]
    results = iter(backend.map(run, flat, costs, device))
    return [[next(results) for _ in of_cohort] for of_cohort in tasks]


def _find_fault(backend: Backend, cohort: Cohort, results: Sequence[_Result]) -> Fault | None:
    """None if only a checksum overflowed."""
    for stack, result in zip(cohort.layout.stacks, results, strict=True):
        for name, array in (result.entries | {"update": result.update}).items():
            parts = backend.split(array, [piece.blocks for piece in stack.pieces])
            for piece, part in zip(stack.pieces, parts, strict=True):
                if not guards.is_finite(backend, part):
                    return Fault(cohort.members[piece.member], name)
    return None

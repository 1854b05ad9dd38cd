"""One step over all parameters, for eager backends. It is all or nothing, and mutates nothing."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shampoo_ref import guards
from shampoo_ref.aliases import Array, Entries
from shampoo_ref.backend import Backend
from shampoo_ref.blocks import assemble, by_region
from shampoo_ref.layout import flops
from shampoo_ref.pipeline import advance_stack
from shampoo_ref.stages import Method
from shampoo_ref.state import Cohort, State, regroup


class Result(NamedTuple):
    update: Array
    entries: Entries
    checksum: Array  # Finite if all of the above is.


class Staged(NamedTuple):
    """A step that is computed but not yet taken. If `error` is set, it must not be."""

    state: State
    regions: dict[int, list[Array]]
    error: guards.NonFiniteError | None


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
) -> tuple[dict[int, Array], State]:
    """From a prepared state: what to add to each parameter that moves, and the next state."""
    with backend.scope():
        staged = stage(backend, methods, state, params, grads)
        if staged.error:
            return {}, refuse(methods, state, staged.error)
        return assemble_updates(backend, state, staged.regions), staged.state


def refuse(methods: Sequence[Method], state: State, error: Exception) -> State:
    if any(method.on_nonfinite == "raise" for method in methods):
        raise error
    return dataclasses.replace(state, skipped_steps=state.skipped_steps + 1)


def assemble_updates(
    backend: Backend, state: State, regions: Mapping[int, Sequence[Array]]
) -> dict[int, Array]:
    return {
        member: assemble(backend.xp, state.slots[member].tiling, rows)
        for member, rows in regions.items()
        if rows
    }


def stage(
    backend: Backend,
    methods: Sequence[Method],
    state: State,
    params: Sequence[Array],
    grads: Sequence[Array | None],
) -> Staged:
    cohorts, regions = [], {}
    for cohorts_on_device in _by_device(state.cohorts):
        results = _advance(backend, methods, state, cohorts_on_device, params, grads)
        checksums = [result.checksum for of_cohort in results for result in of_cohort]
        suspect = checksums and not guards.is_finite(backend, backend.xp.stack(checksums))
        for cohort, of_cohort in zip(cohorts_on_device, results, strict=True):
            if suspect and (found := _find_nonfinite(backend, cohort, of_cohort)):
                member, entry = found
                slot, arrays = state.slots[member], (params[member], grads[member])
                error = guards.nonfinite_error(
                    backend, methods[slot.group], slot.name, *arrays, entry
                )
                return Staged(state, {}, error)
            updates = by_region(backend, cohort.layout, [result.update for result in of_cohort])
            regions.update(zip(cohort.members, updates, strict=True))
            stacks = tuple(result.entries for result in of_cohort)
            cohorts.append(cohort._replace(steps=cohort.steps + 1, stacks=stacks))
    return Staged(
        State(state.slots, tuple(cohorts), state.loose, state.skipped_steps), regions, None
    )


def _by_device(cohorts: Sequence[Cohort]) -> Iterator[list[Cohort]]:
    while cohorts:
        device = cohorts[0].device
        yield [cohort for cohort in cohorts if cohort.device == device]
        cohorts = [cohort for cohort in cohorts if cohort.device != device]


def _advance(
    backend: Backend,
    methods: Sequence[Method],
    state: State,
    cohorts: Sequence[Cohort],
    params: Sequence[Array],
    grads: Sequence[Array],
) -> list[list[Result]]:
    """The result of every stack of every cohort. They all go to the backend at once."""
    tasks: list[tuple[Any, ...]] = []
    costs = []
    for cohort in cohorts:
        method, k = methods[state.slots[cohort.members[0]].group], cohort.steps + 1
        arrays = [[of[member] for member in cohort.members] for of in (params, grads)]
        for stack, entries in zip(cohort.layout.stacks, cohort.stacks, strict=True):
            tasks.append((method, cohort.layout, stack, entries, k, *arrays))
            costs.append(stack.blocks * flops(stack.block, method.refreshes(k)))

    def run(task: tuple[Any, ...]) -> Result:
        update, entries = advance_stack(backend, *task)
        old = task[3]
        checksum = backend.xp.sum(update)
        for name, array in entries.items():
            if array is not old[name]:
                checksum = checksum + backend.xp.sum(array)
        return Result(update, entries, checksum)

    results = iter(backend.map(run, tasks, costs, cohorts[0].device))
    return [[next(results) for _ in cohort.stacks] for cohort in cohorts]


def _find_nonfinite(
    backend: Backend, cohort: Cohort, results: Sequence[Result]
) -> tuple[int, str] | None:
    """A parameter and its first entry that is not finite. None if only a checksum overflowed."""
    for stack, result in zip(cohort.layout.stacks, results, strict=True):
        for name, array in (result.entries | {"update": result.update}).items():
            parts = backend.split(array, [piece.blocks for piece in stack.pieces])
            for piece, part in zip(stack.pieces, parts, strict=True):
                if not guards.is_finite(backend, part):
                    return cohort.members[piece.member], name
    return None

"""From a checkpoint to the state. Options and layouts are compared by their effect."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat
import numpy as np

from shampoo_ref.algorithms.declarations import as_builtin, without
from shampoo_ref.algorithms.method import LAYOUT, Method
from shampoo_ref.backend import Backend, Entries, Shape, dtype_name
from shampoo_ref.runtime import guards
from shampoo_ref.runtime.blocks import retile
from shampoo_ref.runtime.checkpoint import Checkpoint, CheckpointError, SavedParameter, as_json
from shampoo_ref.runtime.layout import Slot, tiling_for
from shampoo_ref.runtime.stages import CARRY
from shampoo_ref.runtime.state import ParameterState, State, may_be_recut, templates
from shampoo_ref.runtime.tiling import Tiling


def restore(
    backend: Backend,
    methods: Sequence[Method],
    slots: Sequence[Slot],
    devices: Sequence[Any],
    checkpoint: Checkpoint,
) -> State:
    """The state that `checkpoint` holds, with each parameter's part on that parameter's device."""
    check_checkpoint(methods, slots, checkpoint)
    state = State(tuple(slots), skipped_steps=checkpoint.skipped_steps)
    for member, slot in enumerate(slots):
        whole = adopt(methods[slot.group], slot, checkpoint.parameters[slot.name])
        if whole is not None:
            state.put(member, take_share(backend, slot, whole, devices[member]))
    return state


def check_checkpoint(methods: Sequence[Method], slots: Sequence[Slot], saved: Checkpoint) -> None:
    check_names([slot.name for slot in slots], saved)
    saved.require_oriented()
    options = {name: x.options | {"shape": x.shape} for name, x in saved.parameters.items()}
    check_grouping(methods, slots, options)


def check_names(names: Sequence[str], checkpoint: Checkpoint) -> None:
    try:
        guards.check_names(names, checkpoint.parameters, "saved states")
    except ValueError as error:
        raise CheckpointError(f"{error}. Checkpoint.renamed maps one name to another") from None


def check_grouping(
    methods: Sequence[Method], slots: Sequence[Slot], saved: Mapping[str, Mapping[str, Any]]
) -> None:
    """Spell out the roles that give each parameter the kind of step that it was saved with."""
    differences = {}
    for slot in slots:
        option = slot.name in saved and _regrouped(methods[slot.group], slot, saved[slot.name])
        if option:
            differences[slot.name] = option
    for name, option in differences.items():
        roles = {n: "embedding" if saved[n].get("diagonal") else "matrix" for n in differences}
        raise CheckpointError(
            f"parameter {name!r} was saved with other options: {option}="
            f"{saved[name].get(option)!r} in the checkpoint. If mixed_groups or mixed made the "
            f"groups, pass it roles={roles}"
        )


def _regrouped(method: Method, slot: Slot, saved: Mapping[str, Any]) -> str | None:
    """The option in which the parameter's role now makes it differ."""
    was_entrywise = method.from_settings(saved).is_entrywise
    if method.is_entrywise != was_entrywise:
        return "diagonal"
    if method.is_entrywise:
        return None
    if method.batch_axes and not saved.get("batch_axes"):
        return "batch_axes"
    was_misfolded = slot.role == "attention" and saved.get("shape") == slot.tiling.shape
    return "merge" if was_misfolded and saved.get("merge") != method.merge else None


def adopt(method: Method, slot: Slot, saved: SavedParameter) -> ParameterState | None:
    """The saved state of all the slot's blocks, checked. None if the parameter never had any."""
    where = f"parameter {slot.name!r}"
    check_algorithm(method, saved.algorithm, where)
    check_shape(slot, saved.shape, may_split=True)
    theirs, regions = saved_settings(method, saved.options), saved.regions
    tiling = saved_tiling(method, slot.name, saved.shape, saved.options)
    recut = not same_blocks(tiling, slot.tiling)
    changed = changed_options(method, slot, theirs)
    if recut and not method.may_recut([region.block for region in tiling.regions]):
        check_shape(slot, saved.shape)
        changed += [name for name in LAYOUT if theirs[name] != getattr(method, name)]
    if changed:
        ours = method.settings()
        differences = (
            f"{name}={as_json(theirs[name])!r} in the checkpoint, {as_json(ours[name])!r} here"
            if name in ours
            else f"{name} is unknown here"
            for name in changed
        )
        raise CheckpointError(f"{where} was saved with other options: {'; '.join(differences)}")
    if not (regions or saved.steps):
        return None
    if recut:  # Entries of another shape can stay only where there is one region.
        others = regions[0] if len(regions) == len(slot.share) == 1 else {}
        names = may_be_recut(method, tiling.regions[0].block, regions[0]) if regions else []
        regions = tuple(others | cut for cut in retile(tiling, slot.tiling, regions, names))
    whole = ParameterState(saved.steps, follow_dtype(slot.whole(), regions))
    check_entries(method, slot.whole(), whole)
    return whole


def saved_settings(method: Method, saved: Mapping[str, Any]) -> dict[str, Any]:
    """An option that the checkpoint lacks is newer than it, so the run had the default."""
    declarations = method.declarations()
    defaults = {name: declarations[name].recorded_default for name in method.settings()}
    return {name: as_builtin(as_json(value)) for name, value in (defaults | dict(saved)).items()}


def saved_tiling(method: Method, name: str, shape: Shape, saved: Mapping[str, Any]) -> Tiling:
    try:
        layout = {option: as_builtin(saved.get(option)) for option in LAYOUT}
        return tiling_for(tuple(shape), layout, method.from_settings(saved).is_entrywise)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the saved layout of parameter {name!r} is wrong: {error}") from None


def same_blocks(one: Tiling, other: Tiling) -> bool:
    return (one.order, one.merged, one.regions) == (other.order, other.merged, other.regions)


def changed_options(method: Method, slot: Slot, theirs: Mapping[str, Any]) -> list[str]:
    """Apart from the layout, the options in which the saved run's steps would differ from ours."""
    ours = saved_settings(method, method.settings())
    changed = {name: None for name in theirs if name not in method.declarations()}
    for block in {region.block for region in slot.tiling.regions}:
        old, new = (method.effective(without(of, *LAYOUT), block) for of in (theirs, ours))
        changed |= {name: None for name in new if name in old and old[name] != new[name]}
    return list(changed)


def follow_dtype(slot: Slot, regions: Sequence[Entries]) -> tuple[Entries, ...]:
    """With a carry just where the parameter has 16 bits now. One that is new is zero."""
    if not slot.narrow:
        return tuple(without(entries, CARRY) for entries in regions)
    followed = []
    for region, held, entries in zip(slot.tiling.regions, slot.share, regions, strict=False):
        if CARRY not in entries:
            like = next(iter(entries.values()), np.empty(0))
            xp, device = array_api_compat.array_namespace(like), array_api_compat.device(like)
            shape = (len(held), *region.block)
            entries = entries | {CARRY: xp.zeros(shape, dtype=xp.float32, device=device)}
        followed.append(entries)
    return tuple(followed)


def check_algorithm(method: Method, algorithm: Any, where: str) -> None:
    if algorithm != type(method).__name__:
        raise CheckpointError(
            f"{where} was saved by {algorithm}, but this optimizer is {type(method).__name__}"
        )


def check_shape(slot: Slot, shape: Sequence[int], may_split: bool = False) -> None:
    """Frameworks differ in whether heads have an axis of their own, which `may_split` allows."""
    ours, theirs = slot.tiling.shape, tuple(shape)
    if ours != theirs and not (may_split and _only_splits(ours, theirs)):
        hint = ". Checkpoint.transposed reorders axes" if sorted(ours) == sorted(theirs) else ""
        raise CheckpointError(
            f"parameter {slot.name!r} has shape {ours}, but its saved state is for shape "
            f"{theirs}{hint}"
        )


def check_entries(method: Method, slot: Slot, saved: ParameterState) -> None:
    """The saved arrays, of any backend, must be the ones that the method would keep."""
    if saved.steps < 0:
        raise CheckpointError(f"parameter {slot.name!r} has a saved step count of {saved.steps}")
    expected = {
        (number, name): f"{array.dtype} {(len(held), *array.shape[1:])}"
        for number, (held, entries) in enumerate(
            zip(slot.share, templates(method, slot), strict=True)
        )
        for name, array in entries.items()
    }
    found = {
        (number, name): f"{dtype_name(array.dtype)} {tuple(array.shape)}"
        for number, entries in enumerate(saved.regions)
        for name, array in entries.items()
    }
    for key in expected | found:
        if expected.get(key) != found.get(key):
            raise CheckpointError(
                f"the saved {key[1]} of parameter {slot.name!r} is {found.get(key, 'missing')}; "
                f"expected {expected.get(key, 'none')}"
            )


def take_share(backend: Backend, slot: Slot, whole: ParameterState, device: Any) -> ParameterState:
    """A copy, on `device`, of the saved blocks that this process holds. All must be finite."""
    regions: tuple[Entries, ...] = tuple({} for _ in slot.share)
    for held, entries, taken in zip(slot.share, whole.regions, regions, strict=True):
        for name, saved in entries.items():
            with backend.on_device(device):
                array = backend.move(saved, device)
                if not guards.is_finite(backend, array):
                    problem = f"the saved {name} of parameter {slot.name!r} has NaN or inf"
                    raise CheckpointError(problem)
                if len(held) < array.shape[0]:
                    array = backend.move(array[held.start : held.stop], device)
            taken[name] = array
    return ParameterState(whole.steps, regions)


def _only_splits(one: Shape, other: Shape) -> bool:
    fewer, more = (
        list(itertools.accumulate(x, operator.mul)) for x in sorted((one, other), key=len)
    )
    return len(fewer) < len(more) and fewer[-1:] == more[-1:] and set(fewer) <= set(more)

"""Turn one run's checkpoint into that of another, with other options or another class."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import array_api_compat
import numpy as np

from shampoo_ref.algorithms.declarations import GRADIENT, GRAM, SQUARES, Entry
from shampoo_ref.algorithms.method import Method, Step
from shampoo_ref.backend import Array, Backend, Entries
from shampoo_ref.runtime import resume
from shampoo_ref.runtime.blocks import retile
from shampoo_ref.runtime.checkpoint import (
    Checkpoint,
    CheckpointError,
    SavedParameter,
)
from shampoo_ref.runtime.layout import Slot, identities, plan
from shampoo_ref.runtime.stages import CARRY, advance, declared_entries
from shampoo_ref.runtime.state import initial_entries, may_be_recut

_SAMPLES = 16
_TELLING = (SQUARES, GRAM, GRADIENT)  # What shows the size of the gradients, the best first.


@dataclasses.dataclass(repr=False)
class Fork:
    """What became of each parameter's entries, by its name. It prints as a table."""

    kept: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    recomputed: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    fresh: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    dropped: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        names = dict.fromkeys(name for fate in vars(self).values() for name in fate)
        return "\n".join(
            f"{name}: "
            + "; ".join(
                f"{fate} {', '.join(of[name])}" for fate, of in vars(self).items() if name in of
            )
            for name in names
        )


def fork(
    methods: Sequence[Method], slots: Sequence[Slot], saved: Checkpoint, one_count: bool = False
) -> tuple[Checkpoint, Fork]:
    """A checkpoint that these methods load strictly, and the report.

    A new parameter starts at its own first step, unless all must share `one_count`, as in JAX.
    """
    saved.require_oriented()
    if not {slot.name for slot in slots} & saved.parameters.keys():
        resume.check_names([slot.name for slot in slots], saved)
    report, parameters = Fork(), {}
    newcomer = _Past(0, 0.0)
    if one_count and {slot.name for slot in slots} - saved.parameters.keys():
        # The largest gradients of the others err towards short steps.
        sizes = [_gradient_rms(_saved_method(methods[0], x), x) for x in saved.parameters.values()]
        newcomer = _Past(max(each.steps for each in saved.parameters.values()), max(sizes))
    for slot in (slot.whole() for slot in slots):
        method, old = methods[slot.group], saved.parameters.get(slot.name)
        regions, fates = _fork_parameter(method, slot, old, newcomer)
        steps = newcomer.steps if old is None else old.steps
        if (
            old
            and fates.get("fresh")
            and not (one_count or fates["kept"] or _shows_size(method, old))
        ):
            # With nothing to go by, it is safe only from its own first step.
            steps, regions = 0, _fork_parameter(method, slot, None, newcomer)[0]
        parameters[slot.name] = SavedParameter.of(method, slot, steps, regions)
        for fate, names in fates.items():
            if names:
                getattr(report, fate)[slot.name] = names
    for name in saved.parameters.keys() - parameters.keys():
        report.dropped[name] = _names(saved.parameters[name].regions)
    return Checkpoint(parameters, saved.skipped_steps), report


class _Past(NamedTuple):
    """What a statistic that starts afresh pretends to have seen."""

    steps: int
    gradient_rms: float


def _fork_parameter(
    method: Method, slot: Slot, old: SavedParameter | None, newcomer: _Past
) -> tuple[Sequence[Entries], dict[str, list[str]]]:
    carried: Sequence[Entries] = ()
    past = newcomer
    if old is not None:
        with contextlib.suppress(CheckpointError):
            whole = resume.adopt(method, slot, old)
            return (whole.regions, {"kept": _names(whole.regions)}) if whole else ((), {})
        theirs = _saved_method(method, old)
        past = _Past(old.steps, _gradient_rms(theirs, old))
        carried = _same_meaning(method, theirs, slot, old) if old.regions else ()
    regions = []
    fates: dict[str, dict[str, None]] = {"kept": {}, "recomputed": {}}
    for number, region in enumerate(slot.tiling.regions):
        new = initial_entries(_host(), method, region.blocks, region.block, slot.narrow, "cpu")
        same = {
            name: array.astype(new[name].dtype)
            for name, array in (carried[number] if carried else {}).items()
            if name in new
            and (array.shape, array.dtype.kind) == (new[name].shape, new[name].dtype.kind)
        }
        declared = declared_entries(method, region.block)
        derived = [name for name in new if name in declared and declared[name].kind == "derived"]
        with _host().scope():
            step = _step_of(method, slot, number, max(past.steps, 1))
            regions.append(_complete(method, step, new, same, derived, past))
        fates["kept"] |= dict.fromkeys(same)
        fates["recomputed"] |= dict.fromkeys(derived)
    names = _names(regions)
    return regions, {
        "kept": list(fates["kept"]),
        "recomputed": list(fates["recomputed"]),
        "fresh": [name for name in names if name not in fates["kept"] | fates["recomputed"]],
        "dropped": [name for name in _names(old.regions if old else ()) if name not in names],
    }


def _saved_method(ours: Method, old: SavedParameter) -> Method:
    """A class that is not defined here is taken for ours. So are the options that are not saved."""
    is_ours = old.algorithm == type(ours).__name__
    method_class = type(ours) if is_ours else Method.find(old.algorithm) or type(ours)
    declarations = ours.declarations()
    unsaved = {name: x for name, x in ours.values().items() if not declarations[name].saved}
    theirs = method_class.declarations()
    usable = {n: x for n, x in unsaved.items() if n in theirs and theirs[n].rule.accepts(x)}
    return method_class.from_settings(usable | old.options)


def _same_meaning(
    ours: Method, theirs: Method, slot: Slot, old: SavedParameter
) -> Sequence[Entries]:
    """The saved entries that would mean the same in this slot, in its layout."""
    resume.check_shape(slot, old.shape, may_split=True)
    tiling = resume.saved_tiling(theirs, slot.name, old.shape, old.options)
    is_recut = not resume.same_blocks(tiling, slot.tiling)
    are_kin = isinstance(ours, type(theirs)) or isinstance(theirs, type(ours))
    regions: list[Entries] = []
    for number, (region, entries) in enumerate(zip(tiling.regions, old.regions, strict=False)):
        block = slot.tiling.regions[0 if is_recut else number].block
        before, after = declared_entries(theirs, region.block), declared_entries(ours, block)
        regions.append({})
        for name, array in entries.items():
            gain = _gain(before.get(name), after.get(name), old.steps, are_kin)
            if gain is not None:
                regions[-1][name] = array if gain == 1 else gain * array
    if not is_recut:
        return regions
    names = may_be_recut(theirs, tiling.regions[0].block, regions[0])
    return retile(tiling, slot.tiling, regions, names)


def _gain(before: Entry | None, after: Entry | None, steps: int, are_kin: bool) -> float | None:
    """What a saved entry is multiplied by to serve as ours, or None if it cannot."""
    if after and after.kind == "derived":
        return None
    if before is None or after is None:  # Nothing is known against one that is not declared.
        known = before or after
        is_plain = known is None or (known.axis is None and not known.rotated)
        return 1 if is_plain or are_kin else None
    if before._replace(decay=None) != after._replace(decay=None):
        return None
    if before.decay == after.decay or steps == 0:
        return 1
    return after.weight(steps) / before.weight(steps)  # As if it had always had our decay.


def _shows_size(ours: Method, old: SavedParameter) -> bool:
    return _gradient_rms(_saved_method(ours, old), old) > 0


def _gradient_rms(theirs: Method, old: SavedParameter) -> float:
    """Roughly the size of the saved run's gradients, from the statistic that shows it best."""
    tiling = resume.saved_tiling(theirs, "", old.shape, old.options)
    total = 0.0
    for region, entries in zip(tiling.regions, old.regions, strict=False):
        # If an undeclared factor is really a sum, this errs towards short steps.
        factors = dict.fromkeys(theirs.factors(region.block, entries), Entry("average", GRAM, 0, 0))
        declared = factors | declared_entries(theirs, region.block)
        known = [name for name in entries if name in declared and declared[name].of in _TELLING]
        if known and old.steps:
            best = min(known, key=lambda name: _TELLING.index(declared[name].of))
            total += _sum_of_squares(declared[best], entries[best].astype(float), old.steps)
    return math.sqrt(total / max(math.prod(old.shape), 1))


def _sum_of_squares(entry: Entry, array: Array, steps: int) -> float:
    """That of one gradient's entries."""
    if entry.of == GRADIENT:  # As if it were all noise, which errs towards short steps.
        share = steps
        if entry.kind == "average":
            share = (1 - entry.decay) / (1 + entry.decay) * entry.weight(2 * steps)
        return float((array**2).sum() / share)
    is_matrix = entry.axis is not None and array.ndim == 3
    return float((np.linalg.diagonal(array) if is_matrix else array).sum() / entry.weight(steps))


def _complete(
    method: Method, step: Step, new: Entries, same: Entries, derived: list[str], past: _Past
) -> Entries:
    """Statistics that start afresh see the kept momentum, and noise as large as the gradients.

    From zero, and with no bias correction left at a late step, they would give huge steps.
    """
    declared, stages = declared_entries(method, step.shape), method.delegate(step.shape)
    momenta = [name for name in new if name in declared and declared[name].of == GRADIENT]
    fixed = {name: new[name] for name in [*momenta, CARRY] if name in new} | same
    fresh = [name for name in new if name not in fixed and name not in derived]
    entries, rng = new | same, np.random.default_rng(0)
    means = [same[name] for name in momenta if name in same and declared[name].kind == "average"]

    def seed(names: list[str], run_stages: Callable[[Entries], Entries]) -> list[str]:
        """Seed those of these entries that the stages set, and return the others."""
        seen = dict(entries)
        was_set: set[str] = set()
        for _ in range(_SAMPLES if names and past.gradient_rms else 1):
            noise = past.gradient_rms * rng.choice([-1.0, 1.0], step.param.shape)
            step.grad = (noise + means[0] if means else noise).astype(step.dtype)
            result = run_stages(seen)
            was_set |= {name for name in names if name in result and result[name] is not seen[name]}
            seen |= {name: x for name, x in result.items() if name in names or name not in new}
        entries.update({name: x for name, x in seen.items() if name not in new})
        for name in was_set:
            if past.gradient_rms and np.isfinite(seen[name]).all():
                entries[name] = _as_of_all_steps(declared.get(name), new[name], seen[name], step.k)
        return [name for name in names if name not in was_set]

    if not (fresh or derived):
        return entries
    unset = seed(fresh, lambda state: stages.statistics(step, state))
    # An entry that is not declared is derived if `roots` sets it.
    undeclared = [name for name in unset if name not in declared]
    wanted = derived + undeclared if past.gradient_rms else derived
    if wanted and past.steps:
        entries |= {name: x for name, x in stages.derive(step, entries).items() if name in wanted}
    late = [name for name in unset if name in declared and declared[name].kind != "basis"]
    if late:  # A later stage accumulates these.
        seed(late, lambda state: advance(method, step, {name: state[name] for name in new})[1])
    return {name: entries[name] for name in new}


def _as_of_all_steps(entry: Entry | None, start: Array, seeded: Array, steps: int) -> Array:
    """From what a statistic is after the samples, to what it would be after all the steps."""
    if entry is None or entry.kind == "basis":
        return seeded
    left = start if entry.kind == "sum" else start * entry.decay**_SAMPLES
    gain = entry.weight(steps) / entry.weight(_SAMPLES)
    return (left + gain * (seeded - left)).astype(start.dtype)


def _step_of(method: Method, slot: Slot, number: int, k: int) -> Step:
    (stack,) = plan({0: slot.only(number)})
    step = Step(_host(), stack.blocks, stack.block, np.dtype(method.state_dtype), "cpu", k)
    step.identities = lambda: identities([slot], stack)
    step.param = step.zeros(*step.shape)
    step.extras = {  # They are not known, so an entry that depends on them is not seeded.
        name: np.full(step.param.shape if kind == "array" else (), np.nan, step.dtype)
        for name, kind in method.extras.items()
    }
    return step


def _names(regions: Sequence[Entries]) -> list[str]:
    return list(dict.fromkeys(name for entries in regions for name in entries))


@functools.cache
def _host() -> Backend:
    """Built on first use, since its namespace is slow to import."""
    return Backend(array_api_compat.array_namespace(np.empty(0)))

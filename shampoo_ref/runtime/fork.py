"""Turn one run's checkpoint into that of another, with other options or another class."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import array_api_compat
import numpy as np

from shampoo_ref import methods as built_in
from shampoo_ref.algorithms.method import Method
from shampoo_ref.algorithms.step import Step
from shampoo_ref.backend import Backend, Entries
from shampoo_ref.linalg.factors import block_norms
from shampoo_ref.runtime import resume
from shampoo_ref.runtime.blocks import retile
from shampoo_ref.runtime.checkpoint import (
    Checkpoint,
    CheckpointError,
    SavedParameter,
    recorded_options,
)
from shampoo_ref.runtime.layout import Slot, identities, plan
from shampoo_ref.runtime.state import initial_entries, templates

_ROOT = re.compile(r"root\d*|refresh_norm")
_SAMPLES = 16
_FAMILIES = (*built_in.__all__, "AveragedShampoo")
_FACTORS = {"Shampoo": "sums", "KLShampoo": "whitened", "FullMatrixAdaGrad": "flattened"}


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
    methods: Sequence[Method], slots: Sequence[Slot], saved: Checkpoint
) -> tuple[Checkpoint, Fork]:
    """A checkpoint that these methods load strictly, and the report."""
    saved.require_oriented()
    if not {slot.name for slot in slots} & saved.parameters.keys():
        resume.check_names([slot.name for slot in slots], saved)
    report, parameters = Fork(), {}
    steps = max(each.steps for each in saved.parameters.values())
    for slot in (slot.whole() for slot in slots):
        method, old = methods[slot.group], saved.parameters.get(slot.name)
        regions, fates = _fork_parameter(method, slot, old)
        # A new parameter joins at the run's step, since JAX has one count for all.
        taken = steps if old is None else old.steps
        parameters[slot.name] = SavedParameter(
            type(method).__name__, recorded_options(method), slot.tiling.shape, taken, regions
        )
        for fate, names in fates.items():
            getattr(report, fate).update({slot.name: names} if names else {})
    for name in saved.parameters.keys() - parameters.keys():
        report.dropped[name] = _names(saved.parameters[name].regions)
    return Checkpoint(parameters, saved.skipped_steps), report


def _fork_parameter(
    method: Method, slot: Slot, old: SavedParameter | None
) -> tuple[tuple[Entries, ...], dict[str, list[str]]]:
    if old is not None:
        with contextlib.suppress(CheckpointError):
            whole = resume.adopt(method, slot, old)
            return (whole.regions, {"kept": _names(whole.regions)}) if whole else ((), {})
    regions = []
    kept: dict[str, None] = {}
    recomputed: dict[str, None] = {}
    carried: Sequence[Entries] = ()
    spread = 0.0
    if old and old.regions:
        carried, spread = _same_meaning(method, slot, old), _gradient_rms(method, old)
    for number, region in enumerate(slot.tiling.regions):
        new = initial_entries(_host(), method, region.blocks, region.block, slot.narrow, "cpu")
        same = {
            name: array.astype(new[name].dtype)
            for name, array in (carried[number] if carried else {}).items()
            if name in new
            and (array.shape, array.dtype.kind) == (new[name].shape, new[name].dtype.kind)
        }
        with _host().scope():
            step = _step_of(method, slot, number, max(old.steps if old else 0, 1))
            regions.append(_complete(method.delegate(region.block), step, new, same, spread))
        kept |= dict.fromkeys(same)
        recomputed |= dict.fromkeys(filter(_ROOT.fullmatch, new))
    return tuple(regions), {
        "kept": list(kept),
        "recomputed": list(recomputed),
        "fresh": [name for name in _names(regions) if name not in kept | recomputed],
        "dropped": [n for n in _names(old.regions if old else ()) if n not in _names(regions)],
    }


def _same_meaning(method: Method, slot: Slot, old: SavedParameter) -> Sequence[Entries]:
    """The saved entries that would mean the same in this slot, in its layout."""
    resume.check_shape(slot, old.shape, may_split=True)
    ours = _family(type(method)), method.settings(), _names(templates(method, slot))
    theirs = _saved_family(method, old), old.options, _names(old.regions)
    regions = [
        {
            n: x
            for n, x in entries.items()
            if _meaning(n, *theirs) == _meaning(n, *ours) and not _ROOT.fullmatch(n)
        }
        for entries in old.regions
    ]
    tiling = resume.saved_tiling(slot.name, old.shape, old.options)
    if resume.same_blocks(tiling, slot.tiling):
        return regions
    # Only what is kept entry by entry can be cut in another way.
    plain = [
        {n: x for n, x in of.items() if _meaning(n, *theirs) in ("plain", "sums")} for of in regions
    ]
    return retile(tiling, slot.tiling, plain)


def _meaning(entry: str, family: str, options: Mapping[str, Any], entries: list[str]) -> Any:
    if entry in ("momentum", "squares") and family == "SOAP":
        return sorted(name for name in entries if name.startswith("basis")) or "plain"
    if entry == "squares" and options.get("graft") == "adagrad" and not options.get("diagonal"):
        return "sums"
    if entry.startswith("factor"):
        return _FACTORS.get(family, "averages")
    if entry in ("momentum", "squares", "carry"):
        return "plain"
    return family.replace("Averaged", "AdamW")


def _gradient_rms(method: Method, old: SavedParameter) -> float:
    """Roughly the size of the saved run's gradients, from any statistic that shows it."""
    theta, beta = getattr(method, "betas", (0.95, 0.95))
    about = _saved_family(method, old), old.options, _names(old.regions)
    for name in ("squares", "factor0", "factor1", "factor", "momentum"):
        arrays = [entries[name].astype(float) for entries in old.regions if name in entries]
        if arrays and (meaning := _meaning(name, *about)) != "whitened":
            if name == "momentum":  # As if it were all noise, which errs towards short steps.
                arrays = [array**2 * (1 + theta) / (1 - theta) for array in arrays]
            elif name != "squares":
                arrays = [np.linalg.diagonal(x) if x.ndim == 3 else x for x in arrays]
            weight = old.steps if meaning in ("sums", "flattened") else 1 - beta**old.steps
            weight = 1 - theta ** (2 * old.steps) if name == "momentum" else weight
            return math.sqrt(sum(x.sum() for x in arrays) / math.prod(old.shape) / (weight or 1))
    return 0.0


def _complete(method: Method, step: Step, new: Entries, same: Entries, spread: float) -> Entries:
    """Statistics that start afresh see the kept momentum, and noise as large as the gradients.

    From zero, and with no bias correction left at a late step, they would give huge steps.
    """
    decay = getattr(method, "betas", (None, None))[1]
    full, seeded = (1 - decay**step.k, 1 - decay**_SAMPLES) if decay else (step.k, _SAMPLES)
    step.param, entries = step.zeros(*step.shape), new | same
    fixed = same | {name: new[name] for name in new.keys() - same.keys() if name == "momentum"}
    rng, mean = np.random.default_rng(0), same.get("momentum", 0)
    for _ in range(_SAMPLES):
        sample = mean + spread * rng.standard_normal(step.param.shape)
        step.grad = (sample * math.sqrt(full / seeded)).astype(step.dtype)
        entries |= method.statistics(step, entries) | fixed
        if not spread or all(_ROOT.fullmatch(name) for name in new.keys() - fixed.keys()):
            break
    if roots := list(filter(_ROOT.fullmatch, new)):
        entries |= {name: x for name, x in method.roots(step, entries).items() if name in roots}
    if "refresh_norm" in roots:
        signal = {"signal": entries["momentum"]} if "momentum" in entries else {}
        direction = method.direction(step, entries | signal)["direction"]
        entries["refresh_norm"] = block_norms(_host(), direction)
    return {name: entries[name] for name in new}


def _saved_family(method: Method, old: SavedParameter) -> str:
    """A class that is not defined here is taken for one like ours."""
    classes = [found for found in _subclasses(Method) if found.__name__ == old.algorithm]
    return _family(classes[-1] if classes else type(method))


def _step_of(method: Method, slot: Slot, number: int, k: int) -> Step:
    (stack,) = plan({0: slot.only(number)})
    step = Step(_host(), stack.blocks, stack.block, np.dtype(method.state_dtype), "cpu", k)
    step.identities = lambda: identities([slot], stack)
    return step


def _family(method_class: type[Method]) -> str:
    names = [base.__name__ for base in method_class.__mro__]
    return next((name for name in names if name in _FAMILIES), "")


def _subclasses(base: type[Method]) -> list[type[Method]]:
    return [found for child in base.__subclasses__() for found in (child, *_subclasses(child))]


def _names(regions: Sequence[Entries]) -> list[str]:
    return list(dict.fromkeys(name for entries in regions for name in entries))


@functools.cache
def _host() -> Backend:
    """Built on first use, since its namespace is slow to import."""
    return Backend(array_api_compat.array_namespace(np.empty(0)))

"""A description, and the findings that led to it, in plain sentences."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from shampoo_ref.conformance.conventions import CONVENTIONS, meaning
from shampoo_ref.conformance.family import family_for, load_family
from shampoo_ref.conformance.identify.boxes import shape_text
from shampoo_ref.conformance.identify.confirmation import SCALES
from shampoo_ref.conformance.identify.fitting import has_not_started
from shampoo_ref.conformance.identify.guesses import NO_EPS
from shampoo_ref.conformance.identify.investigation import Findings
from shampoo_ref.conformance.identify.structure import LATEST, NEVER
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.ports.plain import PlainPort

_TITLES = {
    "adamw_shampoo": "AdamW-style Shampoo",
    "shampoo": "Shampoo",
    "full_matrix_adagrad": "full-matrix AdaGrad",
    "soap": "SOAP",
    "kl_shampoo": "KL-Shampoo",
    "muon": "Muon",
}


def report(findings: Findings) -> str:
    parts = _match(findings) if findings.matches else _miss(findings)
    return "\n".join(
        textwrap.fill(part, 100, subsequent_indent="  " if part[0] in "- " else "")
        for part in parts
    )


def title(description: Description) -> str:
    return "AdamW" if description.options.get("diagonal") else _TITLES[description.algorithm]


def call(description: Description) -> str:
    """In the core's names."""
    options = ", ".join(f"{name}={spelled(value)}" for name, value in description.options.items())
    return f"{description.algorithm}({options})"


def spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(spelled, value))}{',' if len(value) == 1 else ''})"
    return repr(value)


def convention_text(name: str, value: Any) -> str:
    return name if value is True else f"{name}={spelled(value)}"


def differences(description: Description) -> Iterator[str]:
    """One line for each convention and each mistake."""
    for name, value in description.conventions.items():
        yield f"- {convention_text(name, value)}: {meaning(CONVENTIONS[name])}."
    for port in _mistakes(description):
        yield f"- The mistake {port.__name__}: {meaning(port)}"


def contrasts(found: Description, wanted: Description) -> Iterator[str]:
    """One line for each way in which one description differs from another."""
    if found.algorithm != wanted.algorithm:
        yield f"- It is {title(found)}, and not {title(wanted)}."
    ours: Any
    theirs: Any
    for name in found.options | wanted.options:
        ours, theirs = _value(found, name), _value(wanted, name)
        if not _is_same(ours, theirs):
            yield f"- {name} is {spelled(ours)}, and not {spelled(theirs)}."
    for name in found.conventions | wanted.conventions:
        ours, theirs = (each.conventions.get(name) for each in (found, wanted))
        if not _is_same(ours, theirs):
            if theirs is None or ours is None:
                text = convention_text(name, theirs if ours is None else ours)
                text = f"It {'lacks' if ours is None else 'has'} {text}"
            else:
                text = f"{name} is {spelled(ours)}, and not {spelled(theirs)}"
            yield f"- {text}: {meaning(CONVENTIONS[name])}."
    if found.precision != wanted.precision:
        yield f"- It iterates in {found.precision}, and not in {wanted.precision}."
    for verb, one, other in (("has", found, wanted), ("lacks", wanted, found)):
        for port in _mistakes(one):
            if port.__name__ not in other.mistakes:
                yield f"- It {verb} the mistake {port.__name__}: {meaning(port)}"


def _value(description: Description, name: str) -> Any:
    declared = METHODS[description.algorithm].declarations().get(name)
    default = declared.recorded_default if declared else None
    return description.options.get(name, list(default) if isinstance(default, tuple) else default)


def _mistakes(description: Description) -> list[type[PlainPort]]:
    known = load_family(family_for(description.algorithm, description.options)).mistakes
    return [port for port in known if port.__name__ in description.mistakes]


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5)
    return bool(one == other)


def _match(findings: Findings) -> Iterator[str]:
    description = findings.description
    precision = (
        "" if description.precision == "float32" else f", iterated in {description.precision}"
    )
    yield f"It matches {title(description)}{precision}. Our equivalent call is"
    yield f"  {call(description)}"
    listed = list(differences(description))
    yield "It differs from that in these ways:" if listed else "No difference from that was found."
    yield from listed
    yield from _reach(findings)
    untold = list(_untold(findings))
    if untold:
        yield "The probes could not tell these apart:"
        yield from (f"- {each}" for each in untold)


def _miss(findings: Findings) -> Iterator[str]:
    description, parting = findings.description, findings.parting
    if has_not_started(description.options) and not parting:
        yield (
            f"No description matches. It mixes no entries of a matrix in {LATEST + 1} steps, so "
            "it is none of these algorithms, or it starts later. So far it takes the steps of the "
            "grafted method in"
        )
    else:
        yield f"No description matches. The nearest is {title(description)}, as"
    yield f"  {call(description)}"
    if listed := list(differences(description)):
        yield "with these differences:"
        yield from listed
    if findings.is_random:
        yield "It gives other outputs each time that it gets the same gradients."
    if parting:
        by = f"by {parting.error:.2g} of the update" if math.isfinite(parting.error) else "in a NaN"
        yield (
            f"They part at step {parting.step} of the shape {shape_text(parting.shape)}, {by}, on "
            f"gradients with entries up to {parting.scale:.0e}."
        )
    elif findings.refusal:
        yield f"It could not be confirmed, since it fails {findings.refusal}"
    elif findings.hidden:
        yield "It could not be confirmed, since rounding decides nearly all of its steps."
    elif not has_not_started(description.options):
        yield "It could not be confirmed, since each set of fresh probes called for another change."


def _reach(findings: Findings) -> Iterator[str]:
    reach = findings.description.reach
    shapes = _joined([shape_text(shape) for shape in reach.shapes], "and")
    *longest, (_, others) = findings.longest_runs
    runs = ", ".join(f"{steps} steps on {shape_text(shape)}" for shape, steps in longest)
    yield (
        f"Fresh probes agree, typically to within {reach.tolerance:g} of the update, on the shapes "
        f"{shapes}. They took {runs}, and up to {others} on the others. Each had one parameter, "
        f"and gradients whose typical entries lay between {SCALES[0]:g} and {SCALES[1]:g}."
    )
    for verb in dict.fromkeys(findings.uncovered.values()):
        kinds = [kind for kind, treated in findings.uncovered.items() if treated == verb]
        yield f"It {verb} {_joined(kinds, 'and')}, so the description does not cover those."
    unseen = [each.shape for each in findings.hidden if each.shape not in reach.shapes]
    if unseen:
        names = _joined([shape_text(shape) for shape in dict.fromkeys(unseen)], "and")
        yield f"Rounding decides its steps on {names}, so those could not be judged."
    partly = [each for each in findings.hidden if each.shape in reach.shapes]
    if sum(each.steps[0] == 1 for each in partly) > len(reach.shapes) / 2:
        yield "Rounding decides its first step on dense gradients, so that could not be judged."


def _untold(findings: Findings) -> Iterator[str]:
    description, structure = findings.description, findings.structure
    options: dict[str, Any] = description.options
    conventions = description.conventions
    if options.get("weight_decay") and not conventions.keys() & {
        "coupled_decay",
        "decay_in_momentum",
    }:
        yield "Decay after the step looks like ordinary decay with a slightly smaller lr."
    if "momentum_after" in conventions:
        yield "A momentum that is a sum looks like an average with a larger lr."
    if conventions.keys() & {"norm_eps_added", "norm_eps_clamped"}:
        yield "A momentum that is a sum looks like an average with a smaller ε in the norm."
    if "graft" in options:
        yield "A graft_gain looks like another lr."
    if "coefficients" in options and "norm_safety_factor" not in conventions:
        yield "A safety factor in the norm looks like other coefficients, with another lr."
    if description.algorithm == "muon" and options.get("scale") == "adamw":
        yield "Another multiple of √max(m, n) than 0.2 looks like another lr."
    for name in ("eps", "graft_eps"):
        if options.get(name) == NO_EPS:
            yield f"No {name} showed on gradients down to 1e-12, so {NO_EPS:g} stands for none."
    if structure.mixes and structure.every == NEVER:
        yield f"No refresh came within {LATEST} steps, so {NEVER} stands for any longer interval."
    if structure.unprobed:
        low, high = structure.unprobed
        yield f"It merges matrices of {low} entries and not of {high}. Those between were not run."
    longest = max(max(shape) for shape in description.reach.shapes)
    if structure.mixes and not options.keys() & {"block_size", "max_dim"}:
        yield f"A block_size or max_dim of {longest} or more looks like none."


def _joined(items: Sequence[str], word: str) -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else items[0]

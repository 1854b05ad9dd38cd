"""A port's claims: whether they mean anything, and whether the cases that ran have tested them."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.conformance.checking.compare import expected_outputs, worst_error
from shampoo_ref.conformance.checking.results import Coverage, Extent
from shampoo_ref.conformance.checking.suspects import Cause, answer, without
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.conventions import require_valid
from shampoo_ref.conformance.generation.levels import UNGENERATED, only_refuses, words_of
from shampoo_ref.conformance.model import DEFAULT_FEATURES
from shampoo_ref.conformance.port import EXACT, PER_AXIS, Capabilities, PortError, claim_for
from shampoo_ref.conformance.ports.backends.base import METHODS, PRIMITIVES


def refuse_unknown(claims: Capabilities) -> None:
    """An option of another algorithm is only untested, since ports often share one list."""
    declared = {
        n: found for method in METHODS.values() for n, found in method.declarations().items()
    }
    for algorithm, options in claims.algorithms.items():
        _require("algorithm", algorithm, [*METHODS, *PRIMITIVES])
        for claim in options or ():
            name, has_value, value = claim.partition("=")
            _require("option", name, [*declared, PER_AXIS, "axis", "keep", "weight", "exponent"])
            if has_value and name in declared and not _is_number(value):
                _require("value", claim, [f"{name}={word}" for word in words_of(declared[name])])
    if claims.protocol == 1 and (named := set(claims.features) - set(DEFAULT_FEATURES)):
        raise PortError(f"it claims the feature {min(named)!r}, which needs protocol 2")
    try:
        require_valid(claims.conventions)
    except ValueError as error:
        raise PortError(f"it claims {error}") from None
    fixed = claims.conventions.get("fixed")
    for name, kept in fixed.items() if isinstance(fixed, dict) else ():
        _require("fixed option", name, list(declared))
        owners = [method for method in METHODS.values() if name in method.declarations()]
        if not any(method.declarations()[name].rule.accepts(as_builtin(kept)) for method in owners):
            raise PortError(f"it claims that {name} is fixed at {kept!r}, which is no value of it")


def coverage(claims: Capabilities, trials: Sequence[Trial]) -> tuple[list[Coverage], list[str]]:
    """What was tested of each claimed algorithm, and every claim that was not."""
    ran = sorted(
        (trial for trial in trials if trial.result.verdict != "not covered"), key=lambda t: t.cost
    )
    found, untested = [], []
    for algorithm in claims.algorithms:
        its = [trial for trial in ran if trial.result.algorithm == algorithm]
        decided = {
            claim: _decides(claim, its, claims) for claim in _option_claims(claims, algorithm)
        }
        tested = [claim for claim in decided if decided[claim]]
        found.append(Coverage(algorithm, len(its), tested, extent(its)))
        untested += [f"{algorithm}: {c}" for c in decided if not decided[c]] if its else [algorithm]
    cases = [trial.vector.case for trial in ran]
    seen: dict[str, tuple[Iterable[str], set[str]]] = {
        "profile": (claims.profiles, {trial.result.profile for trial in ran}),
        "tier": (claims.tiers, {case.tier for case in cases}),
        "rule": (claims.rules, {rule for trial in ran for rule in trial.vector.rules}),
        "convention": (claims.conventions, {name for t in ran for name in t.vector.conventions}),
        "feature": (
            claims.features * (claims.protocol > 1),
            {f for c in cases for f in c.features()},
        ),
    }
    for kind, (claimed, met) in seen.items():
        untested += [f"{kind} {name}" for name in claimed if name not in met]
    return found, untested


def extent(trials: Sequence[Trial]) -> Extent | None:
    if not (compared := [trial for trial in trials if trial.outputs is not None]):
        return None
    return Extent(
        side=max(trial.size for trial in compared),
        entries=max(trial.entries for trial in compared),
        steps=max(trial.steps for trial in compared),
        parameters=max(len(trial.vector.case.tracks()) for trial in compared),
    )


def _option_claims(claims: Capabilities, algorithm: str) -> Iterator[str]:
    """Each claimed option, or each of its values where they are words."""
    if algorithm not in METHODS:
        return
    declared, claimed = METHODS[algorithm].declarations(), claims.algorithms[algorithm]
    if claimed is None:
        claimed = [n for n in declared if n not in UNGENERATED and not only_refuses(algorithm, n)]
        claimed += [EXACT] * ("iterations" in declared)
    for claim in claimed:
        words = words_of(declared[claim]) if claim in declared else []
        words = [w for w in words if isinstance(w, str) and w != declared[claim].default]
        words = [word for word in words if claim_for(claim, word) == claim]
        takes_more = not words or declared[claim].rule.accepts(3)
        yield from [claim] * takes_more + [f"{claim}={word}" for word in words]


def _decides(claim: str, trials: Sequence[Trial], claims: Capabilities) -> bool:
    """Whether a port that ignored the option would fail one of these."""
    claimed, has_value, value = claim.partition("=")
    for trial in trials:
        case = trial.vector.case
        name = next((n for n, x in case.options.items() if claim_for(n, x) in (claim, claimed)), "")
        if not name or (has_value and str(case.options[name]) != value):
            continue
        if trial.outputs is None or trial.is_wrong:
            return True
        try:
            ignoring = answer([Cause("", "", options=without(case.algorithm, name))], trial, claims)
        except LookupError:
            continue
        if (
            not ignoring
            or worst_error(ignoring, expected_outputs(trial.vector)) > trial.result.tolerance
        ):
            return True
    return False


def _require(kind: str, name: str, known: Any) -> None:
    if name not in known:
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else f"There are: {', '.join(known) or 'none'}"
        raise PortError(f"it claims the unknown {kind} {name!r}. {hint}")


def _is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdigit()

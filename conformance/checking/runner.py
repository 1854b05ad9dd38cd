"""Run cases through a port, and reach a verdict."""

import contextlib
import difflib
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from msgspec.structs import replace

from shampoo_ref.algorithms.declarations import as_builtin
from shampoo_ref.conformance.checking.diagnosis import diagnose, diagnose_unlike
from shampoo_ref.conformance.checking.results import (
    Coverage,
    Extent,
    PortReport,
    expected_outputs,
    worst_error,
)
from shampoo_ref.conformance.checking.suspects import Cause, answer, without
from shampoo_ref.conformance.checking.trial import Trial, describe, try_case
from shampoo_ref.conformance.conventions import require_valid
from shampoo_ref.conformance.generation.design import UNGENERATED, only_refuses, words_of
from shampoo_ref.conformance.generation.suite import Entry, entries
from shampoo_ref.conformance.model import ALL_PROFILES, DEFAULT_FEATURES, FEATURES, Profile, Vector
from shampoo_ref.conformance.port import (
    EXACT,
    PER_AXIS,
    Capabilities,
    Port,
    PortError,
    Unavailable,
    claim_for,
)
from shampoo_ref.conformance.ports.backends.base import METHODS, PRIMITIVES


def check_port(
    port: Port,
    vectors: Sequence[Vector] | None = None,
    profiles: Sequence[Profile] = ALL_PROFILES,
    *,
    patterns: Sequence[str] = ("*",),
    thorough: bool = False,
    more: Callable[[Port, PortReport], Iterable[Trial]] | None = None,
    name: str = "port",
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> PortReport:
    """Check each vector in each of its profiles: by default, the stored and the generated ones.

    `patterns` choose by id. `more` goes on with a port that has passed, and gets its report so far.
    `name` stands in if the port cannot give its own. `track` wraps the work, to show progress.
    """
    try:
        claims = port.capabilities()
        refuse_unknown(claims)
    except Unavailable as reason:
        return PortReport(name=name, verdict="not run", message=str(reason))
    except Exception as error:
        return PortReport(name=name, verdict="failed", message=describe(error))

    work = [
        entry
        for entry in entries(claims, vectors, thorough)
        if entry.profile in profiles and any(fnmatch.fnmatch(entry.id, each) for each in patterns)
    ]
    trials, message = [], ""
    with _scheduled(port, work) as jobs:
        for asked, job in enumerate(track(jobs), 1):
            if trial := job():
                trials.append(trial)
                if trial.stopped:
                    message = f"the port stopped, and {len(work) - asked} cases were not asked"
                    break
    places = {(entry.id, entry.profile): at for at, entry in enumerate(work)}
    trials.sort(key=lambda trial: places[trial.result.id, trial.result.profile])
    is_whole = vectors is None and list(patterns) == ["*"] and set(claims.profiles) <= set(profiles)
    report = _report(port, trials, message, is_whole and not message)
    if more and all(trial.result.verdict != "failed" for trial in trials):
        return _with_more(report, port, trials + list(more(port, report)))
    return report


def attempt(port: Port, entry: Entry) -> Trial | None:
    vector = entry.vector()
    return try_case(port, vector, entry.profile, entry.is_given) if vector else None


def _report(port: Port, trials: list[Trial], message: str, is_whole: bool) -> PortReport:
    claims = port.capabilities()
    verdicts = {trial.result.verdict for trial in trials}
    if verdicts <= {"not covered"}:
        message = "no case was checked"
    covered, untested = coverage(claims, trials) if is_whole else ([], [])
    return PortReport(
        name=claims.name,
        version=claims.version,
        verdict="failed" if message or "failed" in verdicts else "passed",
        message=message,
        results=[trial.result for trial in trials],
        diagnoses=[*diagnose(trials, claims), *diagnose_unlike(port, trials)],
        conventions=claims.conventions,
        coverage=covered,
        untested=untested,
        unclaimed=[name for name in FEATURES if is_whole and not claims.has_feature(name)],
        reach=extent(trials),
    )


def _with_more(report: PortReport, port: Port, trials: list[Trial]) -> PortReport:
    """The coverage stays that of the usual cases."""
    kept = {name: getattr(report, name) for name in ("coverage", "untested", "unclaimed")}
    return replace(_report(port, trials, "", is_whole=False), **kept)


@contextlib.contextmanager
def _scheduled(port: Port, work: Sequence[Entry]) -> Iterator[list[Callable[[], Trial | None]]]:
    """The cases of one algorithm and profile stay on one thread, since they share compiled code."""
    if port.threads == 1:
        yield [functools.partial(attempt, port, entry) for entry in work]
        return
    lanes: dict[tuple[str, str], list[tuple[Entry, Future[Trial | None]]]] = defaultdict(list)
    futures: list[Future[Trial | None]] = [Future() for _ in work]
    for entry, future in zip(work, futures, strict=True):
        lanes[entry.id.partition("/")[0], entry.profile].append((entry, future))

    def run(lane: list[tuple[Entry, Future[Trial | None]]]) -> None:
        for entry, future in lane:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(attempt(port, entry))
                except Exception as error:
                    future.set_exception(error)

    with ThreadPoolExecutor(port.threads) as pool:
        try:
            pool.map(run, sorted(lanes.values(), key=len, reverse=True))
            finished = as_completed(futures)
            yield [lambda: next(finished).result()] * len(futures)
        finally:
            for future in futures:
                future.cancel()


# A port's claims: whether they mean anything, and whether the cases that ran have tested them.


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

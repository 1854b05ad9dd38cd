"""Run cases through a port, and reach a verdict."""

import contextlib
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from msgspec.structs import replace

from shampoo_ref.conformance.checking.claims import coverage, extent, refuse_unknown
from shampoo_ref.conformance.checking.diagnosis import diagnose
from shampoo_ref.conformance.checking.results import PortReport
from shampoo_ref.conformance.checking.trial import Trial, describe, try_case
from shampoo_ref.conformance.checking.unlikeness import diagnose_unlike
from shampoo_ref.conformance.generation.suite import Entry, entries
from shampoo_ref.conformance.model import ALL_PROFILES, FEATURES, Profile, Vector
from shampoo_ref.conformance.port import Port, Unavailable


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

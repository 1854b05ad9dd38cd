"""Run vectors through a port."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shampoo_ref.conformance.checking.diagnosis import diagnose
from shampoo_ref.conformance.checking.results import PortReport, Result
from shampoo_ref.conformance.checking.trial import Trial, describe, try_case
from shampoo_ref.conformance.model import PROFILES, Profile, Vector
from shampoo_ref.conformance.port import Port, Unavailable
from shampoo_ref.conformance.vectors import load_vectors


def check_case(port: Port, vector: Vector, profile: Profile) -> Result:
    return try_case(port, vector, profile).result


def check_port(
    port: Port,
    vectors: Sequence[Vector] | None = None,
    profiles: Sequence[Profile] = PROFILES,
    *,
    name: str = "port",
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> PortReport:
    """Check each vector, by default each stored one, in each of its profiles.

    `name` stands in if the port cannot give its own. `track` wraps the work, to show progress.
    """
    try:
        claims = port.capabilities()
    except Unavailable as reason:
        return PortReport(name=name, verdict="not run", message=str(reason))
    except Exception as error:
        return PortReport(name=name, verdict="failed", message=describe(error))

    chosen = load_vectors() if vectors is None else vectors
    work = [(vector, each) for vector in chosen for each in profiles if each in vector.tolerances]
    trials, message = [], ""
    with _scheduled(port, work) as jobs:
        for job in track(jobs):
            trials.append(job())
            if trials[-1].stopped:
                message = f"the port stopped, and {len(work) - len(trials)} cases were not asked"
                break
    verdicts = {trial.result.verdict for trial in trials}
    if verdicts <= {"not covered"}:
        message = "no case was checked"
    return PortReport(
        name=claims.name,
        version=claims.version,
        verdict="failed" if message or "failed" in verdicts else "passed",
        message=message,
        results=[trial.result for trial in trials],
        diagnoses=diagnose(trials),
    )


@contextlib.contextmanager
def _scheduled(
    port: Port, work: Sequence[tuple[Vector, Profile]]
) -> Iterator[list[Callable[[], Trial]]]:
    """A thread for each profile, since cases share compiled code only within one."""
    if not port.concurrent:
        yield [functools.partial(try_case, port, *item) for item in work]
        return
    with contextlib.ExitStack() as stack:
        lanes = {profile: ThreadPoolExecutor(1) for profile in PROFILES}
        for lane in lanes.values():
            stack.callback(lane.shutdown, cancel_futures=True)
        yield [lanes[each].submit(try_case, port, vector, each).result for vector, each in work]

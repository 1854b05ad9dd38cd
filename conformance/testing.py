"""The suite inside your own pytest run: one test for each case and profile.

test_shampoo = conformance_test(TorchPort(build, algorithms={"shampoo": ["lr", "eps"]}))
"""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

import pytest

from shampoo_ref.conformance.checking.diagnosis import diagnose, diagnose_unlike
from shampoo_ref.conformance.checking.runner import attempt, coverage, extent, refuse_unknown
from shampoo_ref.conformance.checking.trial import describe
from shampoo_ref.conformance.generation.suite import Entry, entries
from shampoo_ref.conformance.identify.confirmation import like_vectors
from shampoo_ref.conformance.identify.storing import read_description
from shampoo_ref.conformance.port import NotCovered, Port
from shampoo_ref.conformance.ports.protocol import SubprocessPort
from shampoo_ref.conformance.ports.wrappers import NumPyPort, OptaxPort, TorchPort
from shampoo_ref.conformance.vectors import load_vectors

__all__ = [
    "NotCovered",
    "NumPyPort",
    "OptaxPort",
    "SubprocessPort",
    "TorchPort",
    "conformance_test",
]


def conformance_test(
    port: Port,
    *,
    expected_failures: Mapping[str, str] | Iterable[str] = (),
    like: str | os.PathLike[str] | None = None,
    thorough: bool = False,
) -> Callable[..., None]:
    """A parametrized test, to be given a name that starts with `test_`.

    Test ids are `CASE-PROFILE`, for the cases that the port claims. A last test fails if there are
    none, and warns of claims that no case decided. `expected_failures` holds case ids, test ids or
    shell patterns of them, optionally mapped to reasons. One that passes, or names no test, is an
    error. `like` is a saved description or a library's name, to which the port is then held.
    `thorough` adds the cases of `check --thorough`.
    """
    if thorough and like is not None:
        raise ValueError("thorough adds generated cases, so it cannot go with like")
    try:
        refuse_unknown(claims := port.capabilities())
    except (
        Exception
    ) as error:  # A test reports it, so that the rest of the user's suite still runs.
        return _failing(describe(error))
    vectors = None if like is None else like_vectors(read_description(like))
    every = {f"{entry.id}-{entry.profile}": entry for entry in entries(claims, vectors, thorough)}
    reasons = _reasons(expected_failures, every)
    # Generated cases are made for the claims, and only when their tests run.
    lacking = {
        f"{vector.case.id}-{profile}"
        for vector in (load_vectors() if vectors is None else vectors)
        for profile in vector.tolerances
        if claims.lacks(vector, profile)
    }
    names = [name for name in every if name not in lacking]
    tried = functools.cache(lambda name: attempt(port, every[name]))

    @functools.cache
    def explanations(algorithm: str) -> str:
        """A mistake is named only if it explains all of the algorithm's cases."""
        its = [name for name in names if name.startswith(f"{algorithm}/")]
        trials = list(filter(None, map(tried, its)))
        diagnoses = [*diagnose(trials, claims), *diagnose_unlike(port, trials)]
        return "\n".join(found.explanation for found in diagnoses)

    def check(name: str) -> None:
        if (trial := tried(name)) is None or trial.result.verdict == "not covered":
            pytest.skip(f"not covered: {trial.result.message if trial else 'ill-conditioned'}")
        if trial.result.verdict == "failed":
            # A port that broke gave no outputs, which nothing could explain.
            worth_explaining = trial.is_wrong and name not in reasons
            diagnosis = explanations(trial.result.algorithm) if worth_explaining else ""
            pytest.fail(f"{trial.result.message}\n{diagnosis}".strip(), pytrace=False)

    def check_coverage() -> None:
        trials = list(filter(None, map(tried, names)))
        if all(trial.result.verdict == "not covered" for trial in trials):
            pytest.fail("no case was checked: the port covers none", pytrace=False)
        print(f"Reach: {extent(trials)}")
        if like is None and (untested := coverage(claims, trials)[1]):
            warnings.warn(f"claimed, but untested: {'; '.join(untested)}", stacklevel=1)

    tests = [
        pytest.param(
            functools.partial(check, name),
            id=name,
            marks=pytest.mark.xfail(name in reasons, reason=reasons.get(name, ""), strict=True),
        )
        for name in names
    ]

    @pytest.mark.parametrize("run", [*tests, pytest.param(check_coverage, id="some-case-checked")])
    def test(run: Callable[[], None]) -> None:
        run()

    return test


def _failing(message: str) -> Callable[..., None]:
    def test() -> None:
        pytest.fail(message, pytrace=False)

    return test


def _reasons(
    expected: Mapping[str, str] | Iterable[str], every: Mapping[str, Entry]
) -> dict[str, str]:
    """Why each test that is expected to fail does."""
    if not isinstance(expected, Mapping):
        patterns = [expected] if isinstance(expected, str) else expected
        expected = dict.fromkeys(patterns, "an expected failure")
    reasons: dict[str, str] = {}
    for pattern, reason in expected.items():
        matched = [
            name
            for name, entry in every.items()
            if fnmatchcase(name, pattern) or fnmatchcase(entry.id, pattern)
        ]
        if not matched:
            raise ValueError(f"the expected failure {pattern!r} names no case")
        reasons |= dict.fromkeys(matched, reason)
    return reasons

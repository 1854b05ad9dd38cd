"""The suite inside your own pytest run: one test for each case and profile.

test_shampoo = conformance_test(TorchPort(build, algorithms={"shampoo": ["lr", "eps"]}))
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

import pytest

from shampoo_ref.conformance.checking.diagnosis import explain
from shampoo_ref.conformance.checking.runner import check_case
from shampoo_ref.conformance.model import Profile, Vector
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
    port: Port, *, expected_failures: Mapping[str, str] | Iterable[str] = ()
) -> Callable[..., None]:
    """A parametrized test, to be given a name that starts with `test_`.

    Test ids are `CASE-PROFILE`. A case that the port does not cover is skipped, with the reason,
    and a last test fails if it covers none. `expected_failures` holds case ids, test ids or shell
    patterns of them, optionally mapped to reasons. One that passes, or names no test, is an error.
    """
    pairs = {f"{v.case.id}-{p}": (v, p) for v in load_vectors() for p in v.tolerances}
    reasons = _reasons(expected_failures, pairs)
    checked = functools.cache(lambda name: check_case(port, *pairs[name]))

    def check(name: str) -> None:
        result = checked(name)
        if result.verdict == "not covered":
            pytest.skip(f"not covered: {result.message}")
        if result.verdict == "failed":
            # A port that broke gave no outputs, and asking it again would explain nothing.
            worth_explaining = result.errors and name not in reasons
            diagnosis = explain(port, *pairs[name]) if worth_explaining else ""
            pytest.fail(f"{result.message}\n{diagnosis}".strip(), pytrace=False)

    def check_coverage() -> None:
        if all(checked(name).verdict == "not covered" for name in pairs):
            pytest.fail("no case was checked: the port covers none", pytrace=False)

    tests = [
        pytest.param(
            functools.partial(check, name),
            id=name,
            marks=pytest.mark.xfail(name in reasons, reason=reasons.get(name, ""), strict=True),
        )
        for name in pairs
    ]

    @pytest.mark.parametrize("run", [*tests, pytest.param(check_coverage, id="some-case-checked")])
    def test(run: Callable[[], None]) -> None:
        run()

    return test


def _reasons(
    expected: Mapping[str, str] | Iterable[str], pairs: Mapping[str, tuple[Vector, Profile]]
) -> dict[str, str]:
    """Why each test that is expected to fail does."""
    if not isinstance(expected, Mapping):
        patterns = [expected] if isinstance(expected, str) else expected
        expected = dict.fromkeys(patterns, "an expected failure")
    reasons: dict[str, str] = {}
    for pattern, reason in expected.items():
        matched = [
            name
            for name, (vector, _) in pairs.items()
            if fnmatchcase(name, pattern) or fnmatchcase(vector.case.id, pattern)
        ]
        if not matched:
            raise ValueError(f"the expected failure {pattern!r} names no case")
        reasons |= dict.fromkeys(matched, reason)
    return reasons

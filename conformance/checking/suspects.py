"""The causes that a diagnosis can name, and what a port with some of them would answer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shampoo_ref.conformance.checking.results import conforming, worst_error
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.conventions import CONVENTIONS, concerning, meaning, port_with
from shampoo_ref.conformance.family import family_of, load_family
from shampoo_ref.conformance.generation.design import UNGENERATED, words_of
from shampoo_ref.conformance.model import Case, Outputs
from shampoo_ref.conformance.port import Capabilities
from shampoo_ref.conformance.ports.backends.base import METHODS
from shampoo_ref.conformance.ports.plain import PlainPort

Options = dict[str, Any]


class Cause(NamedTuple):
    """One of a wrong port, a convention, or a change to the options or to the outputs.

    `wording` completes "It matches …".
    """

    name: str
    wording: str
    port: type[PlainPort] | None = None
    conventions: tuple[tuple[str, Any], ...] = ()
    options: Callable[[Options], Options] | None = None
    outputs: Callable[[Any], Any] | None = None


def known_causes(trials: Sequence[Trial], claims: Capabilities) -> list[Cause]:
    """For trials of one algorithm. The more specific come first."""
    cases = [trial.vector.case for trial in trials]
    causes = [
        Cause(port.__name__, meaning(port), port)
        for port in load_family(family_of(cases[0])).mistakes
    ]
    undeclared = [
        (name, value)
        for name, convention in CONVENTIONS.items()
        for value in convention.usual
        if claims.conventions.get(name) != value
        if any(concerning({name: value}, case) for case in cases)
    ]
    causes += [_undeclared(each) for each in undeclared]
    if (summed := ("summed_momentum", True)) in undeclared:  # Alone, it changes nothing.
        causes += [_undeclared(it, summed) for it in undeclared if it[0].startswith("norm_eps")]
    if cases[0].algorithm in METHODS:
        causes += _misread_options(cases[0].algorithm)
    wording = "an update in column-major order; expected row-major."
    return [*causes, Cause("TransposedOutput", wording, outputs=lambda x: x.T.reshape(x.shape))]


def fitted_momentum(trial: Trial, claims: Capabilities) -> Iterator[Cause]:
    """The θ that comes nearest to this answer, as a constant, a multiple and an offset."""
    betas: Any = trial.vector.case.options.get("betas")
    if not (isinstance(betas, list) and betas[0] and trial.is_small):
        return

    def with_theta(wording: str, change: Callable[[float], float]) -> Cause:
        def options(given: Options) -> Options:
            return given | {"betas": [change(given["betas"][0]), given["betas"][1]]}

        return Cause("WrongMomentum", f"{wording}; expected betas[0].", options=options)

    def distance(theta: float) -> float:
        try:
            found = answer([with_theta("", lambda _: theta)], trial, claims)
        except LookupError:
            return np.inf
        return worst_error(trial.outputs, found) if found and trial.outputs else np.inf

    theta = 0.5
    for spacing in (1e-1, 1e-2, 1e-3, 1e-4):
        theta = min(np.clip(theta + spacing * np.arange(-5, 6), 0, 0.9999).tolist(), key=distance)
    theta, ratio, offset = (round(x, 3) for x in (theta, theta / betas[0], theta - betas[0]))
    yield with_theta(f"a momentum θ that is always {theta:g}", lambda _: theta)
    yield with_theta(f"a momentum θ that is {ratio:g} times the given one", lambda x: x * ratio)
    yield with_theta(f"a momentum θ that is off by {offset:+g}", lambda x: x + offset)
    yield with_theta("a momentum of 1 − θ", lambda x: 1 - x)


def answer(causes: Sequence[Cause], trial: Trial, claims: Capabilities) -> Outputs | None:
    """None if such a port would crash, or give NaN. It raises LookupError if none can be run."""
    case, profile = trial.vector.case, trial.result.profile
    for cause in causes:
        if cause.options and "betas" in case.schedule:
            raise LookupError
        case = with_options(case, cause.options) if cause.options else case
    ports = [cause.port for cause in causes if cause.port]
    added = {name: value for cause in causes for name, value in cause.conventions}
    conventions = concerning(claims.conventions | added, case)
    plain = load_family(family_of(trial.vector.case)).plain
    try:
        found = port_with(plain, conventions, ports, trial.variant).answer(case, profile)
        for change in (cause.outputs for cause in causes if cause.outputs):
            found = [{name: change(array) for name, array in step.items()} for step in found]
        return conforming(found, trial.outputs or [], 1)
    except Exception:  # A wrong port may raise anything.
        return None


def with_options(case: Case, change: Callable[[Options], Options]) -> Case:
    """`change` sees all of a parameter's options."""
    parameters = [
        msgspec.structs.replace(each, options=each.options and change(case.options | each.options))
        for each in case.parameters
    ]
    return msgspec.structs.replace(case, options=change(case.options), parameters=parameters)


def without(algorithm: str, name: str) -> Callable[[Options], Options]:
    """The option at its default."""
    default = METHODS[algorithm].declarations()[name].recorded_default

    def change(options: Options) -> Options:
        rest = {other: value for other, value in options.items() if other != name}
        spelled = list(default) if isinstance(default, tuple) else default
        return rest | {name: spelled} if name in ("lr", "betas", "eps", "delta") else rest

    return change


def _undeclared(*conventions: tuple[str, Any]) -> Cause:
    declared = dict(conventions)
    declaration = msgspec.json.format(msgspec.json.encode(declared).decode(), indent=0)
    wording = (
        f"{', and '.join(meaning(CONVENTIONS[name]) for name in declared)}. That is a convention: "
        f'if you mean it, put {declaration[1:-1]} in the port\'s "conventions".'
    )
    return Cause("+".join(declared), wording, conventions=conventions)


def _misread_options(algorithm: str) -> Iterator[Cause]:
    for name, declared in METHODS[algorithm].declarations().items():
        if name in UNGENERATED:
            continue
        wording = f"`{name}` left at its default, {declared.default!r}; expected the case's value."
        yield Cause(f"Ignored:{name}", wording, options=without(algorithm, name))
        others: Any = {"scale": [None], "iterations": [3, 4, 6, 10]}.get(name, [])
        for value in (v for v in [*words_of(declared), *others] if v != declared.default):
            wording = f"{name}={value!r} in every case; expected the case's value."
            yield Cause(f"Fixed:{name}", wording, options=functools.partial(_set, name, value))
        if isinstance(declared.default, bool):
            flip = functools.partial(_flip, name, declared.default)
            yield Cause(f"Reversed:{name}", f"`{name}` the wrong way round.", options=flip)


def _set(name: str, value: Any, options: Options) -> Options:
    return options | {name: value}


def _flip(name: str, default: bool, options: Options) -> Options:
    return options | {name: not options.get(name, default)}

"""Check implementations against the oracle, on stored and generated cases.

With no option it checks every backend that can run here, and lists the others as not run. The exit
status is 0 only if something passed, nothing failed, and all that was asked for did run.
"""

import argparse
import contextlib
import fnmatch
import functools
import math
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import shampoo_ref
from shampoo_ref.conformance.checking.results import PortReport, Report
from shampoo_ref.conformance.cli.arguments import add_like, load_optimizer
from shampoo_ref.conformance.model import ALL_PROFILES, Vector
from shampoo_ref.conformance.port import Port, PortError, Unavailable
from shampoo_ref.conformance.ports import backends, peers
from shampoo_ref.conformance.ports.peers.field import LIBRARIES
from shampoo_ref.conformance.ports.pooled import pooled_jax
from shampoo_ref.conformance.ports.protocol import DEFAULT_TIMEOUT, SubprocessPort

_LOG_SECONDS = 15


class Target(NamedTuple):
    """`like` is the description that it is held to, if no other cases are asked for."""

    name: str
    opener: contextlib.AbstractContextManager[Port]
    like: str | None = None


class _Printer:
    """A port's usual results are printed before its fresh cases are drawn."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        from rich.console import Console

        file = sys.stderr if arguments.json == "-" else sys.stdout
        self.console = Console(file=file, width=None if file.isatty() else 120)
        self.shown: dict[str, PortReport] = {}

    def show_first(self, port: PortReport) -> None:
        from shampoo_ref.conformance.reports import terminal

        self.shown[port.name] = port
        terminal.show([port], self.console)

    def show_rest(self, ports: Sequence[PortReport]) -> None:
        from shampoo_ref.conformance.reports import terminal

        if unshown := [port for port in ports if port.name not in self.shown]:
            terminal.show(unshown, self.console)
        for port in (port for port in ports if port.name in self.shown):
            terminal.show_fresh(port, self.shown[port.name], self.console)


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to check (all but the last may be repeated)")
    what.add_argument("--backend", action="append", choices=backends.NAMES, default=[])
    what.add_argument(
        "--peer",
        action="append",
        choices=LIBRARIES,
        metavar="NAME",
        default=[],
        help="a library of docs/peers.md",
    )
    what.add_argument(
        "--optimizer",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="an optimizer at its own settings, as identify takes it; it needs --like",
    )
    what.add_argument(
        "--port", action="append", default=[], metavar="COMMAND", help="a port in any language"
    )
    what.add_argument("--world-size", type=int, metavar="N", help="Torch, sharded over N processes")

    how = parser.add_argument_group("how")
    how.add_argument(
        "--thorough",
        action="store_true",
        help="add real sizes, runs of thousands of steps and hundreds of parameters",
    )
    how.add_argument("--device", help="the backends' device, such as cuda or cuda:1")
    how.add_argument("--solver", choices=backends.SOLVERS, help="the backends' root solver")
    how.add_argument("--profile", action="append", choices=ALL_PROFILES, help="only this profile")
    how.add_argument(
        "--case", action="append", metavar="PATTERN", help="only ids such as '*/step/*'"
    )
    how.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the limit for each reply of a --port (default: %(default)g)",
    )

    cases = how.add_mutually_exclusive_group()
    cases.add_argument("--vectors", type=Path, metavar="FILE", help="only the vectors in this file")
    add_like(cases, "in place of the specification, hold it to")

    fresh = parser.add_argument_group("fresh cases, after the usual ones have passed")
    fresh.add_argument("--seed", type=int, metavar="N", help="draw them from this seed")
    fresh.add_argument(
        "--budget", type=float, metavar="SECONDS", help="for this long (default: 60)"
    )

    reports = parser.add_argument_group("reports")
    reports.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="every result as JSON; with no FILE, on standard output in place of the table",
    )
    reports.add_argument("--html", metavar="FILE", help="a self-contained page")
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    try:
        _check_arguments(arguments)
        vectors, targets = _read(arguments), list(_targets(arguments))
        _check_patterns(arguments.case or [], vectors, arguments.thorough)
    except ValueError as error:
        arguments.refuse(str(error))
    # A peer may print, and standard output is the report's.
    printer = _Printer(arguments)
    with contextlib.redirect_stdout(sys.stderr):
        ports = [_check(target, vectors, arguments, printer) for target in targets]
    verdicts = {port.verdict for port in ports}
    if not _names_a_target(arguments):
        verdicts.discard("not run")
    report = Report(shampoo_ref=shampoo_ref.__version__, passed=verdicts == {"passed"}, ports=ports)
    try:
        _write(report, arguments, printer)
    except OSError as error:
        print(f"Cannot write the report: {error}", file=sys.stderr)
        return 2
    return 0 if report.passed else 1


def _names_a_target(arguments: argparse.Namespace) -> bool:
    named = [arguments.backend, arguments.peer, arguments.port, arguments.optimizer]
    return any([*named, arguments.world_size])


def _check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.world_size is not None and arguments.world_size < 1:
        raise ValueError(f"--world-size must be at least 1; got {arguments.world_size}")
    if arguments.budget is not None and not 0 <= arguments.budget < math.inf:
        raise ValueError(f"--budget must be a number of seconds; got {arguments.budget}")
    if arguments.optimizer and not (arguments.like or arguments.vectors):
        raise ValueError("--optimizer keeps its own settings, so it needs --like")
    if arguments.like and (arguments.seed is not None or arguments.budget is not None):
        raise ValueError("--seed and --budget draw cases of the specification, and not of --like")
    if arguments.thorough and (arguments.like or arguments.vectors):
        raise ValueError(
            "--thorough adds generated cases, so it cannot go with --like or --vectors"
        )
    has_backends = arguments.backend or not _names_a_target(arguments)
    if (arguments.device or arguments.solver) and not has_backends:
        raise ValueError("--device and --solver apply only to --backend")
    for file in filter(None, [arguments.json, arguments.html]):
        if Path(file).is_dir():
            raise ValueError(f"cannot write the report {file}: it is a folder")
        if not Path(file).parent.is_dir():
            raise ValueError(f"cannot write the report {file}: its folder does not exist")


def _read(arguments: argparse.Namespace) -> list[Vector] | None:
    from shampoo_ref.conformance.vectors import read_file

    if arguments.like:
        return _like(arguments.like)
    return read_file(arguments.vectors).vectors if arguments.vectors else None


def _like(source: str) -> list[Vector]:
    from shampoo_ref.conformance.identify.confirmation import like_vectors
    from shampoo_ref.conformance.identify.storing import read_description

    return like_vectors(read_description(source))


def _check_patterns(patterns: list[str], vectors: list[Vector] | None, thorough: bool) -> None:
    """Which cases are generated depends on the port, so a pattern for those is let through."""
    from shampoo_ref.conformance.generation.recipes import THOROUGH_KINDS
    from shampoo_ref.conformance.generation.suite import KINDS
    from shampoo_ref.conformance.vectors import load_vectors

    ids = [vector.case.id for vector in vectors or load_vectors()]
    for pattern in patterns:
        if not thorough and any(f"/{kind}" in pattern for kind in THOROUGH_KINDS):
            raise ValueError(f"the cases {pattern!r} need --thorough")
        if not fnmatch.filter(ids, pattern) and (vectors or not any(k in pattern for k in KINDS)):
            raise ValueError(f"no case matches {pattern!r}. Ids look like shampoo/trajectory/tall")


def _targets(arguments: argparse.Namespace) -> Iterator[Target]:
    is_long = not (arguments.case or arguments.vectors or arguments.like)
    for name in dict.fromkeys(arguments.backend) if _names_a_target(arguments) else backends.NAMES:
        if name == "jax" and is_long:
            yield Target(name, pooled_jax(arguments.device, arguments.solver))
        else:
            port = backends.open_backend(name, arguments.device, arguments.solver)
            yield Target(name, contextlib.nullcontext(port))
    if arguments.world_size:
        yield Target(f"torch, {arguments.world_size} processes", _sharded(arguments.world_size))
    for name in dict.fromkeys(arguments.peer):
        if name in peers.CONFIGURABLE and not arguments.like:
            yield Target(name, contextlib.nullcontext(peers.open_peer(name)))
        else:
            yield Target(name, _as_it_comes(name), like=name)
    for name in dict.fromkeys(arguments.optimizer):
        yield Target(name, contextlib.nullcontext(_black_box(name)))
    for command in arguments.port:
        yield Target(command, SubprocessPort(command, arguments.timeout))


def _black_box(name: str) -> Port:
    from shampoo_ref.conformance.identify.boxes import BoxPort

    with contextlib.redirect_stdout(sys.stderr):
        try:
            return BoxPort(load_optimizer(name, {}), name)
        except TypeError as error:
            raise ValueError(f"cannot use {name}: {error}") from None


@contextlib.contextmanager
def _as_it_comes(name: str) -> Iterator[Port]:
    from shampoo_ref.conformance.identify.boxes import BoxPort

    yield BoxPort(LIBRARIES[name].load(), name, LIBRARIES[name].version())


@contextlib.contextmanager
def _sharded(world_size: int) -> Iterator[Port]:
    backends.open_backend("torch").capabilities()  # It raises if Torch is missing.
    from shampoo_ref.conformance.ports.sharded import sharded_port

    with sharded_port(world_size) as port:
        yield port


def _check(
    target: Target, vectors: list[Vector] | None, arguments: argparse.Namespace, printer: _Printer
) -> PortReport:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import track

    from shampoo_ref.conformance.checking.runner import check_port

    name, opener, like = target
    console = Console(stderr=True)
    if not console.is_terminal:  # A log has no bar.
        print(f"Checking {name}", file=sys.stderr, flush=True)
    bar = functools.partial(
        track,
        description=escape(name),
        console=console,
        transient=True,
    )
    profiles = arguments.profile or ALL_PROFILES
    draws = arguments.seed is not None or arguments.budget is not None
    chosen: dict[str, Any] = {
        "patterns": arguments.case or ["*"],
        "thorough": arguments.thorough,
        "more": functools.partial(_draw, arguments, printer) if draws and not like else None,
    }
    try:
        with opener as port:
            return check_port(
                port,
                _like(like) if like and vectors is None else vectors,
                profiles,
                name=name,
                track=bar if console.is_terminal else _in_a_log,
                **chosen,
            )
    except Unavailable as reason:
        return PortReport(name=name, verdict="not run", message=str(reason))
    except PortError as error:
        return PortReport(name=name, verdict="failed", message=str(error))


def _in_a_log[T](jobs: Sequence[T]) -> Iterator[T]:
    due = time.monotonic() + _LOG_SECONDS
    for done, job in enumerate(jobs):
        if time.monotonic() > due:
            print(f"  {done} of {len(jobs)} cases", file=sys.stderr, flush=True)
            due = time.monotonic() + _LOG_SECONDS
        yield job


def _draw(
    arguments: argparse.Namespace, printer: _Printer, port: Port, so_far: PortReport
) -> list[Any]:
    """Fresh cases. A failure is saved in the current folder."""
    from shampoo_ref.conformance.checking.fuzzing import fuzz
    from shampoo_ref.conformance.vectors import encode, file_of

    printer.show_first(so_far)
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    seconds = 60 if arguments.budget is None else arguments.budget
    print(f"Drawing cases from seed {seed} for {seconds:g} s", file=sys.stderr, flush=True)
    trials = list(fuzz(port, seed, seconds, arguments.profile or ALL_PROFILES))
    for trial in trials:
        if trial.result.verdict == "failed":
            path = Path(f"failure-{trial.result.id.rpartition('/')[2]}.json")
            file = file_of("fresh", [trial.vector], 3)
            try:
                path.write_bytes(encode(file))
                print(f"Saved the smallest failure. Run it with --vectors {path}", file=sys.stderr)
            except OSError as error:
                print(f"Cannot save the failure: {error}", file=sys.stderr)
    return trials


def _write(report: Report, arguments: argparse.Namespace, printer: _Printer) -> None:
    import msgspec

    from shampoo_ref.conformance.reports import html_report

    if arguments.json == "-":
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    else:
        printer.show_rest(report.ports)
        if arguments.json:
            Path(arguments.json).write_bytes(msgspec.json.encode(report) + b"\n")
    if arguments.html:
        Path(arguments.html).write_text(html_report.render(report), encoding="utf-8")

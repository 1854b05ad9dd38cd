"""A port in any language: JSON lines on a command's standard input and output.

docs/porting.md describes the messages. A request holds a `Case`, which has no expected values.
"""

import atexit
import codecs
import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import threading
from typing import IO, Any, Self, cast

import msgspec
from msgspec.structs import replace

from shampoo_ref.conformance.checking.results import conforming
from shampoo_ref.conformance.model import Array, Case, Floats, Outputs, Profile
from shampoo_ref.conformance.port import Capabilities, NotCovered, Port, PortError, PortStopped

# A child process that answers each line with a line, within limits of time and size.

REPLY_LIMIT = 16 * 2**20
_STDERR_KEPT = 1000
_GRACE_SECONDS = 1.0

_running: set["subprocess.Popen[bytes]"] = set()


class ProcessError(Exception):
    """The child gave no usable line. It has been stopped."""


class ProcessEnded(ProcessError):
    """The child left by itself."""


class LineProcess:
    """Runs a shell command in a process group of its own, all of which `close` ends."""

    def __init__(self, command: str) -> None:
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, shell=True, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        _running.add(self._child)
        _swap_handlers(signal.SIG_DFL, _die_together)
        self._stdin, self._stdout, self._stderr = cast(
            tuple[IO[bytes], ...], (self._child.stdin, self._child.stdout, self._child.stderr)
        )
        self._stderr_tail, self._closed = b"", False
        self._drain = _start(self._keep_stderr_tail)
        self._talk: threading.Thread | None = None

    def exchange(self, request: bytes, timeout: float, limit: int = REPLY_LIMIT) -> bytes:
        # A thread does the blocking, since a child can stall a write as well as a read.
        replies: list[bytes] = []
        self._talk = _start(lambda: replies.append(self._write_and_read(request, limit)))
        self._talk.join(timeout)
        if not replies and self._child.poll() is None:
            raise self._failure(
                f"gave no reply within {timeout:.3g} s. It must end each reply with a newline "
                "and flush standard output; if it is just slow, raise the time limit"
            )
        if not any(replies):
            raise self._failure(f"{self._ending()} without a reply", ProcessEnded)
        if len(replies[0]) > limit:
            raise self._failure(f"sent a reply longer than the limit of {limit >> 20} MiB")
        return replies[0]

    def close(self, *, patient: bool = True) -> None:
        """If `patient`, let an idle child see the end of its input and leave by itself first."""
        if self._closed:
            return
        self._closed = True
        try:
            if patient and not (self._talk and self._talk.is_alive()):
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self._stdin.close()
                    self._child.wait(_GRACE_SECONDS)
        finally:
            self._kill()
        self._release(self._talk, self._stdin, self._stdout)
        self._release(self._drain, self._stderr)

    def _write_and_read(self, request: bytes, limit: int) -> bytes:
        with contextlib.suppress(OSError):  # It has left, but may have said something first.
            self._stdin.write(request + b"\n")
            self._stdin.flush()
        while (line := self._stdout.readline(limit + 1)) and len(line) <= limit:
            if reply := line.removeprefix(codecs.BOM_UTF8).strip():
                return reply
        return line

    def _keep_stderr_tail(self) -> None:
        while chunk := os.read(self._stderr.fileno(), 2**16):
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_KEPT:]

    def _ending(self) -> str:
        try:
            status = self._child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            return "closed its standard output"
        if status < 0:
            return f"crashed with signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def _failure(self, cause: str, kind: type[ProcessError] = ProcessError) -> ProcessError:
        self.close(patient=False)
        tail = self._stderr_tail.decode(errors="replace").strip()
        return kind(f"the port {cause}" + (f". Its standard error: {tail}" if tail else ""))

    def _kill(self) -> None:
        _kill_group(self._child)
        _running.discard(self._child)
        self._child.wait()
        if not _running:
            _swap_handlers(_die_together, signal.SIG_DFL)

    @staticmethod
    def _release(user: threading.Thread | None, *pipes: IO[bytes]) -> None:
        """Closing a pipe would block while a thread still waits on it."""
        if user:
            user.join(_GRACE_SECONDS)
        for pipe in () if user and user.is_alive() else pipes:
            with contextlib.suppress(OSError):
                pipe.close()


def _start(work: Any) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _kill_group(child: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        subprocess.run(f"taskkill /F /T /PID {child.pid}", capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


@atexit.register
def _kill_running() -> None:
    for child in list(_running):
        _kill_group(child)


def _die_together(number: int, _: Any) -> None:
    _kill_running()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _swap_handlers(old: Any, new: Any) -> None:
    """A child's own group does not get the signals that end this process, so pass them on."""
    if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == old:
                signal.signal(number, new)


PROTOCOL_VERSIONS = (1, 2)
DEFAULT_TIMEOUT = 10.0
_SMALL_WORK = 2e6  # A case with more than this many multiplications has more time in proportion.
_BYTES_PER_NUMBER = 48
_CRASH_LIMIT = 3
_TEXT_LIMIT = 1500
# How printf and the JSON libraries write what JSON has no number for.
_NOT_FINITE = re.compile(rb'"data"\s*:\s*\[[^\[\]]*(nan|inf|null)', re.IGNORECASE)


class _Envelope(msgspec.Struct):
    """What tells a reply from any other line."""

    protocol: int | None = None
    request: str | None = None
    id: str | None = None


class _Greeting(msgspec.Struct):
    capabilities: Capabilities


class _Answer(msgspec.Struct):
    outputs: list[dict[str, Array]] | None = None
    error: str | None = None
    not_covered: str | None = None
    saved: msgspec.Raw = msgspec.Raw()  # Only the port knows what it means.


class SubprocessPort(Port):
    """Runs a shell command, which has `timeout` seconds for each reply. Use it in a `with`.

    The command starts when first needed, and again after each of its first few crashes.
    """

    def __init__(self, command: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not 0 < timeout <= 1e6:
            raise ValueError(f"the time limit must be above 0 and at most 1e6 s; got {timeout}")
        self.command, self.timeout = command, timeout
        self._process: LineProcess | None = None
        self._claims: Capabilities | None = None
        self._crashes = 0
        self._fatal: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def capabilities(self) -> Capabilities:
        return self._claims or self._greet()

    def answer(self, case: Case, profile: Profile) -> Outputs:
        """Each leg of a run that resumes is a request of its own."""
        if not case.resume_after:
            return self._ask(case, profile)[0]
        params = {track.name: track.param.numpy() for track in case.tracks()}
        ends = [*case.resume_after, len(case.tracks()[0].gradients)]
        outputs: Outputs = []
        loaded: dict[str, Any] = {}
        for start, end in itertools.pairwise([0, *ends]):
            saves = {"save": True} if end < ends[-1] else {}
            found, saved = self._ask(_leg(case, start, end, params), profile, **saves, **loaded)
            if saves and not saved:
                raise PortError('it was asked to save, but its reply has no "saved"')
            for step in conforming(found, [params] * (end - start), start + 1):
                params = {name: case.stored(x + step[name], profile) for name, x in params.items()}
            outputs, loaded = outputs + found, {"saved": saved}
        return outputs

    def _ask(self, case: Case, profile: Profile, **more: Any) -> tuple[Outputs, msgspec.Raw]:
        if self._process is None:
            self._greet()
        numbers = sum(len(track.param.data) * len(track.gradients) for track in case.tracks())
        line = self._exchange(
            self.capabilities().protocol,
            _patience(case),
            max(REPLY_LIMIT, _BYTES_PER_NUMBER * numbers),
            request="case",
            profile=profile,
            case=case,
            **more,
        )
        if line.startswith(b"{") and (found := _NOT_FINITE.search(line)):
            raise PortError(f"the port returned NaN or inf, written as {found[1].decode()}")
        if (answered := self._envelope(line).id) != case.id:
            raise self._stop(_stray(line, f'its "id" is {answered!r}, and not {case.id!r}'))
        answer = _decode(line, _Answer)
        if answer.not_covered is not None:
            raise NotCovered(_printable(answer.not_covered))
        if answer.error is not None:
            raise PortError(_printable(f"the port reported an error: {answer.error}"))
        if answer.outputs is None:
            raise PortError('the reply has none of "outputs", "error" and "not_covered"')
        outputs = [{name: x.numpy() for name, x in step.items()} for step in answer.outputs]
        return outputs, answer.saved

    def _greet(self) -> Capabilities:
        try:
            # The reply picks the version.
            line = self._exchange(1, 1, REPLY_LIMIT, request="capabilities")
            if (version := self._envelope(line).protocol) is None:
                raise PortError(_stray(line, 'it has no "protocol"'))
            if version not in PROTOCOL_VERSIONS:
                raise PortError(f"the port speaks protocol {version}, and not 1 or 2")
            claims = _decode(line, _Greeting, strict=False).capabilities
        except PortError as error:
            raise self._stop(str(error)) from None
        self._claims = replace(
            claims,
            protocol=version,
            name=_printable(claims.name, 80),
            version=_printable(claims.version, 80),
        )
        return self._claims

    def _exchange(self, protocol: int, patience: float, limit: int, **request: Any) -> bytes:
        if self._fatal:
            raise PortStopped(self._fatal)
        self._process = self._process or LineProcess(self.command)
        try:
            return self._process.exchange(
                msgspec.json.encode({"protocol": protocol} | request),
                self.timeout * patience,
                limit,
            )
        except ProcessError as error:
            self.close()
            self._crashes += 1
            if isinstance(error, ProcessEnded) and self._crashes < _CRASH_LIMIT:
                raise PortError(_printable(str(error))) from None
            raise self._stop(str(error)) from None

    def _envelope(self, line: bytes) -> _Envelope:
        """After a line that is no reply, later ones cannot be matched with their requests."""
        try:
            envelope = msgspec.json.decode(line, type=_Envelope, strict=False)
        except (ValueError, RecursionError) as error:
            raise self._stop(_stray(line, str(error))) from None
        if envelope.request is not None:
            raise self._stop("the port echoed its input, where it should reply")
        return envelope

    def _stop(self, cause: str) -> PortStopped:
        self.close()
        self._fatal = _printable(cause)
        return PortStopped(self._fatal)


def _leg(case: Case, start: int, end: int, params: dict[str, Floats]) -> Case:
    """The steps after `start`, up to `end`. It does not say how many came before."""
    schedule = {name: values[start:end] for name, values in case.schedule.items()}
    whole = replace(case, resume_after=[], schedule=schedule)
    if case.param is not None:
        return replace(whole, param=Array.of(params["update"]), gradients=case.gradients[start:end])
    parameters = [
        replace(each, param=Array.of(params[each.name]), gradients=each.gradients[start:end])
        for each in case.parameters
    ]
    return replace(whole, parameters=parameters)


def _patience(case: Case) -> float:
    """A step costs about the cube of each length, and a call as much as a length of 30 does."""
    work = 0
    for track in case.tracks():
        shape = track.param.shape
        lengths = [math.prod(shape)] if case.algorithm == "full_matrix_adagrad" else shape
        size = case.options.get("block_size")
        limit = size if isinstance(size, int) else math.inf
        cubes = sum(length * min(length, limit) ** 2 for length in lengths)
        work += len(track.gradients) * int(cubes + 30**3)
    return max(1, work / _SMALL_WORK)


def _decode[T](line: bytes, kind: type[T], strict: bool = True) -> T:
    """Unless `strict`, it takes 1.0 for an integer."""
    try:
        return msgspec.json.decode(line, type=kind, strict=strict)
    except ValueError as error:
        raise PortError(_printable(f"the reply does not follow the protocol: {error}")) from None


def _stray(line: bytes, fault: str) -> str:
    excerpt = line[:120].decode(errors="replace").rstrip()
    return (
        f"the port printed {excerpt!r}, which is not a reply ({fault}). Standard output takes one "
        "JSON object on one line for each request: send logs to standard error"
    )


def _printable(text: str, limit: int = _TEXT_LIMIT) -> str:
    """A port's text, cut short, and with nothing that a terminal would act on."""
    kept = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text[:limit])
    return "".join(kept) + "…" * (len(text) > limit)

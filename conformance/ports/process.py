"""A child process that answers each line with a line, within limits of time and size."""

import atexit
import codecs
import contextlib
import os
import signal
import subprocess
import sys
import threading
from typing import IO, Any, cast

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

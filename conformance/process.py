"""A child process that answers each line with a line, within limits of time and size."""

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


class ProcessError(Exception):
    """The child gave no usable line. It has been stopped."""


class LineProcess:
    """Runs a shell command in a process group of its own, all of which `close` ends."""

    def __init__(self, command: str, timeout: float) -> None:
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, shell=True, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self._stdin, self._stdout, self._stderr = cast(
            tuple[IO[bytes], ...], (self._child.stdin, self._child.stdout, self._child.stderr)
        )
        self._timeout, self._stderr_tail, self._closed = timeout, b"", False
        self._drain = _start(self._keep_stderr_tail)
        self._talk: threading.Thread | None = None
        self._signals = _exit_on_termination()

    def exchange(self, request: bytes) -> bytes:
        # A thread does the blocking, since a child can stall a write as well as a read.
        replies: list[bytes] = []
        self._talk = _start(lambda: replies.append(self._write_and_read(request)))
        self._talk.join(self._timeout)
        if not replies:
            raise self._failure(
                f"gave no reply within {self._timeout:g} s. It must end each reply with a newline "
                "and flush standard output; if it is just slow, raise the time limit"
            )
        if len(replies[0]) > REPLY_LIMIT:
            raise self._failure(f"sent a reply longer than the limit of {REPLY_LIMIT >> 20} MiB")
        if not replies[0]:
            raise self._failure(f"{self._ending()} without a reply")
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
            for number in self._signals:
                signal.signal(number, signal.SIG_DFL)
        self._release(self._talk, self._stdin, self._stdout)
        self._release(self._drain, self._stderr)

    def _write_and_read(self, request: bytes) -> bytes:
        with contextlib.suppress(OSError):  # It has left, but may have said something first.
            self._stdin.write(request + b"\n")
            self._stdin.flush()
        return self._stdout.readline(REPLY_LIMIT + 1)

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

    def _failure(self, cause: str) -> ProcessError:
        self.close(patient=False)
        tail = self._stderr_tail.decode(errors="replace").strip()
        return ProcessError(f"the port {cause}" + (f". Its standard error: {tail}" if tail else ""))

    def _kill(self) -> None:
        if sys.platform == "win32":
            subprocess.run(f"taskkill /F /T /PID {self._child.pid}", capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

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


def _exit_on_termination() -> list[int]:
    """Make fatal signals unwind the stack: the child's own group does not receive them."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return []
    fatal = (signal.SIGTERM, signal.SIGHUP)
    numbers: list[int] = [n for n in fatal if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    return numbers

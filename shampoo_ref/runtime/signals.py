"""Keep signal handlers and other threads from seeing half a step, or from interrupting a write."""

import ctypes
import importlib
import importlib.util
import itertools
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any, Self

# `signal`'s own functions convert each handler to an enum, which takes longer than a small step.
_signal: Any = importlib.import_module("_signal") if importlib.util.find_spec("_signal") else signal
_NUMBERS = tuple(map(int, signal.valid_signals()))

# Setting a Python handler removes one that C code has put in front of it, as faulthandler does.
_Action = ctypes.c_char * 256  # Room for any platform's struct sigaction.
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0


class StepLock:
    """It makes other threads wait for a step. A copy of an optimizer gets a lock of its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        return StepLock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def comes_from_a_handler(error: BaseException) -> bool:
    """Python calls a signal handler with the frame that it has interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is interrupted for argument in arguments):
                return True
    return False


class HeldSignals:
    """A context at whose end the Python handlers run, for the signals that arrived inside it.

    A handler that raised just anywhere could leave a library in the step's own mode, with its
    gradients off for example. So the whole step is inside, and only `let_through` opens it.
    """

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, Any], Any]] = {}
        self.actions: dict[int, Any] = {}
        self.arrived: dict[int, Any] = {}
        self.is_open = False
        self.catch = self._catch  # One object, by which to know it again.

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():  # Only it runs handlers.
            return self
        try:
            self._hold()
        except BaseException:  # From a handler that was not yet held.
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:  # From a handler that was back already.
            self._restore()
            raise
        finally:
            self._deliver()

    def let_through[T](self, function: Callable[[], T]) -> T:
        """Call a function that may be abandoned at any point, and let handlers run meanwhile."""
        if threading.current_thread() is not threading.main_thread():
            return function()
        try:
            self._deliver()
            self.is_open = True
            return function()
        finally:
            self.is_open = False

    def _hold(self) -> None:
        """Apart, since in Python 3.14 a `try` around this loop misses an exception at its jump."""
        for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
            if callable(handler):
                _sigaction(number, None, self.actions.setdefault(number, _Action()))
                self.handlers[number] = handler
                _signal.signal(number, self.catch)

    def _catch(self, number: int, frame: Any) -> None:
        if not self.is_open:
            self.arrived[number] = frame
            return
        self.is_open = False  # If the handler raises, the rest wait until all is put back.
        self.handlers[number](number, frame)
        self.is_open = True

    def _restore(self) -> None:
        for number, handler in self.handlers.items():
            if _signal.getsignal(number) is self.catch:  # A handler may have set another.
                _signal.signal(number, handler)
                _sigaction(number, self.actions[number], None)

    def _deliver(self) -> None:
        if self.arrived:
            number = next(iter(self.arrived))
            try:
                self.handlers[number](number, self.arrived.pop(number))
            finally:  # One handler's exception must not lose another's signal.
                self._deliver()

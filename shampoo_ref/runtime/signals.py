"""Make signal handlers wait, so that they see a step whole, and cannot interrupt it."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from typing import Any

# `signal`'s own functions convert each handler to an enum, which takes longer than a small step.
_NUMBERS = tuple(map(int, signal.valid_signals()))


class HeldSignals:
    """A context at whose end the Python handlers run, for the signals that arrived inside it."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, Any], Any]] = {}
        self.arrived: dict[int, Any] = {}
        self.holding = False

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # Only it runs handlers.
            return
        for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True):
            if callable(handler):
                self.handlers[number] = handler
                _signal.signal(number, self._stand_in)
        self.holding = True

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self.handlers.items():
                _signal.signal(number, handler)
        finally:
            self.holding = False
            self._deliver()

    def _stand_in(self, number: int, frame: Any) -> None:
        """An exception during the swap can leave this in place. It then only passes signals on."""
        if self.holding:
            self.arrived[number] = frame
        else:
            self.handlers[number](number, frame)

    def _deliver(self) -> None:
        if self.arrived:
            number = next(iter(self.arrived))
            try:
                self.handlers[number](number, self.arrived.pop(number))
            finally:  # One handler's exception must not lose another's signal.
                self._deliver()

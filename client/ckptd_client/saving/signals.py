"""Holding back signal handlers while a save is being set in motion."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_PATIENCE_SECONDS = 1.0


class HeldSignals:
    """A handler can raise between any two bytecodes, as between sending a buffer and noting that
    it was sent. Inside this block they do not run. They run on leaving it, and may then save.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, tuple[float, FrameType | None]] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        # Ctrl-C's last, since it may raise as soon as it is back.
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)
        for number in reversed(self._handlers):
            self._deliver(number)

    def allow_interrupt(self) -> None:
        """At a point where raising is safe, let through a Ctrl-C that has waited long enough."""
        held = self._pending.get(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        if held and is_main and time.monotonic() - held[0] > _PATIENCE_SECONDS:
            self._deliver(signal.SIGINT)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._pending.setdefault(number, (time.monotonic(), frame))

    def _deliver(self, number: int) -> None:
        if held := self._pending.pop(number, None):
            self._handlers[number](number, held[1])

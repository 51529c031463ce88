"""Running a check on a thread of its own, so that a hung mount or GPU cannot hang the command."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import TypeVar

from ckptd.errors import CheckpointError

T = TypeVar("T")

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How long a check may go on after a signal. Launchers send SIGKILL 30 s after SIGTERM.
_GRACE_SECONDS = 10.0


class Watchdog:
    """Gives up on work that makes no progress for `seconds`. The thread is left behind."""

    def __init__(self, seconds: float) -> None:
        self.signal: int | None = None
        self._seconds = seconds
        self._signalled_at = math.inf
        self._deadlines: dict[threading.Thread, float] = {}
        self._abandoned: list[threading.Thread] = []

    def catch_signals(self) -> None:
        """From now on only note a signal, so that all ranks can stop and clean up together."""

        def note(number: int, _: object) -> None:
            if self.signal is None:
                self.signal, self._signalled_at = number, time.monotonic()

        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                signal.signal(number, note)

    def run(self, work: Callable[[], T]) -> T:
        result: futures.Future[T] = futures.Future()

        def attempt() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        thread = threading.Thread(target=attempt, name="ckpt-doctor", daemon=True)
        start = time.monotonic()
        self._deadlines[thread] = start + self._seconds
        thread.start()
        while futures.wait([result], 0.1).not_done:
            is_late = time.monotonic() > max(start, self._signalled_at) + _GRACE_SECONDS
            if is_late or time.monotonic() > self._deadlines[thread]:
                self._abandoned.append(thread)
                raise CheckpointError(
                    "It did not stop when interrupted."
                    if is_late
                    else f"It made no progress for {self._seconds:g} s. If it is only slow, raise "
                    "--timeout."
                )
        return result.result()

    def progress(self) -> None:
        """Renew the calling check's deadline, or raise if the check should stop."""
        if self.signal or threading.current_thread() in self._abandoned:
            raise CheckpointError("Interrupted.")
        self._renew(self._seconds)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lift the deadline for a wait that has its own."""
        self._renew(math.inf)
        try:
            yield
        finally:
            self._renew(self._seconds)

    def wait_for_abandoned(self, seconds: float) -> None:
        """Give checks that were given up on a last chance to close their Clients."""
        deadline = time.monotonic() + seconds
        for thread in list(self._abandoned):
            thread.join(max(deadline - time.monotonic(), 0))

    def has_stuck_threads(self) -> bool:
        return any(thread.is_alive() for thread in self._abandoned)

    def _renew(self, seconds: float) -> None:
        self._deadlines[threading.current_thread()] = time.monotonic() + seconds

"""A deadline for calls into a driver, which cannot be interrupted.

Behind a stuck collective nearly any CUDA call can block for good, even one that only queues work.
So each runs on a thread of its own, which the caller can leave behind.
"""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from ckptd.errors import CheckpointError
from ckptd.threads import start_or_run

T = TypeVar("T")
# Each wake-up takes the GIL from training.
_POLL_SECONDS = 0.005


class DeviceTimeoutError(CheckpointError):
    """A device made no progress within the timeout."""


class Watchdog:
    def __init__(self, name: str, timeout: float, while_waiting: Callable[[], None]) -> None:
        self._name = name
        self._timeout = timeout
        self._while_waiting = while_waiting
        # Calls that their callers have stopped waiting for. Later calls run after them.
        self._left_behind: list[futures.Future[Any]] = []
        self._is_stuck = False

    def call(self, work: Callable[[], T], has_progressed: Callable[[], bool] = bool) -> T:
        """Return what `work` returns. The deadline starts anew whenever `has_progressed`."""

        def poll() -> bool:
            self._while_waiting()
            return has_progressed()

        future, thread = self._start(work)
        try:
            self._wait(future, thread, poll)
        finally:
            future.cancel()  # If it has yet to begin.
        return future.result()

    def call_eventually(self, work: Callable[[], None]) -> None:
        """Run `work` whenever the device allows, and wait for it only if the device responds."""
        is_stuck = self._is_stuck and self._unfinished()
        future, thread = self._start(work)
        if not is_stuck:
            with suppress(DeviceTimeoutError):
                self._wait(future, thread, bool)
                future.result()

    def _start(self, work: Callable[[], T]) -> tuple[futures.Future[T], threading.Thread]:
        future: futures.Future[T] = futures.Future()
        earlier = self._unfinished()

        def run() -> None:
            futures.wait(earlier)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        start_or_run(thread := threading.Thread(target=run, name="ckptd-device", daemon=True))
        return future, thread

    def _wait(
        self, future: futures.Future[Any], thread: threading.Thread, poll: Callable[[], bool]
    ) -> None:
        deadline = time.monotonic() + self._timeout
        try:
            while thread.is_alive():
                thread.join(_POLL_SECONDS)
                if poll():
                    deadline = time.monotonic() + self._timeout
                elif time.monotonic() > deadline and not future.done():
                    raise DeviceTimeoutError(
                        f"{self._name} did not finish its queued work in {self._timeout:g} s. Look "
                        "for a stuck collective or kernel, or raise timeout."
                    )
        except BaseException as error:
            self._left_behind.append(future)
            self._is_stuck = isinstance(error, DeviceTimeoutError | KeyboardInterrupt)
            raise

    def _unfinished(self) -> list[futures.Future[Any]]:
        return [future for future in self._left_behind if not future.done()]

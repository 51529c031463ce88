"""A save after its call has returned: the thread that finishes staging and waits for the end."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from ckptd import protocol
from ckptd.catalog.listing import Checkpoint
from ckptd.errors import CheckpointError, SaveError, encodable
from ckptd.storage import Place
from ckptd_client.link.handover import Handover
from ckptd_client.link.link import Link
from ckptd_client.saving.save import Save
from ckptd_client.saving.signals import HeldSignals
from ckptd_client.staging.snapshot import Staged
from ckptd_client.staging.stager import Stager

_log = logging.getLogger("ckptd")


class EndedError(Exception):
    """The save has failed elsewhere, so there is no point in staging more of it."""


class Route(NamedTuple):
    """What all the saves of one Client share."""

    root: Place
    rank: int
    link: Link
    stager: Stager
    # The daemon's warnings that have been logged, since it repeats them at every commit.
    warned: set[str]


class Flight:
    def __init__(self, route: Route, signals: HeldSignals, start: float) -> None:
        # The checkpoint's, once the call has been checked.
        self.name = ""
        self.start = start
        self.returned = threading.Event()
        self.id = route.link.next_id
        self.handover: Handover = route.link.open_save()
        # Stands in for Thread.join, which takes a live thread for dead if it is interrupted.
        self.landed = threading.Event()
        self.committed: futures.Future[bool] = futures.Future()
        self._route = route
        self._signals = signals
        # Why this rank gave up. It says more than a timeout that the daemon may report first.
        self._own_reason = ""

    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        part, buffer = staged.part, staged.slot.buffer
        message = protocol.Part(
            self.handover.counter, part.number, buffer.id, part.shard, staged.sums, self.name
        )
        self._route.link.lend(self.handover, message, buffer.fd, release)

    def allow_interrupt(self) -> None:
        self._signals.allow_interrupt()

    def check(self) -> None:
        self.allow_interrupt()
        if self.handover.result:
            raise EndedError

    def abandon(self, error: BaseException) -> None:
        cause = str(error).rstrip(".") if isinstance(error, CheckpointError) else repr(error)
        reason = encodable(f"rank {self._route.rank} could not stage it: {cause}")
        self._own_reason = "" if isinstance(error, EndedError) else reason
        self._route.link.conclude(self.handover, protocol.Abandon(self.handover.counter, reason))

    def take_off(self, seal: protocol.Seal, nbytes: int, previous: Save | None) -> None:
        self.save = Save(seal.request.step, nbytes)

        def fly() -> None:
            try:
                self._stage(seal)
                self.handover.ended.wait()
                self.committed.set_result(isinstance(self.handover.result, protocol.Committed))
                futures.wait([previous] if previous else [])  # Saves resolve in order.
                self._resolve()
            finally:
                self.landed.set()

        # Not a daemon thread: the interpreter waits for it, and so for the commit, at exit.
        self.thread = threading.Thread(target=fly, name="ckptd-save", daemon=False)
        self.thread.start()

    def _stage(self, seal: protocol.Seal) -> None:
        try:
            self._route.stager.finish()
            self._route.link.conclude(self.handover, seal)
            self._route.stager.report_stall()
        except Exception as error:
            self.abandon(error)
        (self.handover.sent if self.handover.last is seal else self.handover.ended).wait()
        if isinstance(self.handover.result, protocol.Failed):
            self.save.staged.set_exception(self._failure(self.handover.result))
        else:
            self.save.staged_seconds = time.monotonic() - self.start
            self.save.staged.set_result(None)

    def _resolve(self) -> None:
        if isinstance(result := self.handover.result, protocol.Committed):
            self._log_warnings(result.warnings)
            self._log_figures()
            path = self._route.root / result.folder
            self.save.set_result(Checkpoint(path, self.save.step, result.metrics, self.id))
        elif result:
            _log.error("%s", failure := self._failure(result))
            self.save.set_exception(failure)

    def _log_warnings(self, warnings: list[str]) -> None:
        for warning in warnings:
            if self._route.rank == 0 and warning not in self._route.warned:
                self._route.warned.add(warning)
                _log.warning("%s", warning)

    def _log_figures(self) -> None:
        save, rank = self.save, self._route.rank
        save.durable_seconds = time.monotonic() - self.start
        self.returned.wait()
        _log.info(
            "step %d, rank %d: %.1f MB, blocked %.3f s, staged %.3f s, durable %.3f s, %.2f GB/s",
            *(save.step, rank, save.nbytes / 1e6, save.blocked_seconds, save.staged_seconds),
            *(save.durable_seconds, save.nbytes / save.durable_seconds / 1e9),
        )

    def _failure(self, failed: protocol.Failed) -> SaveError:
        return SaveError(
            f"The save of step {self.save.step} failed: {self._own_reason or failed.reason}."
        )

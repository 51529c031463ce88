"""The course of a save in the trainer: flatten, stage, hand over, and hear how it ended."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ckptd import protocol
from ckptd.catalog.listing import Checkpoint
from ckptd.errors import CheckpointError, SaveError
from ckptd_client.link.handover import Handover
from ckptd_client.link.link import Link
from ckptd_client.ranks import Ranks
from ckptd_client.saving.request import check_size, make_attachments, make_request
from ckptd_client.saving.save import Save
from ckptd_client.staging.snapshot import Staged
from ckptd_client.staging.stager import Stager
from ckptd_client.state.collector import collector_paused
from ckptd_client.state.flatten import flatten

_log = logging.getLogger("ckptd")


class _Flight(NamedTuple):
    save: Save
    handover: Handover
    thread: threading.Thread


class _ToDaemon(NamedTuple):
    link: Link
    handover: Handover

    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        part, buffer = staged.part, staged.slot.buffer
        message = protocol.Part(
            self.handover.counter, part.number, buffer.id, part.shard, staged.sums
        )
        self.link.lend(self.handover, message, buffer.fd, release)

    def check(self) -> None:
        if self.handover.result:
            raise _EndedError


class _Rehearsal(NamedTuple):
    """Lets `prepare` go through all of staging without a save."""

    link: Link

    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        release()

    def check(self) -> None:
        if self.link.is_stuck():
            raise SaveError("The daemon has stopped responding, and still holds the buffers.")


class _EndedError(Exception):
    """The save has failed elsewhere, so there is no point in staging more of it."""


class Saver:
    def __init__(self, root: Path, ranks: Ranks, link: Link, stager: Stager, overlap: bool) -> None:
        self._root = root
        self._ranks = ranks
        self._link = link
        self._stager = stager
        self._overlap = overlap
        self._flights: list[_Flight] = []
        self._busy = threading.Lock()
        self._warned: set[str] = set()

    def prepare(self, state: Mapping[str, Any]) -> None:
        with self._turn():
            flat = flatten(state, self._ranks, self._overlap)
            self.join()  # Or their buffers would be allocated a second time.
            self._stager.begin(self._stager.plan(flat), flat, _Rehearsal(self._link))
            self._stager.finish()

    @collector_paused()
    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        metrics: Mapping[str, Any] | None,
        files: Mapping[str, bytes] | None,
        name: str | None,
        overwrite: bool,
    ) -> Save:
        with self._turn():
            # Even a refused save takes its number, so that all ranks go on counting alike.
            handover = self._link.open_save()
            try:
                request = make_request(step, metrics, name, overwrite)
                attachments = make_attachments(files)
                flat = flatten(state, self._ranks, self._overlap)
                check_size(flat.items, attachments)
                plan = self._stager.plan(flat)
                seal = protocol.Seal(
                    handover.counter,
                    len(plan.parts),
                    request,
                    flat.items,
                    plan.divisions,
                    attachments,
                )
                is_staged = not self._stager.begin(plan, flat, _ToDaemon(self._link, handover))
                if is_staged:
                    self._link.conclude(handover, seal)
            except _EndedError as error:
                is_staged = True
                self._abandon(handover, error)
            except BaseException as error:
                self._abandon(handover, error)
                raise
            save = Save(request.step)
            previous = self._flights[-1].thread if self._flights else None
            # Not a daemon thread: the interpreter waits for it, and so for the commit, at exit.
            thread = threading.Thread(
                target=self._see_through, args=(save, handover, seal, previous), daemon=False
            )
            thread.start()
            self._flights.append(_Flight(save, handover, thread))
            if is_staged:
                save.staged.exception()
        # After this save has begun: ranks hear of a failure at different times, and one that
        # skipped a save for it would fall out of step.
        self.raise_unobserved(but=save)
        return save

    def join(self) -> None:
        for flight in self._flights:
            if flight.thread is not threading.current_thread():  # A done-callback may wait.
                flight.thread.join()

    def wait_for_votes(self) -> None:
        for flight in self._flights:
            flight.save.staged.exception()
            flight.handover.voted.wait()

    def raise_unobserved(self, but: Save | None = None) -> None:
        """Raise the oldest failure that nobody has seen, with the later ones as notes."""
        ended = [f for f in self._flights if f.save is not but and not f.thread.is_alive()]
        self._flights = [flight for flight in self._flights if flight not in ended]
        errors = [e for f in ended if not f.save.observed and (e := f.save.exception())]
        if errors:
            for later in errors[1:]:
                errors[0].add_note(str(later))
            raise errors[0]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise SaveError(
                "This Client is already inside save_async or prepare. Call them from one thread, "
                "and from a signal handler only set a flag."
            )
        try:
            if self._flights:
                self._flights[-1].save.staged.exception()
            yield
        finally:
            self._busy.release()

    def _see_through(
        self, save: Save, handover: Handover, seal: protocol.Seal, previous: threading.Thread | None
    ) -> None:
        try:
            self._stager.finish()
            self._link.conclude(handover, seal)
        except Exception as error:
            self._abandon(handover, error)
        was_sealed = handover.last is seal
        (handover.sent if was_sealed else handover.ended).wait()
        if isinstance(handover.result, protocol.Failed):
            save.staged.set_exception(_failure(save, handover.result))
        else:
            save.staged.set_result(None)
        handover.ended.wait()
        if previous:
            previous.join()  # Saves resolve in the order they were made.
        if isinstance(result := handover.result, protocol.Committed):
            for warning in set(result.warnings) - self._warned if self._ranks.rank == 0 else ():
                self._warned.add(warning)
                _log.warning("%s", warning)
            save.set_result(Checkpoint(self._root / result.folder, save.step, result.metrics))
        elif result:
            _log.error("%s", failure := _failure(save, result))
            save.set_exception(failure)

    def _abandon(self, handover: Handover, error: BaseException) -> None:
        cause = str(error).rstrip(".") if isinstance(error, CheckpointError) else repr(error)
        reason = f"rank {self._ranks.rank} could not stage it: {cause}"
        printable = reason.encode(errors="backslashreplace").decode()
        self._link.conclude(handover, protocol.Abandon(handover.counter, printable))


def _failure(save: Save, failed: protocol.Failed) -> SaveError:
    return SaveError(f"The save of step {save.step} failed: {failed.reason}.")

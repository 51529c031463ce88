"""A save during its call: flatten, plan, stage and hand over. And the saves still in flight."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any, NamedTuple

from ckptd import protocol
from ckptd.errors import SaveError
from ckptd.memo import Memo
from ckptd.storage import Place
from ckptd_client.link.link import Link
from ckptd_client.ranks import Ranks
from ckptd_client.saving.export import Exports
from ckptd_client.saving.flight import EndedError, Flight, Route
from ckptd_client.saving.removal import Removal
from ckptd_client.saving.request import (
    Call,
    check_contents,
    export_destination,
    make_attachments,
    make_request,
)
from ckptd_client.saving.save import Save
from ckptd_client.saving.signals import HeldSignals
from ckptd_client.staging.snapshot import Staged
from ckptd_client.staging.stager import Stager
from ckptd_client.state.collector import collector_paused
from ckptd_client.state.companions import companions
from ckptd_client.state.flatten import flatten

# Small saves can be written faster than they commit, and must not queue without end.
_MAX_IN_FLIGHT = 8


class _Rehearsal(NamedTuple):
    """Lets `prepare` go through all of staging without a save."""

    link: Link
    signals: HeldSignals

    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        release()

    def allow_interrupt(self) -> None:
        self.signals.allow_interrupt()

    def check(self) -> None:
        self.allow_interrupt()
        if self.link.is_stuck():
            raise SaveError("The daemon has stopped responding, and still holds the buffers.")


class Saver:
    def __init__(self, root: Place, ranks: Ranks, link: Link, stager: Stager) -> None:
        self._route = Route(root, ranks.rank, link, stager, warned=set())
        self._ranks = ranks
        self._link = link
        self._stager = stager
        self._memo = Memo()
        self._flights: list[Flight] = []
        self._last_committed: list[futures.Future[bool]] = []
        self._removals: list[Removal] = []
        self.exports = Exports(root)
        self._busy = threading.Lock()

    def prepare(self, state: Mapping[str, Any]) -> None:
        self.join()  # Or their buffers would be allocated a second time.
        with self._turn() as signals:
            flat = flatten(state, self._ranks, self._memo)
            if self._ranks.rank == 0:
                companions(state)
            self._stager.begin(self._stager.plan(flat), flat, _Rehearsal(self._link, signals))
            self._stager.finish()

    @collector_paused()
    def save(self, call: Call) -> Save:
        start = time.monotonic()
        with self._turn() as signals:
            # Even a refused save takes its number, so that all ranks go on counting alike.
            flight = Flight(self._route, signals, start)
            self._last_committed = [flight.committed]
            counter, has_more = flight.handover.counter, False
            try:
                if isinstance(call.metrics, Mapping):
                    self._stager.await_pinned(call.metrics.values())
                request, export_to = make_request(call), export_destination(call)
                flight.name, attachments = request.name, make_attachments(call.files)
                flat = flatten(call.state, self._ranks, self._memo)
                if self._ranks.rank == 0:
                    attachments = companions(call.state) | attachments
                else:
                    export_to = None
                for removal in self._removals:
                    removal.is_displaced |= removal.name == request.name
                check_contents(flat.items, attachments)
                plan = self._stager.plan(flat)
                attachments |= call.files_for_plan(plan) if call.files_for_plan else {}
                seal = protocol.Seal(
                    counter, len(plan.parts), request, flat.items, plan.divisions, attachments
                )
                seal.hold = export_to is not None
                has_more = self._stager.begin(plan, flat, flight)
                if not has_more:
                    self._link.conclude(flight.handover, seal)
            except BaseException as error:
                flight.abandon(error)
                if not isinstance(error, EndedError):
                    flight.committed.set_result(False)
                    raise
            previous = self._flights[-1].save if self._flights else None
            flight.take_off(seal, sum(part.size for part in plan.parts), previous)
            self._flights.append(flight)
            self._stager.last_staged = flight.save.staged
            if export_to:
                self.exports.begin(flight.save, flight.id, export_to, request.overwrite)
            try:
                if not has_more:
                    _await(flight.save.staged, signals)
            finally:
                flight.save.blocked_seconds = time.monotonic() - start
                flight.returned.set()
        # After this save has begun: ranks hear of a failure at different times, and one that
        # skipped a save for it would fall out of step.
        self.raise_unobserved(but=flight)
        return flight.save

    def remove(self, name: str) -> None:
        in_flight = [flight.committed for flight in self._flights if not flight.save.observed]
        self._removals = [removal for removal in self._removals if not removal.done.done()]
        earlier = [*in_flight, *self._last_committed, *(each.done for each in self._removals)]
        self._removals.append(Removal(self._route.root, name, earlier, self._link.next_id))

    def join(self) -> None:
        futures.wait([removal.done for removal in self._removals])
        flights = list(self._flights)
        if any(flight.thread is threading.current_thread() for flight in flights):
            futures.wait([flight.save for flight in flights])  # A done-callback is waiting.
        else:
            for flight in flights:
                flight.landed.wait()

    def wait_for_votes(self) -> None:
        for flight in self._flights:
            flight.save.staged.exception()
            flight.handover.voted.wait()

    def raise_unobserved(self, but: Flight | None = None) -> None:
        """Raise the oldest failure that nobody has seen, with the later ones as notes."""
        errors = []
        for flight in [f for f in self._flights if f is not but and f.landed.is_set()]:
            self._flights.remove(flight)
            if not flight.save.observed and (error := flight.save.exception()):
                errors.append(error)
        if errors:
            for later in errors[1:]:
                errors[0].add_note(str(later))
            raise errors[0]

    @contextmanager
    def _turn(self) -> Iterator[HeldSignals]:
        with HeldSignals() as signals:
            if not self._busy.acquire(blocking=False):
                raise SaveError("This Client is already inside save_async. Save from one thread.")
            try:
                if self._stager.last_staged:
                    _await(self._stager.last_staged, signals)
                if len(self._flights) >= _MAX_IN_FLIGHT:
                    _await(self._flights[-_MAX_IN_FLIGHT].committed, signals)
                yield signals
            finally:
                self._busy.release()


def _await(future: futures.Future[Any], signals: HeldSignals) -> None:
    while futures.wait([future], 0.1).not_done:
        signals.allow_interrupt()

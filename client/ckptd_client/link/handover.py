"""Saves as the link sees them: all that it would take to hand them to another daemon."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckptd import protocol
from ckptd_client.link.connection import Outgoing


@dataclass
class Lent:
    """A part whose memory belongs to the daemon until it is released."""

    message: protocol.Part
    fd: int
    release: Callable[[], None]


class Handover:
    """The link's lock guards all but the events."""

    def __init__(self, counter: int) -> None:
        self.counter = counter
        self.lent: dict[int, Lent] = {}
        self.durable: list[protocol.Part] = []
        self.last: protocol.Seal | protocol.Abandon | None = None
        self.result: protocol.Committed | protocol.Failed | None = None
        self.active_at = time.monotonic()
        self.daemons_lost = 0
        # Each of these is also set when the save ends.
        self.sent = threading.Event()
        self.voted = threading.Event()
        self.ended = threading.Event()

    @property
    def is_over(self) -> bool:
        return self.result is not None and self.last is not None and not self.lent

    @property
    def has_begun(self) -> bool:
        """Whether the daemon has been given anything of this save."""
        return bool(self.lent or self.durable or self.last)

    def messages(self) -> Iterator[Outgoing]:
        yield from ((part, ()) for part in self.durable)
        yield from ((lent.message, [lent.fd]) for lent in self.lent.values())
        if self.last:
            yield self.last, ()

    def release(self, number: int, sums: bytes | None) -> None:
        lent = self.lent.pop(number)
        if sums is not None:
            lent.message.sums = sums
            self.durable.append(lent.message)
        lent.release()

    def end(self, result: protocol.Committed | protocol.Failed) -> None:
        self.result = self.result or result
        for event in (self.sent, self.voted, self.ended):
            event.set()


class Handovers(dict[int, Handover]):
    """The saves that a daemon may still need, by counter, oldest first."""

    def fail_all(self, reason: str) -> None:
        for save in self.values():
            save.end(protocol.Failed(save.counter, reason))

    def drop_if_over(self, save: Handover) -> None:
        if save.is_over:
            self.pop(save.counter, None)

    def drop_ended(self) -> None:
        """With no daemon connected, nobody reads what was lent for a save that has ended."""
        for save in [save for save in self.values() if save.result]:
            for number in list(save.lent):
                save.release(number, None)
            del self[save.counter]

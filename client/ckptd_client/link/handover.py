"""One save as the link sees it: all that it would take to hand the save to another daemon."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckptd import protocol

Outgoing = tuple[protocol.Message, int | None]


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

    def messages(self) -> Iterator[Outgoing]:
        yield from ((part, None) for part in self.durable)
        yield from ((lent.message, lent.fd) for lent in self.lent.values())
        if self.last:
            yield self.last, None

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

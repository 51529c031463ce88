"""Instant restart: reading a dead trainer's buffers, and then taking them over."""

import fcntl
from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptd.format.names import SaveId
from ckptd.protocol import Kept
from ckptd_client.ranks import Ranks
from ckptd_client.staging.buffer import Buffer


class Inheritance:
    """Lasts for one load. Any rank may read a buffer, and its own rank's successor gets it."""

    def __init__(self, recall: Callable[[SaveId], Iterable[tuple[Kept, int]]]) -> None:
        self._recall = recall
        self._buffers: list[tuple[int, Buffer]] = []

    def images(self, save_id: SaveId) -> dict[str, memoryview]:
        """The memory that held each shard, by path. It has yet to be verified."""
        self.close()
        images = {}
        for kept, fd in self._recall(save_id):
            with suppress(OSError):
                buffer = Buffer(fd)
                if buffer.lock(fcntl.LOCK_SH):
                    self._buffers.append((kept.rank, buffer))
                    images[kept.path] = buffer.bytes
                else:
                    buffer.close()
        return images

    def claim(self, ranks: Ranks) -> list[Buffer]:
        """On all ranks, once they have read. Returns what this one may now write to."""
        ranks.each(lambda: self._close_unless(lambda rank, _: rank == ranks.rank))
        self._close_unless(lambda _, buffer: buffer.lock(fcntl.LOCK_EX))
        claimed, self._buffers = self._buffers, []
        return [buffer for _, buffer in claimed]

    def close(self) -> None:
        self._close_unless(lambda *_: False)

    def _close_unless(self, stays: Callable[[int, Buffer], bool]) -> None:
        for rank, buffer in list(self._buffers):
            if not stays(rank, buffer):
                self._buffers.remove((rank, buffer))
                buffer.close()

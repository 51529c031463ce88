"""Instant restart: the last committed parts of trainers that died, kept for their successors.

Storage has all of these bytes, so any of them can be dropped at any time.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptd import host, protocol
from ckptd.daemon.limits import Limits
from ckptd.errors import encodable
from ckptd.format.names import SaveId
from ckptd.storage import Place

_CHECK_SECONDS = 0.1


class Origin(NamedTuple):
    root: Place
    id: SaveId
    rank: int
    limits: Limits


class _Share(NamedTuple):
    origin: Origin
    fds: dict[str, int]
    nbytes: int
    since: float


class Keeper:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._shares: list[_Share] = []
        self._minder: asyncio.Task[None] | None = None

    def keep(self, origin: Origin, fds: dict[str, int]) -> None:
        """`fds` are by the path of their shard, and stay the caller's to close."""
        ours = {}
        for path, fd in fds.items() if self._seconds > 0 else ():
            with suppress(OSError):
                ours[path] = protocol.reopen(fd)
        if ours:
            nbytes = sum(os.fstat(fd).st_size for fd in ours.values())
            self._shares.append(_Share(origin, ours, nbytes, time.monotonic()))
            if self._minder is None or self._minder.done():
                self._minder = asyncio.create_task(self._mind())

    def recall(self, root: Place, save_id: SaveId) -> Iterator[tuple[protocol.Kept, int]]:
        for origin, fds, _, _ in self._shares:
            if (origin.root, origin.id) == (root, save_id):
                yield from ((protocol.Kept(origin.rank, path), fd) for path, fd in fds.items())

    def nbytes(self) -> int:
        return sum(share.nbytes for share in self._shares)

    def describe(self) -> list[tuple[str, str, int, int]]:
        return sorted(
            (encodable(o.root), str(o.id), o.rank, nbytes) for o, _, nbytes, _ in self._shares
        )

    def drop(self, root: Place, why: str, save_id: SaveId | None = None) -> None:
        self._drop(lambda s: s.origin.root == root and save_id in (None, s.origin.id), why)

    async def _mind(self) -> None:
        while self._shares:
            await self._check()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _check(self) -> None:
        limits = {share.origin.limits for share in self._shares}
        is_scarce, lost = await asyncio.to_thread(_read_limits, limits)
        self._drop(lambda _: is_scarce, "memory is scarce")
        self._drop(lambda share: share.origin.limits in lost, "its container has ended")
        self._drop(lambda share: time.monotonic() - share.since > self._seconds, "time is up")

    def _drop(self, is_meant: Callable[[_Share], bool], why: str) -> None:
        for share in list(filter(is_meant, self._shares)):
            self._shares.remove(share)
            root, save_id, rank, _ = share.origin
            logging.info("dropping rank %d of %s in %s from memory: %s", rank, save_id, root, why)
            for fd in share.fds.values():
                # Freeing gigabytes is slow enough to hold up the event loop.
                asyncio.get_running_loop().run_in_executor(None, os.close, fd)


def _read_limits(limits: set[Limits]) -> tuple[bool, set[Limits]]:
    """Return whether memory is scarce anywhere, and which of `limits` can no longer be watched."""
    folders = [folder for each in limits for folder in each.folders]
    is_scarce = host.is_memory_scarce(host.membership(), others=folders)
    return is_scarce, {each for each in limits if each.are_lost()}

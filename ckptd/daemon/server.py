"""Accepting ranks, and deciding when the daemon may exit."""

import asyncio
import logging
import signal
import socket
import time

from ckptd.daemon import systemd
from ckptd.daemon.channel import Channel
from ckptd.daemon.node import Node
from ckptd.daemon.session import serve

_CHECK_SECONDS = 0.1
# A trainer that got the same signal is about to save one last time. Schedulers allow 30 s.
_LAST_SAVE_SECONDS = 25.0


class Server:
    def __init__(self, listener: socket.socket, node: Node, idle_seconds: float | None) -> None:
        self._listener = listener
        self._node = node
        self._idle_seconds = idle_seconds
        self._sessions: dict[asyncio.Task[None], Channel] = {}
        self._idle_since = time.monotonic()
        self._draining = False
        self._waits_for_ranks_until = 0.0
        self._changed = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._drain)
        self._listener.setblocking(False)
        loop.add_reader(self._listener, self._accept)
        systemd.notify("READY=1")
        systemd.feed_watchdog()
        while not self._may_exit():
            if self._draining or (self._idle_seconds is not None and not self._sessions):
                await asyncio.sleep(_CHECK_SECONDS)
            else:
                await self._changed.wait()
                self._changed.clear()
        loop.remove_reader(self._listener)
        for channel in self._sessions.values():
            channel.hang_up()
        await asyncio.gather(*self._sessions)

    def _accept(self) -> None:
        try:
            channel = Channel(self._listener.accept()[0])
        except OSError as error:
            logging.warning("could not accept a connection: %s", error)
            return
        session = asyncio.create_task(serve(channel, self._node))
        self._sessions[session] = channel
        session.add_done_callback(self._ended)

    def _ended(self, session: asyncio.Task[None]) -> None:
        del self._sessions[session]
        self._idle_since = time.monotonic()
        self._changed.set()

    def _drain(self) -> None:
        logging.info("exiting once the saves in flight have ended")
        systemd.notify("STOPPING=1")
        # A second signal ends the wait for saves that have not begun.
        self._waits_for_ranks_until = 0 if self._draining else time.monotonic() + _LAST_SAVE_SECONDS
        self._draining = True
        self._changed.set()

    def _may_exit(self) -> bool:
        if self._draining:
            expects_more = self._sessions and time.monotonic() < self._waits_for_ranks_until
            return not (self._node.jobs or expects_more)
        if self._idle_seconds is None or self._sessions or self._node.keeper.nbytes():
            return False
        return time.monotonic() - self._idle_since > self._idle_seconds

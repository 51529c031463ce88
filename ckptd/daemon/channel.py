"""One rank's socket, on the event loop. asyncio's own transports would drop the descriptors."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckptd import linux, protocol

T = TypeVar("T")


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._outbox: deque[protocol.Message] = deque()
        self._pidfd: int | None = None
        self.pid, self.uid = protocol.peer(sock)
        self.hung_up = False

    def end_with_process(self, claimed_pid: int) -> None:
        """End the input when the rank dies, even if a child of it still holds the socket."""
        # The two differ across PID namespaces. The end of the stream must then do.
        if claimed_pid == self.pid:
            with suppress(OSError):
                self._pidfd = linux.pidfd(self.pid)
                self._loop.add_reader(self._pidfd, self._end_input)

    async def receive(self, handle: Callable[[Any, list[int]], T]) -> T:
        """Pass the next message to `handle`, which must not keep its descriptors."""
        while not self.hung_up:
            try:
                with protocol.received(self._socket, protocol.FROM_CLIENT) as (message, fds):
                    return handle(message, fds)
            except BlockingIOError:
                readable = asyncio.Event()
                self._loop.add_reader(self._socket.fileno(), readable.set)
                try:
                    await readable.wait()
                finally:
                    self._loop.remove_reader(self._socket.fileno())
        raise EOFError

    def send(self, message: protocol.Message) -> None:
        """Never waits, and never fails: a save goes on without its rank."""
        if not (self._outbox and isinstance(message, protocol.Alive)):
            self._outbox.append(message)
            self._flush()

    def offer(self, message: protocol.Message, fd: int) -> None:
        """Send a descriptor that the rank can do without, if there is room for it now."""
        with suppress(OSError):
            protocol.send(self._socket, message, [fd])

    def hang_up(self) -> None:
        """Read no more. The rank hands over to the next daemon whatever this one has not seen."""
        self.hung_up = True
        self._end_input()

    def close(self) -> None:
        self._end_input()
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _flush(self) -> None:
        while self._outbox:
            try:
                protocol.send(self._socket, self._outbox[0])
            except BlockingIOError:
                self._loop.add_writer(self._socket.fileno(), self._flush)
                return
            except OSError:
                self._end_input()
            self._outbox.popleft()
        self._loop.remove_writer(self._socket.fileno())

    def _end_input(self) -> None:
        """Messages already sent can still be read. After them comes the end of the stream."""
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

"""One daemon's socket, and what has yet to be sent on it."""

import socket
from collections import deque
from collections.abc import Sequence

import msgspec

from ckptd import protocol

# A message, and the descriptors that go with it.
Outgoing = tuple[protocol.Message, Sequence[int]]


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.outbox: deque[Outgoing] = deque()
        self._sent_files: dict[str, bytes] = {}

    def send_next(self) -> protocol.Message:
        """Return what was sent. After an OSError it is still the next."""
        message, fds = self.outbox[0]
        if isinstance(message, protocol.Seal):
            protocol.send(self.socket, self._abridged(message))
            self._sent_files = message.attachments
        else:
            protocol.send(self.socket, message, fds)
        self.outbox.popleft()
        return message

    def _abridged(self, seal: protocol.Seal) -> protocol.Seal:
        """A tokenizer's files are megabytes, and the same at every save."""
        files = seal.attachments
        new = {path: data for path, data in files.items() if self._sent_files.get(path) is not data}
        return msgspec.structs.replace(seal, attachments=new, repeats=list(files.keys() - new))

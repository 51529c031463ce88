"""Asking the daemon for what dead trainers left of a checkpoint in its memory."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ckptd import launch, protocol
from ckptd.errors import SaveError
from ckptd.format.names import SaveId
from ckptd.storage import Place

_PATIENCE_SECONDS = 2.0


def recall(
    address: str | os.PathLike[str] | None, root: Place, save_id: SaveId
) -> Iterator[tuple[protocol.Kept, int]]:
    """Each descriptor is the caller's to close. Storage has it all too, so nothing is an error."""
    with (
        suppress(OSError, EOFError, SaveError, protocol.ProtocolError),
        launch.connect(address) as sock,
    ):
        sock.settimeout(_PATIENCE_SECONDS)
        protocol.send(sock, protocol.Recall(os.fsencode(root), save_id))
        while True:
            with protocol.received(sock, protocol.FROM_DAEMON) as (message, fds):
                if not (isinstance(message, protocol.Kept) and fds):
                    return
                yield message, protocol.reopen(fds[0])

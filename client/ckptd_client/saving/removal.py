"""`Client.remove`: deleting a checkpoint once the saves that displace it are safe."""

import logging
import threading
from concurrent import futures
from pathlib import Path

from ckptd.catalog.listing import entries
from ckptd.catalog.pruning import remove
from ckptd.errors import CheckpointError
from ckptd.format.names import SaveId
from ckptd.storage import Storage

_log = logging.getLogger("ckptd")


def remove_after(
    root: Path, name: str, earlier: list[futures.Future[bool]], next_save: SaveId
) -> futures.Future[bool]:
    """Each of `earlier` says whether a save committed. No save from `next_save` on is touched."""
    done: futures.Future[bool] = futures.Future()

    def run() -> None:
        try:
            if all(committed.result() for committed in earlier):
                _remove(Storage(root), name, next_save)
            else:
                _log.warning("%s is kept, since a save before its removal failed.", root / name)
        except (OSError, CheckpointError) as error:
            _log.error("Could not remove %s: %s", root / name, error)
        finally:
            done.set_result(True)

    threading.Thread(target=run, name="ckptd-remove", daemon=False).start()
    return done


def _remove(storage: Storage, name: str, next_save: SaveId) -> None:
    for entry in reversed(entries(storage)):
        # By now a later save may have taken the name, and moved this one aside.
        is_named = entry.path.name in (name, f"{name}.{entry.id}")
        if entry.id and is_named and not (entry.id.run == next_save.run and entry.id >= next_save):
            remove(storage, entry.path.name, entry.id)
            return

"""`Client.remove`: deleting a checkpoint once the saves that displace it are safe."""

import logging
import threading
from concurrent import futures

from ckptd.catalog.listing import entries
from ckptd.catalog.pruning import is_pinned, remove
from ckptd.errors import CheckpointError
from ckptd.format.names import SaveId
from ckptd.storage import Place, open_storage

_log = logging.getLogger("ckptd")


class Removal:
    def __init__(
        self, root: Place, name: str, earlier: list[futures.Future[bool]], next_save: SaveId
    ) -> None:
        """Each of `earlier` says whether a save committed. None from `next_save` on is touched."""
        self.name = name
        self.done: futures.Future[bool] = futures.Future()
        # Set if a later save takes the name, and so moves the one that is meant aside.
        self.is_displaced = False
        self._storage = open_storage(root)
        self._next_save = next_save
        threading.Thread(
            target=self._run, args=[earlier], name="ckptd-remove", daemon=False
        ).start()

    def _run(self, earlier: list[futures.Future[bool]]) -> None:
        path = self._storage.root / self.name
        try:
            if not all(committed.result() for committed in earlier):
                _log.warning("%s is kept, since a save before its removal failed.", path)
            elif not self._remove():
                _log.warning("%s was not removed: it is pinned, or is no checkpoint.", path)
        except (OSError, CheckpointError) as error:
            _log.error("Could not remove %s: %s", path, error)
        finally:
            self.done.set_result(True)

    def _remove(self) -> bool:
        for entry in reversed(entries(self._storage)):
            folder, later = entry.path.name, self._next_save
            is_named = folder == self.name or (
                (self.is_displaced or self._storage.is_bucket)
                and folder == f"{self.name}.{entry.id}"
            )
            if entry.id and is_named and not (entry.id.run == later.run and entry.id >= later):
                remove(self._storage, folder, entry.id)
                return not is_pinned(self._storage, folder)
        return self.is_displaced  # Then it has been overwritten.

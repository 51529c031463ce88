"""Holds: a checkpoint that is being exported is not deleted until that has ended.

A hold lapses unless it is renewed, so an exporter that dies keeps nothing for good.
"""

import time
from contextlib import suppress

from ckptd.catalog.commit import PRIVATE
from ckptd.format.names import SaveId
from ckptd.storage import Storage

HOLD_SECONDS = 900.0
_HOLDS = f"{PRIVATE}/holds"
# Checkpoints that would have been deleted, had they not been held.
_DOOMED = f"{PRIVATE}/doomed"


def hold(storage: Storage, save_id: SaveId) -> None:
    _note(storage, _HOLDS, save_id, b"%d" % (time.time() + HOLD_SECONDS))


def let_go(storage: Storage, save_id: SaveId) -> None:
    storage.remove(f"{_HOLDS}/{save_id}")


def defers_removal(storage: Storage, save_id: SaveId) -> bool:
    """If the checkpoint is held, leave its removal to whoever lets go, and return True."""
    if not _is_held(storage, save_id):
        return False
    _note(storage, _DOOMED, save_id, b"")
    return _is_held(storage, save_id)  # Or the holder has let go without seeing our note.


def overdue(storage: Storage) -> list[SaveId]:
    doomed = filter(None, map(SaveId.parse, storage.names(_DOOMED)))
    return [save_id for save_id in doomed if not _is_held(storage, save_id)]


def forget(storage: Storage, save_id: SaveId) -> None:
    for folder in (_HOLDS, _DOOMED):
        storage.remove(f"{folder}/{save_id}")


def _is_held(storage: Storage, save_id: SaveId) -> bool:
    with suppress(ValueError):
        return time.time() < int(storage.read(f"{_HOLDS}/{save_id}") or b"")
    return False


def _note(storage: Storage, folder: str, save_id: SaveId, data: bytes) -> None:
    storage.make_folder(folder)
    storage.put(f"{folder}/{save_id}", data, via=PRIVATE, durable=False)

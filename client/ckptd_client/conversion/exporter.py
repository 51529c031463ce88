"""The process behind `export_hf`. Its arguments: a root, a save's id, a destination, overwrite."""

import sys
from contextlib import suppress

import psutil

from ckptd.catalog.listing import entries
from ckptd.errors import CheckpointError, NotFoundError
from ckptd.format.names import SaveId
from ckptd.storage import Storage, open_storage
from ckptd_client.conversion.convert import convert
from ckptd_client.saving.export import holding


def main() -> None:
    root, text, dest, overwrite = sys.argv[1:]
    storage, save_id = open_storage(root), SaveId.parse(text)
    assert save_id
    with suppress(OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_BE, 7)
    try:
        with holding(storage, save_id):
            _export(storage, save_id, dest, bool(overwrite))
    except (CheckpointError, OSError) as error:
        sys.exit(str(error))


def _export(storage: Storage, save_id: SaveId, dest: str, overwrite: bool) -> None:
    # Twice, since a later save of the same name moves the checkpoint aside, once.
    for is_last_try in (False, True):
        found = [entry for entry in entries(storage) if entry.id == save_id]
        try:
            if not found:
                raise NotFoundError(f"It is no longer under {storage.root}.")
            convert(found[-1].checkpoint(), dest, to="hf", overwrite=overwrite)
            return
        except NotFoundError:
            if is_last_try:
                raise

"""The paths that frameworks save to may hold what their own saving left there."""

import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptd.catalog import pruning
from ckptd.catalog.listing import Checkpoint, entries_at, inspect
from ckptd.storage import Place, open_storage

# What stock saving would have written anew, and would now be taken for part of the checkpoint.
_SUPERSEDED = re.compile(
    r"(__\d+)?\.metadata|__\d+_\d+\.distcp|(adapter_|pytorch_)?model.*\.(safetensors|bin)"
    r"|(optimizer|scheduler|scaler|meta|common)\.pt|rng_state(_\d+)?\.pth|training_args\.bin"
    r"|model\.safetensors\.index\.json|metadata\.json"
)
_TAKING_SECONDS = 60.0


def is_ours(path: Place) -> bool:
    storage = open_storage(path)
    if storage.is_bucket and not storage.names(""):
        return bool(entries_at(storage))
    return inspect(storage, "") is not None


def reserve(path: Path) -> None:
    """Make the path exist at once. A checkpoint is published over an empty folder."""
    if not (path.is_symlink() or path.exists()):
        open_storage(path).make_folder("")


def release(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


def take(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Move a checkpoint that was published beside its path, because that was taken.

    A file there is replaced. Of a folder, what the checkpoint does not supersede moves in with it.
    """
    storage, aside = open_storage(path.parent), checkpoint.path.name
    if not ((entry := inspect(storage, aside)) and entry.id == checkpoint.id):
        return replace(checkpoint, path=path)  # A later save of that path has replaced it.
    if path.is_symlink() or storage.is_file(path.name):
        storage.remove(path.name)
    elif (holder := inspect(storage, path.name)) and holder.order < entry.order:
        remove(path)  # It came from beside the path too, after this one was published.
    if is_ours(path):
        raise FileExistsError("a later or a pinned checkpoint is there")
    ours = storage.names(aside)
    for name in storage.names(path.name):
        if name not in ours and not _SUPERSEDED.fullmatch(name):
            storage.move(f"{path.name}/{name}", f"{aside}/{name}")
        elif storage.is_file(f"{path.name}/{name}"):
            storage.remove(f"{path.name}/{name}")
    storage.move(aside, path.name)
    storage.sync("")
    return replace(checkpoint, path=path)


def await_taking(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    deadline = time.monotonic() + _TAKING_SECONDS
    while _is_at(checkpoint, checkpoint.path):
        if time.monotonic() > deadline:
            raise TimeoutError("rank 0 could not move it")
        time.sleep(0.01)
    return replace(checkpoint, path=path)


def remove(path: Path) -> None:
    """Delete a checkpoint of ours unless it is pinned, or else what stock saving left there."""
    storage = open_storage(path.parent)
    if (entry := inspect(storage, path.name)) and entry.id:
        pruning.remove(storage, path.name, entry.id)
    else:
        storage.remove_tree(path.name)


def _is_at(checkpoint: Checkpoint, path: Path) -> bool:
    entry = inspect(open_storage(path), "")
    return entry is not None and entry.id == checkpoint.id

"""The paths that frameworks save to may hold something already. Stock saving writes into a folder
and leaves the rest of it alone, so whatever a new checkpoint does not supersede moves in with it.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptd.catalog import pruning
from ckptd.catalog.commit import PRIVATE
from ckptd.catalog.listing import Checkpoint, Entry, entry_named, find_again, inspect
from ckptd.catalog.reader import Reader
from ckptd.catalog.recovery import recover
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.errors import SaveError
from ckptd.format.names import MANIFEST, RANKS, is_shard_path
from ckptd.storage import Place, open_storage

_TAKING_SECONDS = 60.0


class Stock(NamedTuple):
    """What a framework's own saving writes, and so what one of ours may delete."""

    # A pattern for the files in its folder.
    files: str
    # Whether it writes a single file, or a link, at the path itself.
    is_file: bool = False


def is_ours(path: Place) -> bool:
    return entry_named(open_storage(path)) is not None


def finish_saves(root: str | Path) -> None:
    """Commit what a trainer that has died left in flight."""
    if (storage := open_storage(root)).names(PRIVATE):
        recover(storage, DEFAULT_TIMEOUT)


def check(path: Path, stock: Stock) -> None:
    """Raise unless a checkpoint can take this path."""
    if (path / PRIVATE).exists() or Path.cwd().is_relative_to(path):
        raise SaveError(
            f"{path} holds other checkpoints or the working directory, and a save replaces its "
            "folder. Save to a folder inside it."
        )
    if not stock.is_file and (path.is_file() or path.is_symlink()):
        raise SaveError(f"{path} is a file or a link. Remove it, or save to another path.")


def reserve(path: Path) -> None:
    """Make the path exist at once. A checkpoint is published over an empty folder."""
    if not (path.is_symlink() or path.exists()):
        open_storage(path).make_folder("")


def release(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()


def take(checkpoint: Checkpoint, path: Path, stock: Stock) -> None:
    """After a commit: finish replacing what was at the path.

    A checkpoint of ours has been moved aside by now. Anything else has kept the name.
    """
    storage, ours = open_storage(path.parent), _locate(checkpoint, path)
    if checkpoint.path != path:
        if path.is_symlink() or path.is_file():
            storage.remove(path.name)
        elif holder := inspect(storage, path.name):
            if holder.order > ours.order:
                raise FileExistsError("a later checkpoint is there")
            storage.move(path.name, f"{path.name}.{holder.id}")
        else:
            _move_in(path, checkpoint, path, re.compile(stock.files).fullmatch)
            storage.remove_tree(path.name)
        storage.move(ours.path.name, path.name)
        storage.sync("")
    aside = [n for n in storage.names("") if re.fullmatch(rf"{re.escape(path.name)}\.\d+-\d+", n)]
    earlier = [e for n in aside if (e := inspect(storage, n)) and e.order < ours.order]
    for entry in sorted(earlier, key=lambda entry: entry.order)[-1:]:
        if entry.id and not pruning.is_pinned(storage, entry.path.name):
            _move_in(Path(entry.path), checkpoint, path, _own_files(entry))
            pruning.remove(storage, entry.path.name, entry.id)


def await_taking(checkpoint: Checkpoint, path: Path) -> None:
    """For the ranks other than the first."""
    deadline = time.monotonic() + _TAKING_SECONDS
    while checkpoint.path != path and not (path / MANIFEST).exists():
        if not path.parent.exists():
            return  # It has been taken, and renamed.
        if time.monotonic() > deadline:
            raise TimeoutError("rank 0 could not move it")
        time.sleep(0.01)


def remove(path: Path) -> None:
    """Delete a checkpoint of ours unless it is pinned, or else what stock saving left there."""
    storage = open_storage(path.parent)
    if (entry := inspect(storage, path.name)) and entry.id:
        pruning.remove(storage, path.name, entry.id)
    else:
        storage.remove_tree(path.name)


def _locate(checkpoint: Checkpoint, path: Path) -> Entry:
    return find_again(Checkpoint(path, checkpoint.step, {}, checkpoint.id))


def _own_files(entry: Entry) -> Callable[[str], bool]:
    files = {MANIFEST, *Reader(entry).files}
    return lambda name: name in files or name.startswith(f"{RANKS}/") or is_shard_path(name)


def _move_in(
    source: Path, checkpoint: Checkpoint, path: Path, is_superseded: Callable[[str], object]
) -> None:
    """By hard links, so that a failure leaves the source as it was."""
    for folder, subfolders, files in os.walk(source):
        links = [name for name in subfolders if Path(folder, name).is_symlink()]
        for file in (Path(folder, name) for name in (*files, *links)):
            if not is_superseded(relative := str(file.relative_to(source))):
                # Found anew each time, since a later save of the path moves the checkpoint aside.
                target = Path(_locate(checkpoint, path).path, relative)
                target.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):  # A file that stock would have replaced too.
                    os.link(file, target, follow_symlinks=False)

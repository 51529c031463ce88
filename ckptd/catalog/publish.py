"""Making a committed save visible, under a name that may be taken."""

import errno
from contextlib import suppress

from ckptd.catalog.commit import SaveFolder
from ckptd.catalog.listing import Entry, entries, inspect, summary_in
from ckptd.catalog.pruning import judge, prune, remove
from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.names import MANIFEST, TOMBSTONE
from ckptd.format.retention import Candidate, Policy, doubt_about
from ckptd.storage import Storage

_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)


def is_unpublished(save: SaveFolder) -> bool:
    folder, _, name = save.waiting_manifest.rpartition("/")
    return name in save.storage.names(folder)


def publish(save: SaveFolder) -> None:
    """Move a committed save into the root. Safe to repeat, and to race with itself.

    An earlier checkpoint of the same name steps aside to NAME.ID, and stays there until
    `clear_up`. Anything else keeps the name, and the save takes NAME.ID.
    """
    storage = save.storage
    if storage.is_bucket:
        _publish_in_place(save)
        return
    draft = inspect(storage, save.draft)
    if draft is None or not is_unpublished(save):
        return
    if draft.summary is None:
        raise CorruptError(draft.damage)
    # A late writer and a slow counter can make a folder anew between them, but not its votes.
    if len(save.voters()) < draft.summary.world_size:
        if any(entry.order >= draft.order for entry in entries(storage)):
            return
        raise CorruptError(f"{draft.path} was committed, but some of its votes are not there")
    name = draft.summary.name
    holder = inspect(storage, name)
    if holder and holder.id and holder.order < draft.order:
        aside = f"{name}.{holder.id}"
        if draft.summary.overwrite:
            with suppress(FileNotFoundError):  # Another daemon has finished meanwhile.
                save.note_displaced(holder.id)
        _try_move(storage, name, aside)
        # Another daemon may have published since we looked, and then it is ours that we moved.
        if (moved := inspect(storage, aside)) and moved.id != holder.id:
            _try_move(storage, aside, name)
    if not any(_try_move(storage, save.draft, each) for each in (name, f"{name}.{save.id}")):
        raise FileExistsError(errno.EEXIST, "File exists", str(storage.root / f"{name}.{save.id}"))


def clear_up(save: SaveFolder, name: str, policy: Policy) -> None:
    """Once publication is durable: delete what the save has made needless, and its leavings."""
    if earlier := save.displaced():
        remove(save.storage, f"{name}.{earlier}", earlier)
    save.discard()
    verdicts = judge(save.storage, policy, save.id) if policy else []
    prune(save.storage, verdicts)
    saved = [Candidate(0, entry.checkpoint().metrics) for entry, _ in verdicts if entry.summary]
    if doubt := doubt_about(saved, policy):
        raise CheckpointError(f"keep_best cannot rank them, since {doubt}")


def locate(save: SaveFolder, name: str) -> Entry | None:
    """Find a published save. None means that a later one has replaced it."""
    for folder in (f"{name}.{save.id}",) if save.storage.is_bucket else (name, f"{name}.{save.id}"):
        if (entry := inspect(save.storage, folder)) and entry.id == save.id:
            return entry
    return next((entry for entry in entries(save.storage) if entry.id == save.id), None)


def _publish_in_place(save: SaveFolder) -> None:
    storage = save.storage
    if (data := storage.read(save.waiting_manifest)) is None:
        return
    ours = summary_in(data, str(storage.root / save.waiting_manifest))
    folder = f"{ours.name}.{save.id}"
    if ours.overwrite:
        namesakes = [e for e in entries(storage) if e.path.name == f"{ours.name}.{e.id}"]
        if (
            namesakes
            and (holder := namesakes[-1]).id
            and holder.order < (ours.turn, save.id.counter)
            # If ours has come and gone, it has displaced one already.
            and storage.remains(folder, TOMBSTONE) is None
        ):
            save.note_displaced(holder.id)
    storage.create(f"{folder}/{MANIFEST}", data, via="")
    if storage.remains(folder, TOMBSTONE) is not None:  # We were slow, and retention has been here.
        storage.remove_tree(folder)
    storage.remove(save.waiting_manifest)


def _try_move(storage: Storage, source: str, target: str) -> bool:
    """Return False if the target is taken. A source that is gone was moved by someone else."""
    try:
        storage.move(source, target)
    except FileNotFoundError:
        pass
    except OSError as error:
        if error.errno not in _TAKEN:
            raise
        return False
    return True

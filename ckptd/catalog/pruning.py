"""Pinning and deleting checkpoints. A deletion goes by identity, never by path alone."""

import os
import re
from functools import partial
from typing import NamedTuple

from ckptd.catalog import holds
from ckptd.catalog.listing import Entry, entries, entry_named, inspect, summary_in
from ckptd.errors import CheckpointError, CorruptError, NotFoundError
from ckptd.format.names import MANIFEST, PIN, TOMBSTONE, SaveId
from ckptd.format.retention import Candidate, Policy, reasons_to_keep
from ckptd.storage import Storage, open_storage


class Verdict(NamedTuple):
    entry: Entry
    # With none, it goes.
    reasons: list[str]


def judge(storage: Storage, policy: Policy, latest: SaveId | None = None) -> list[Verdict]:
    """Every checkpoint, oldest first, with the reasons to keep it. Any after `latest` stays."""
    found = entries(storage)
    ours = [entry for entry in found if entry.summary and not _is_copy(entry)]
    if latest:
        ours = ours[: next((n + 1 for n, entry in enumerate(ours) if entry.id == latest), 0)]
    saved = [Candidate(c.step, c.metrics) for c in map(Entry.checkpoint, ours)]
    reasons = dict(zip((e.path for e in ours), reasons_to_keep(saved, policy), strict=True))
    pins = storage.map(partial(is_pinned, storage), [entry.path.name for entry in found])
    return [
        Verdict(entry, reasons.get(entry.path, [_why_exempt(entry)]) + ["pinned"] * pinned)
        for entry, pinned in zip(found, pins, strict=True)
    ]


def prune(storage: Storage, verdicts: list[Verdict]) -> None:
    """One checkpoint that cannot be deleted does not keep the others."""
    failures = []
    for entry, reasons in verdicts:
        try:
            if entry.id and not reasons:
                remove(storage, entry.path.name, entry.id)
        except OSError as error:
            failures.append(f"{entry.path.name} could not be removed: {error.strerror or error}")
    if failures:
        raise CheckpointError("; ".join(failures[:5]))


def remove(storage: Storage, folder: str, save_id: SaveId) -> None:
    """Delete the checkpoint in `folder`, provided that it has this id and is not pinned."""

    def is_meant(manifest: bytes) -> bool:
        return _id_in(manifest) == save_id and not is_pinned(storage, folder)

    if not holds.defers_removal(storage, save_id):
        storage.remove_if(folder, MANIFEST, TOMBSTONE, is_meant)


def release(storage: Storage, save_id: SaveId) -> None:
    """End a hold, and carry out any removal that was waiting for it."""
    holds.let_go(storage, save_id)
    _remove_overdue(storage)


def finish_removals(storage: Storage) -> None:
    """Clear away what a crash left half deleted."""
    _remove_overdue(storage)
    folders = [n for n in storage.names("") if not n.startswith(".") and n != "lost+found"]
    remains = storage.map(lambda folder: storage.remains(folder, TOMBSTONE), folders)
    for folder, tombstone in zip(folders, remains, strict=True):
        if tombstone is not None:
            storage.remove_if(folder, MANIFEST, TOMBSTONE, lambda data: bool(_id_in(data)))


def is_pinned(storage: Storage, folder: str) -> bool:
    return PIN in storage.names(folder)


def set_pinned(checkpoint: str | os.PathLike[str], pinned: bool) -> None:
    before = entry_named(open_storage(checkpoint))
    storage = open_storage(before.path if before else checkpoint)
    if before and pinned:
        storage.put(PIN, b"", via="")
    elif before:
        storage.remove(PIN)
    after = before and inspect(storage, "")
    if not (before and after and after.id == before.id):
        raise NotFoundError(f"{checkpoint} is not a checkpoint. Name one of those in a root.")
    storage.sync("")


def _remove_overdue(storage: Storage) -> None:
    for save_id in holds.overdue(storage):
        for entry in entries(storage):
            if entry.id == save_id and not _is_copy(entry):
                remove(storage, entry.path.name, save_id)
        holds.forget(storage, save_id)


def _id_in(manifest: bytes) -> SaveId | None:
    try:
        return summary_in(manifest, "").id
    except CorruptError:
        return None


def _is_copy(entry: Entry) -> bool:
    """Whether somebody gave it a name that ckptd would not have."""
    name = re.escape(entry.summary.name) if entry.summary else ""
    return entry.path.is_symlink() or not re.fullmatch(rf"{name}(\.{entry.id})?", entry.path.name)


def _why_exempt(entry: Entry) -> str:
    if entry.summary is None:
        return "damaged"
    return "renamed copy" if _is_copy(entry) else "saved later"

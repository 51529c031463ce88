"""Which checkpoints a root holds. Identity and order come from contents, never from names."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckptd.errors import CorruptError, NotFoundError
from ckptd.format.checksums import digest
from ckptd.format.index import decode_index
from ckptd.format.manifest import MAX_MANIFEST_BYTES, Summary, decode_manifest
from ckptd.format.names import MANIFEST, RANKS, TOMBSTONE, SaveId, index_path
from ckptd.storage import Place, Storage, open_storage

_SUMMARIES_KEPT = 4096
_summaries: dict[str, Summary] = {}


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. It can be passed wherever its path can."""

    # A Path, or in a bucket a URL with much of a Path's interface.
    path: Any
    step: int
    metrics: dict[str, float]
    # Tells it from a later checkpoint that has taken its name.
    id: SaveId | None = field(default=None, compare=False, repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Entry:
    """A folder that ckptd wrote. If its manifest is damaged, rank 0's index may still place it."""

    path: Place
    id: SaveId | None
    step: int | None
    # Saves compare by this. One too damaged to place comes after all others.
    order: tuple[float, int]
    summary: Summary | None = None
    damage: str = ""

    def checkpoint(self) -> Checkpoint:
        if self.summary is None:
            raise CorruptError(self.damage)
        metrics = {name: float(value) for name, value in self.summary.metrics.items()}
        return Checkpoint(self.path, self.summary.step, metrics, self.id)


def summary_in(manifest: bytes, where: str) -> Summary:
    """Each commit lists the root again, and hashing a manifest is far quicker than parsing it."""
    if (found := _summaries.get(name := digest(manifest))) is None:
        if len(_summaries) > _SUMMARIES_KEPT:
            _summaries.clear()
        found = _summaries[name] = decode_manifest(manifest, Summary, where)
    return found


def inspect(storage: Storage, folder: str) -> Entry | None:
    """Identify a folder, or return None if it is no checkpoint."""
    path = storage.root / folder
    damage = f"{path / MANIFEST} is missing"
    # Twice, since the folder may have been published between the two looks.
    for _ in range(2):
        try:
            data = storage.read(os.path.join(folder, MANIFEST), MAX_MANIFEST_BYTES)
            # In a bucket, a save in flight has no manifest, and one that is being removed may.
            if storage.is_bucket and (
                data is None or storage.remains(folder, TOMBSTONE) is not None
            ):
                return None
            if data is not None:
                found = summary_in(data, str(path / MANIFEST))
                return Entry(path, found.id, found.step, (found.turn, found.id.counter), found)
        except CorruptError as error:
            damage = str(error)
        indexes = storage.names(os.path.join(folder, RANKS))
        if not any(name.endswith(".index") for name in indexes):
            return None
    if TOMBSTONE in storage.names(folder):
        return None
    try:
        index, _ = decode_index(storage.read(os.path.join(folder, index_path(0))) or b"", "")
    except CorruptError:
        return Entry(path, None, None, (math.inf, 0), damage=damage)
    return Entry(path, index.id, index.request.step, (index.turn, index.id.counter), damage=damage)


def entries(storage: Storage) -> list[Entry]:
    """The checkpoints under a root, oldest first."""
    names = _visible(storage)
    removed: set[str] = set()
    while True:
        found = list(filter(None, storage.map(partial(_inspect_child, storage), list(names))))
        has_news = storage.is_bucket and _has_news(storage, names, found, removed)
        # A checkpoint that was renamed as we looked must not be missed.
        names, before = _visible(storage), names
        if names == before and not has_news:
            return sorted(found, key=_order)


def checkpoints(root: str | os.PathLike[str]) -> list[Checkpoint]:
    """The committed checkpoints under `root`, oldest first, less any with a damaged manifest."""
    return [entry.checkpoint() for entry in entries(open_storage(root)) if entry.summary]


def follow(
    root: str | os.PathLike[str], *, poll_seconds: float = 1.0, timeout: float = math.inf
) -> Iterator[Checkpoint]:
    """Yield each checkpoint under `root` once: those that are there, then each as it commits.

    It ends once it has waited `timeout` seconds for a new one. Retention may remove a checkpoint
    while you read it, and the load then raises NotFoundError.
    """
    storage = open_storage(root)
    seen: set[SaveId | None] = set()
    deadline = time.monotonic() + timeout
    while True:
        # Listed anew each time, since the caller may take long over each. Of copies, the last is
        # the original.
        unseen = {e.id: e for e in entries(storage) if e.summary and e.id not in seen}
        if entry := next(iter(unseen.values()), None):
            seen.add(entry.id)
            yield entry.checkpoint()
            deadline = time.monotonic() + timeout
        elif (left := deadline - time.monotonic()) > 0:
            time.sleep(min(poll_seconds, left))
        else:
            return


def entries_at(storage: Storage) -> list[Entry]:
    """The checkpoint at the storage's root, or else those under it."""
    return [itself] if (itself := entry_named(storage)) else entries(storage)


def entry_named(storage: Storage) -> Entry | None:
    """The checkpoint at the storage's root. In a bucket, where each is at NAME.ID, the path NAME
    also stands for the latest of that name.
    """
    if (itself := inspect(storage, "")) or not storage.is_bucket or storage.names(""):
        return itself
    name, parent = storage.root.name, open_storage(storage.root.parent)
    found = [inspect(parent, each) for each in parent.names("") if each.startswith(f"{name}.")]
    named = (e for e in found if e and e.path.name == f"{name}.{e.id}")
    return max(named, key=_order, default=None)


def find(storage: Storage, step: int | None = None) -> Entry:
    """The checkpoint at the storage's root, or else the last saved under it (with that step)."""
    found = entries_at(storage)
    if not found:
        raise NotFoundError(
            f"{storage.root} is not a checkpoint and holds none. Pass the folder that was given "
            "to Client, or one of the checkpoints in it."
        )
    for entry in reversed(found):
        if step is None or entry.step == step:
            return entry
    steps = ", ".join(str(entry.step) for entry in found[-10:])
    raise NotFoundError(f"{storage.root} has no checkpoint of step {step}. Its latest: {steps}.")


def find_again(checkpoint: Checkpoint) -> Entry:
    """That very checkpoint, even if a later one of the same name has moved it aside."""
    storage, name = open_storage(checkpoint.path.parent), checkpoint.path.name
    for folder in (name, f"{name}.{checkpoint.id}"):
        if (entry := inspect(storage, folder)) and entry.id in (checkpoint.id, None):
            return entry
    raise NotFoundError(
        f"The checkpoint of step {checkpoint.step} at {checkpoint.path} was removed or replaced."
    )


def _has_news(storage: Storage, names: set[str], found: list[Entry], removed: set[str]) -> bool:
    """Whether one was published as we looked, and so may have displaced one that we then missed.

    It may itself have been removed since, so a removal is news until it is in `removed`.
    """
    others = list(names - removed - {entry.path.name for entry in found})
    if any(storage.map(partial(_inspect_child, storage), others)):
        return True
    remains = storage.map(lambda name: storage.remains(name, TOMBSTONE), others)
    gone = {name for name, record in zip(others, remains, strict=True) if record is not None}
    removed |= gone
    return bool(gone)


def _visible(storage: Storage) -> set[str]:
    return {name for name in storage.names("") if not name.startswith(".")}


def _inspect_child(storage: Storage, name: str) -> Entry | None:
    try:
        return inspect(storage, name)
    except PermissionError:
        if name == "lost+found":  # The root is a volume of its own.
            return None
        raise


def _order(entry: Entry) -> tuple[tuple[float, int], bool, str]:
    # A renamed copy has its original's id. The original comes last, so it is the one loaded.
    is_original = entry.summary is not None and entry.path.name in (
        entry.summary.name,
        f"{entry.summary.name}.{entry.id}",
    )
    return entry.order, is_original, entry.path.name

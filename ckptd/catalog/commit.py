"""One save on storage, from its first file to its outcome.

Storage is the arbiter, so any process may take any step, and several may at once:

1. A rank's files are made durable in the save's private folder. Then its index is renamed into
   place, which is its vote.
2. With all votes in and sound, the manifest is written and the outcome is created as a commit.
   A failure or a deadline creates it as an abort. The first outcome wins, and is never deleted.
3. A committed folder is published by one rename (see publish.py).
"""

import errno
import posixpath
import time
from collections.abc import Callable

import msgspec

from ckptd.errors import CorruptError, encodable
from ckptd.format.index import Index, decode_index, encode_index
from ckptd.format.manifest import MAX_MANIFEST_BYTES, Manifest, encode_manifest
from ckptd.format.names import MANIFEST, RANKS, SaveId, folders_of, index_path, shard_prefix
from ckptd.storage import Storage

PRIVATE = ".ckptd"
SAVES = f"{PRIVATE}/saves"
OUTCOMES = f"{PRIVATE}/outcomes"
_FULL = (errno.ENOSPC, errno.EDQUOT)


class Commit(msgspec.Struct, tag="commit"):
    name: str


class Abort(msgspec.Struct, tag="abort"):
    reason: str
    # Recorded ahead of time by a rank that left, whether or not anybody tries the save.
    in_advance: bool = False


Outcome = Commit | Abort


class Beat(msgspec.Struct):
    """Tells other nodes that somebody was still writing at `time`, and how long to wait."""

    time: float
    timeout: float


class SaveFolder:
    def __init__(self, storage: Storage, save_id: SaveId) -> None:
        self.storage = storage
        self.id = save_id
        # Temporary files stay here, outside of what gets published.
        self._scratch = f"{SAVES}/{save_id}"
        self.draft = f"{self._scratch}/checkpoint"
        self._outcome = f"{OUTCOMES}/{save_id}"

    def begin(self, rank: int, timeout: float) -> bool:
        """Get ready for a rank's files, or return False if it must write nothing."""
        # In this order: publication takes the vote away, but only after the outcome exists.
        if self._has_voted(rank) or self.outcome():
            return False
        self.storage.make_folder(f"{self.draft}/{RANKS}")
        self.beat(timeout)
        # If the save ended while we looked, what we have made is a new folder, and stays empty.
        return self.outcome() is None

    def write_shard(
        self, path: str, pages: memoryview, size: int, progress: Callable[[], None]
    ) -> None:
        self.storage.put_image(self._place(path), pages, size, via=self._scratch, progress=progress)

    def write_attachment(self, path: str, data: bytes) -> None:
        self.storage.put(self._place(path), data, via=self._scratch)

    def vote(self, index: Index) -> None:
        for folder in folders_of([*(shard.path for shard in index.shards), *index.attachments]):
            self.storage.sync(f"{self.draft}/{folder}")
        vote = f"{self.draft}/{index_path(index.rank)}"
        self.storage.put(vote, encode_index(index), via=self._scratch)

    def voters(self) -> set[int]:
        names = self.storage.names(f"{self.draft}/{RANKS}")
        stems = (name.removesuffix(".index") for name in names)
        return {int(stem) for stem in stems if stem.isdecimal()}

    def read_vote(self, rank: int) -> tuple[Index, str] | None:
        data = self.storage.read(f"{self.draft}/{index_path(rank)}")
        return None if data is None else decode_index(data, f"the vote of rank {rank}")

    def beat(self, timeout: float) -> None:
        beat = msgspec.json.encode(Beat(time.time(), timeout))
        self.storage.put(f"{self._scratch}/beat", beat, via=self._scratch, durable=False)

    def last_beat(self) -> Beat | None:
        try:
            return msgspec.json.decode(self.storage.read(f"{self._scratch}/beat") or b"", type=Beat)
        except ValueError:  # Beats are not synced, so a power loss may leave an empty one.
            return None

    def outcome(self) -> Outcome | None:
        data = self.storage.read(self._outcome)
        return None if data is None else self._decode(data)

    def commit(self, manifest: Manifest) -> Outcome:
        """Try to commit, and return the outcome that won."""
        self.storage.sync(f"{self.draft}/{RANKS}")
        data = encode_manifest(manifest)
        if len(data) > MAX_MANIFEST_BYTES:
            return self.abort(
                f"its manifest is over the limit of {MAX_MANIFEST_BYTES} bytes. Stack small tensors"
            )
        # This must not create the folder: if that is gone, another daemon has concluded.
        self.storage.put(f"{self.draft}/{MANIFEST}", data, via=self._scratch)
        self.storage.sync(self.draft)
        return self._conclude(Commit(manifest.name))

    def abort(self, reason: str, failed_rank: int | None = None) -> Outcome:
        """Try to abort, and return the outcome that won."""
        reason = encodable(reason)
        try:
            return self._conclude(Abort(reason))
        except OSError as error:
            if error.errno not in _FULL or failed_rank is None or self._has_voted(failed_rank):
                raise
        # There is no room for the outcome. A rank that has not voted has no use for its shards.
        for folder in self.storage.names(self.draft):
            for name in self.storage.names(f"{self.draft}/{folder}"):
                if name.startswith(shard_prefix(failed_rank)):
                    self.storage.remove(f"{self.draft}/{folder}/{name}")
        return self._conclude(Abort(reason))

    def forgo(self, reason: str) -> bool:
        """Abort on behalf of a rank that has left. Return whether others had begun the save."""
        begun = bool(self.storage.names(self._scratch))
        outcome = self._conclude(Abort(reason, in_advance=not begun))
        return isinstance(outcome, Abort) and not outcome.in_advance

    def note_displaced(self, earlier: SaveId) -> None:
        """Remember what this save is to replace, for whoever gets to finish the job."""
        self.storage.put(f"{self._scratch}/displaced", str(earlier).encode(), via=self._scratch)

    def displaced(self) -> SaveId | None:
        return SaveId.parse((self.storage.read(f"{self._scratch}/displaced") or b"").decode())

    def discard(self) -> None:
        """Remove what is left of a save that was aborted or has been published."""
        self.storage.remove_tree(self._scratch)

    def _has_voted(self, rank: int) -> bool:
        return self.storage.read(f"{self.draft}/{index_path(rank)}") is not None

    def _place(self, path: str) -> str:
        self.storage.make_folder(posixpath.dirname(f"{self.draft}/{path}"))
        return f"{self.draft}/{path}"

    def _conclude(self, outcome: Outcome) -> Outcome:
        data = msgspec.json.encode(outcome)
        return self._decode(self.storage.create(self._outcome, data, via=OUTCOMES))

    def _decode(self, data: bytes) -> Outcome:
        try:
            outcome: Outcome = msgspec.json.decode(data, type=Outcome)
        except ValueError as error:
            raise CorruptError(f"{self.storage.root / self._outcome} is damaged: {error}") from None
        return outcome

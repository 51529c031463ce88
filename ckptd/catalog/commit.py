"""One save on storage, from its first file to its outcome.

Storage is the arbiter, so any process may take any step, and several may at once:

1. A rank's files are made durable in the save's private folder. Then its index is created,
   which is its vote.
2. With all votes in and sound, the manifest is written and the outcome is created as a commit.
   A failure or a deadline creates it as an abort. The first outcome wins, and is never deleted.
3. A committed folder is published by one rename (see publish.py).

A bucket cannot rename. There the folder is NAME.ID from the start, the manifest waits outside it,
and putting that in is what publishes.
"""

import errno
import posixpath
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ckptd.errors import CorruptError, SaveError, encodable
from ckptd.format.ballot import Ballot, Listing, ballot_in, encode_vote, summarize
from ckptd.format.checksums import Summer
from ckptd.format.index import Index, Shard, decode_index
from ckptd.format.manifest import MAX_MANIFEST_BYTES, Manifest, encode_manifest
from ckptd.format.names import (
    MANIFEST,
    RANKS,
    SaveId,
    folders_of,
    index_path,
    is_name,
    shard_prefix,
)
from ckptd.memo import Memo
from ckptd.storage import Storage
from ckptd.storage.url import is_key

PRIVATE = ".ckptd"
SAVES = f"{PRIVATE}/saves"
OUTCOMES = f"{PRIVATE}/outcomes"
# The first holds a ballot of about 3,000 tensors.
_BALLOT_BYTES = (32 << 10, 1 << 20)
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
    def __init__(self, storage: Storage, save_id: SaveId, memo: Memo | None = None) -> None:
        self.storage = storage
        self.id = save_id
        # Shared with the same rank's other saves.
        self.memo = memo or Memo()
        # Temporary files stay here, outside of what gets published.
        self._scratch = f"{SAVES}/{save_id}"
        self._outcome = f"{OUTCOMES}/{save_id}"
        self._name: str | None = None

    @property
    def draft(self) -> str:
        """The folder that its files go to. In a bucket that is unknown until a rank has begun."""
        if self.storage.is_bucket and self._name is None:
            self._name = (self.storage.read(f"{self._scratch}/name") or b"").decode() or None
        return f"{self._name}.{self.id}" if self._name else f"{self._scratch}/checkpoint"

    @property
    def waiting_manifest(self) -> str:
        """Where the manifest is from the commit until publication."""
        return f"{self._scratch if self.storage.is_bucket else self.draft}/{MANIFEST}"

    def begin(self, rank: int, timeout: float, name: str = "") -> bool:
        """Get ready for a rank's files, or return False if it must write nothing."""
        # In this order: publication takes the vote away, but only after the outcome exists.
        if self._has_voted(rank) or self.outcome():
            return False
        if self.storage.is_bucket and self._name is None and is_name(name):
            if not is_key(name):
                raise SaveError(f"name={name!r} has a ? or a backslash, which a bucket cannot take")
            # The first name holds, so that ranks that disagree on it still meet, and are told.
            self._name = self.storage.create(
                f"{self._scratch}/name", name.encode(), via=""
            ).decode()
        self.storage.make_folder(f"{self.draft}/{RANKS}")
        self.beat(timeout)
        # If the save ended while we looked, what we have made is a new folder, and stays empty.
        return self.outcome() is None

    def write_shard(
        self, path: str, pages: memoryview, size: int, progress: Callable[[], None]
    ) -> None:
        self.storage.put_image(self._place(path), pages, size, via=self._scratch, progress=progress)

    def reuse_shard(self, earlier: str, shard: Shard, progress: Callable[[], None]) -> bool:
        """Make it from the file `earlier`, and read it back. If that fails, it must be written."""
        place, summer = self._place(shard.path), Summer(shard.blocks())
        with suppress(OSError):
            self.storage.copy(earlier, place, via=self._scratch)
            for data in self.storage.read_through(place):
                summer.add(data)
                progress()
            return summer.sums() == shard.sums and self.storage.size(place) == shard.size
        return False

    def write_attachment(self, path: str, data: bytes) -> None:
        self.storage.put(self._place(path), data, via=self._scratch)

    def vote(self, index: Index) -> None:
        for folder in folders_of([*(shard.path for shard in index.shards), *index.attachments]):
            self.storage.sync(f"{self.draft}/{folder}")
        vote = encode_vote(index, summarize(index, self.memo)[0])
        path = f"{self.draft}/{index_path(index.rank)}"
        self.storage.create(path, vote, via=self._scratch, sync=False)

    def voters(self) -> set[int]:
        names = self.storage.names(f"{self.draft}/{RANKS}")
        stems = (name.removesuffix(".index") for name in names)
        return {int(stem) for stem in stems if stem.isdecimal()}

    def read_vote(self, rank: int) -> tuple[Ballot, Listing, str] | None:
        """From the whole index, whose digest comes last."""
        if (data := self.storage.read(f"{self.draft}/{index_path(rank)}")) is None:
            return None
        index, found = decode_index(data, f"the vote of rank {rank}")
        return *summarize(index), found

    def read_ballot(self, rank: int) -> tuple[Ballot, str] | None:
        for nbytes in _BALLOT_BYTES:
            tail = self.storage.read_tail(f"{self.draft}/{index_path(rank)}", nbytes)
            if tail is None or (found := ballot_in(tail)):
                return None if tail is None else found
        vote = self.read_vote(rank)
        return vote and (vote[0], vote[2])

    def beat(self, timeout: float) -> None:
        # Some stores take only one write a second to an object, and every node would make one.
        last = self.last_beat() if self.storage.is_bucket else None
        if last is None or abs(time.time() - last.time) > min(1.0, timeout / 4):
            beat = msgspec.json.encode(Beat(time.time(), timeout))
            self.storage.put(f"{self._scratch}/beat", beat, via=self._scratch, durable=False)

    def show_leadership(self) -> None:
        with suppress(OSError):  # The save has just ended, or followers will take over.
            sign = secrets.token_bytes(8)
            self.storage.put(f"{self._scratch}/leader", sign, via=self._scratch, durable=False)

    def leader_sign(self) -> bytes | None:
        """It changes for as long as somebody leads."""
        return self.storage.read(f"{self._scratch}/leader")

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
        self.storage.put(self.waiting_manifest, data, via=self._scratch)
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
        if self.storage.is_bucket and isinstance(self.outcome(), Abort):
            self.storage.remove_tree(self.draft)
        self.storage.remove_tree(self._scratch)

    def _has_voted(self, rank: int) -> bool:
        return self.storage.read(f"{self.draft}/{index_path(rank)}") is not None

    def _place(self, path: str) -> str:
        self.storage.make_folder(posixpath.dirname(place := f"{self.draft}/{path}"))
        return place

    def _conclude(self, outcome: Outcome) -> Outcome:
        data = msgspec.json.encode(outcome)
        return self._decode(self.storage.create(self._outcome, data, via=OUTCOMES))

    def _decode(self, data: bytes) -> Outcome:
        try:
            outcome: Outcome = msgspec.json.decode(data, type=Outcome)
        except ValueError as error:
            raise CorruptError(f"{self.storage.root / self._outcome} is damaged: {error}") from None
        return outcome

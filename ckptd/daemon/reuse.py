"""Not writing a shard whose bytes are on storage already: in the last checkpoint, or in this one
from another rank of the node. Here is only the guess, and reading back checks it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from ckptd.catalog.commit import SaveFolder
from ckptd.catalog.listing import entries
from ckptd.errors import CheckpointError
from ckptd.format.checksums import SUM_BYTES, block_sums
from ckptd.format.index import Shard, decode_index
from ckptd.format.names import index_path, is_shard_path
from ckptd.storage import Storage

# Below this, looking costs more than writing.
SMALLEST_BYTES = 1 << 20


class Earlier(NamedTuple):
    # From the root.
    path: str
    sums: bytes


class History:
    """One rank's shards in the latest checkpoint, by their size. Any thread may ask."""

    def __init__(self, storage: Storage, rank: int) -> None:
        self._storage, self._rank = storage, rank
        self._by_size: dict[int, list[Earlier]] | None = None
        self._lock = threading.Lock()

    def note(self, folder: str, shards: list[Shard]) -> None:
        found: dict[int, list[Earlier]] = {}
        for shard in shards:
            earlier = Earlier(f"{folder}/{shard.path}", shard.sums)
            found.setdefault(shard.size, []).append(earlier)
        self._by_size = found

    def lookalikes(self, shard: Shard, image: memoryview) -> list[Earlier]:
        """Those that begin and end as it does, which takes no hashing to speak of."""
        with self._lock:
            if self._by_size is None:
                self._look_on_storage()
        sized = (self._by_size or {}).get(shard.size, [])
        last = shard.pieces[-1].nbytes if sized and shard.pieces else 0
        if not last:
            return sized
        head = block_sums(image[: shard.header_bytes], shard.block_bytes)
        tail = block_sums(
            image[shard.size - (last - 1) % shard.block_bytes - 1 :], shard.block_bytes
        )
        return [e for e in sized if e.sums.startswith(head) and e.sums[-SUM_BYTES:] == tail]

    def _look_on_storage(self) -> None:
        self._by_size = {}
        with suppress(OSError, CheckpointError):
            for entry in entries(self._storage)[-1:]:
                data = self._storage.read(f"{entry.path.name}/{index_path(self._rank)}") or b""
                shards = decode_index(data, "")[0].shards
                self.note(entry.path.name, [s for s in shards if is_shard_path(s.path)])


class Twins:
    """The shards of one save on this node that other ranks may have alike."""

    def __init__(self) -> None:
        self._first: dict[bytes, Future[Earlier | None]] = {}

    def store(self, save: SaveFolder, shard: Shard, write: Callable[[list[Earlier]], None]) -> None:
        """The first of equal shards is written, and the others wait to be made from it."""
        ours: Future[Earlier | None] = Future()
        if (first := self._first.setdefault(shard.sums, ours)) is not ours:
            write([earlier] if (earlier := first.result()) else [])
            return
        stored = None
        try:
            write([])
            stored = Earlier(f"{save.draft}/{shard.path}", shard.sums)
        finally:
            ours.set_result(stored)

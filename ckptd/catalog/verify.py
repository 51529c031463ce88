"""Checking every byte of a checkpoint, including those that no load reads."""

import mmap
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ckptd.catalog.listing import Entry
from ckptd.catalog.reader import Reader
from ckptd.catalog.source import Blocks, Located, runs
from ckptd.errors import CorruptError
from ckptd.format.image import ALIGNMENT
from ckptd.format.index import Piece, Shard
from ckptd.host import cores
from ckptd.storage import Storage, open_storage

_RUN_BYTES = 8 << 20
_MOST_THREADS = 16


def verify(entry: Entry, progress: Callable[[int, int], None]) -> list[str]:
    """Return the first fault in each damaged file. `progress` gets bytes done, and of how many."""
    try:
        reader = Reader(entry)
    except CorruptError as error:
        return [str(error)]
    storage = open_storage(entry.path)
    faults, shards = [], []
    for rank in range(reader.manifest.world_size):
        try:
            shards += reader.index(rank).shards
        except CorruptError as error:
            faults.append(str(error))
    for path in reader.files:
        try:
            reader.file(path)
        except CorruptError as error:
            faults.append(str(error))
    done, total = 0, sum(shard.size for shard in shards)
    with ThreadPoolExecutor(max(storage.read_threads, min(cores(), _MOST_THREADS))) as threads:
        checks = threads.map(partial(_shard_fault, reader, storage), shards)
        for shard, fault in zip(shards, checks, strict=True):
            faults += [fault] if fault else []
            progress(done := done + shard.size, total)
    return faults


def _shard_fault(reader: Reader, storage: Storage, shard: Shard) -> str | None:
    buffer = memoryview(mmap.mmap(-1, max(_RUN_BYTES, shard.block_bytes) + 2 * ALIGNMENT))
    try:
        for run in runs(_all_blocks(shard), lambda blocks: blocks, _RUN_BYTES):
            reader.read(run, buffer, cached=False)
    except CorruptError as error:
        return str(error)
    if storage.size(shard.path) != shard.size:
        return (
            f"{storage.root / shard.path} is longer than the {shard.size} bytes that were written"
        )
    return None


def _all_blocks(shard: Shard) -> Iterator[Blocks]:
    size = (shard.header_bytes,)
    header = Piece(("the header",), "uint8", size, "copy", (0,), size, 0)
    step = max(_RUN_BYTES // shard.block_bytes, 1) * shard.block_bytes
    for piece, sums in [(header, shard.sums), *shard.pieces_with_sums()]:
        for first in range(0, piece.nbytes, step):
            yield Blocks.covering(Located(shard, piece, sums), first, first + step)

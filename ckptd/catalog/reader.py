"""An open checkpoint: where each tensor's pieces are, and verified reads of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ckptd.catalog.listing import Entry, inspect
from ckptd.errors import CheckpointError, CorruptError, NotFoundError
from ckptd.format.checksums import SUM_BYTES, block_sums
from ckptd.format.geometry import Box, Shape
from ckptd.format.image import ALIGNMENT, aligned
from ckptd.format.index import Index, Piece, Shard, decode_index
from ckptd.format.manifest import MAX_MANIFEST_BYTES, Manifest, decode_manifest
from ckptd.format.names import MANIFEST, Key, dotted, index_path, is_shard_path
from ckptd.format.tree import Node, decode_tree
from ckptd.storage import MAX_READ_BYTES, Storage

T = TypeVar("T")
# Reading through a gap this small is cheaper than a second request.
_GAP_BYTES = 16 << 10


class Located(NamedTuple):
    shard: Shard
    piece: Piece
    sums: bytes


class Stored(NamedTuple):
    """A saved tensor, or one rank's version of it."""

    key: Key
    dtype: str
    shape: Shape
    per_rank: bool
    boxes: Sequence[tuple[int, Shape, Shape]]


class Blocks(NamedTuple):
    """Whole checksum blocks of one piece, as a range of bytes in its file."""

    source: Located
    start: int
    end: int

    @classmethod
    def covering(cls, source: Located, first: int, end: int) -> "Blocks":
        """The blocks that hold bytes `first` up to `end` of the piece."""
        block, at = source.shard.block_bytes, source.piece.start
        end = min(end + -end % block, source.piece.nbytes)
        return cls(source, at + first - first % block, at + end)


def runs(wanted: Iterable[T], blocks_of: Callable[[T], Blocks], limit: int) -> Iterator[list[T]]:
    """Group what is wanted of one file into what single reads of about `limit` bytes can fetch."""
    run: list[T] = []
    first = end = 0
    for each in sorted(wanted, key=lambda each: blocks_of(each).start):
        _, start, stop = blocks_of(each)
        if run and (start - end > _GAP_BYTES or stop - first > limit):
            yield run
            run = []
        first = first if run else start
        run.append(each)
        end = max(end, stop)
    yield run


def first_fault(run: Sequence[Blocks], memory: memoryview, origin: int) -> Piece | None:
    """The first piece that fails its checksums. `memory` holds the file from `origin` on."""
    for (shard, piece, sums), start, end in run:
        data = memory[start - origin : end - origin]
        first = (start - piece.start) // shard.block_bytes * SUM_BYTES
        if len(data) < end - start or not sums.startswith(
            block_sums(data, shard.block_bytes), first
        ):
            return piece
    return None


class Reader:
    """Reads indexes only as they are needed. `read` alone may be called from several threads."""

    def __init__(self, entry: Entry) -> None:
        self.path = entry.path
        self._id = entry.id
        self._storage = Storage(entry.path)
        data = self._file(MANIFEST, MAX_MANIFEST_BYTES)
        self.manifest = decode_manifest(data, Manifest, str(self.path / MANIFEST))
        if self.manifest.id != entry.id:
            raise self._vanished()
        self._tensors = {tensor.key: tensor for tensor in self.manifest.tensors}
        self._indexes: dict[int, Index] = {}
        self._pieces: dict[int, dict[Key, list[Located]]] = {}

    def tree(self, item: str, rank: int) -> Node:
        return decode_tree(self.index(rank).items.get(item, b""), str(self.path / index_path(rank)))

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            where = str(self.path / index_path(rank))
            index, found = decode_index(self._file(index_path(rank)), where)
            if [found] != self.manifest.indexes[rank : rank + 1]:
                raise self._damage(f"{where} is not the index that the manifest names")
            paths = {shard.path for shard in index.shards if is_shard_path(shard.path)}
            if len(paths) < len(index.shards):
                raise CorruptError(f"{where} names a file twice, or one outside its checkpoint")
            self._indexes[rank] = index
        return self._indexes[rank]

    def tensor(self, key: Key, rank: int | None = None) -> Stored | None:
        """Where ranks' versions differ, that of `rank`, or by default the lowest rank's."""
        found = self._tensors.get(key)
        if found is None:
            return None
        if rank is None or not found.per_rank:
            layout = self.manifest.layouts[found.layout]
            return Stored(key, found.dtype, found.shape, found.per_rank, layout)
        pieces = [located.piece for located in self._pieces_of(rank).get(key, ())]
        boxes = [(rank, piece.offset, piece.size) for piece in pieces]
        return Stored(key, pieces[0].dtype, pieces[0].shape, True, boxes) if pieces else None

    def locate(self, stored: Stored, rank: int, offset: Shape, size: Shape) -> Located:
        for located in self._pieces_of(rank).get(stored.key, ()):
            piece = located.piece
            if piece.offset == offset and piece.size == size and piece.dtype == stored.dtype:
                return located
        raise CorruptError(f"{self.path / index_path(rank)} lacks a piece of {dotted(stored.key)}")

    def overlaps(self, stored: Stored, wanted: Box) -> list[tuple[Located, Box]]:
        """The pieces that hold any of `wanted`, each with the part that it holds."""
        if any(not len(at) == len(size) == len(stored.shape) for _, at, size in stored.boxes):
            raise CorruptError(f"{self.path} has misshapen pieces of {dotted(stored.key)}")
        return [
            (self.locate(stored, rank, offset, size), common)
            for rank, offset, size in stored.boxes
            if (common := wanted.intersect(Box(offset, size)))
        ]

    def read(self, run: Sequence[Blocks], buffer: memoryview, *, cached: bool) -> int:
        """Fetch and verify blocks of one file. Return the file offset of the buffer's first byte.

        `run` is in file order, and `buffer` is page-aligned and has room for the pages it spans.
        """
        shard = run[0].source.shard
        origin = run[0].start - run[0].start % ALIGNMENT
        needed = max(blocks.end for blocks in run) - origin
        where = self.path / shard.path
        try:
            pages = buffer[: aligned(needed)]
            count = self._storage.read_into(shard.path, origin, pages, needed, cached=cached)
        except FileNotFoundError:
            raise self._damage(f"{where} is missing") from None
        if count < needed:
            raise self._damage(f"{where} is shorter than the {shard.size} bytes that were written")
        if piece := first_fault(run, buffer, origin):
            raise self._damage(f"{dotted(piece.key)} in {where} does not match its checksum")
        return origin

    def _pieces_of(self, rank: int) -> dict[Key, list[Located]]:
        if rank not in self._pieces:
            pieces: dict[Key, list[Located]] = {}
            for shard in self.index(rank).shards:
                for piece, sums in shard.pieces_with_sums():
                    pieces.setdefault(piece.key, []).append(Located(shard, piece, sums))
            self._pieces[rank] = pieces
        return self._pieces[rank]

    def _file(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
        data = self._storage.read(path, limit)
        if data is None:
            raise self._damage(f"{self.path / path} is missing")
        return data

    def _damage(self, what: str) -> CheckpointError:
        """Bytes that look wrong are no damage if the checkpoint has left from under us."""
        entry = inspect(self._storage, "")
        return CorruptError(what) if entry and entry.id == self._id else self._vanished()

    def _vanished(self) -> NotFoundError:
        return NotFoundError(f"{self.path} was removed or replaced while it was being read")

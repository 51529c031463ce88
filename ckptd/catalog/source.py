"""What every load, conversion and comparison reads through, whatever the format on storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.checksums import SUM_BYTES, block_sums
from ckptd.format.geometry import Box, Shape
from ckptd.format.image import ALIGNMENT, aligned
from ckptd.format.index import Piece, Shard
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd.storage import Place, Storage

T = TypeVar("T")
# Reading through a gap this small is cheaper than a second request.
_GAP_BYTES = 16 << 10
_FEW_BOXES = 16

# A box and who wrote it: (writer, offset, size).
Writing = tuple[int, Shape, Shape]


class Located(NamedTuple):
    shard: Shard
    piece: Piece
    # Empty in other formats than ours.
    sums: bytes
    # In elements, for a piece that is not row-major.
    strides: Shape | None = None


class Stored(NamedTuple):
    """A saved tensor, or one rank's version of it."""

    key: Key
    dtype: str
    shape: Shape
    per_rank: bool
    boxes: Sequence[Writing]


class Blocks(NamedTuple):
    """Whole checksum blocks of one piece, as a range of bytes in its file."""

    source: Located
    start: int
    end: int

    @classmethod
    def covering(cls, source: Located, first: int, end: int) -> "Blocks":
        """The blocks that hold bytes `first` up to `end` of the piece."""
        if source.sums:
            block = source.shard.block_bytes
            first, end = first - first % block, min(end + -end % block, source.piece.nbytes)
        return cls(source, source.piece.start + first, source.piece.start + end)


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
    for (shard, piece, sums, _), start, end in run:
        data = memory[start - origin : end - origin]
        first = (start - piece.start) // shard.block_bytes * SUM_BYTES
        if len(data) < end - start:
            return piece
        if sums and not sums.startswith(block_sums(data, shard.block_bytes), first):
            return piece
    return None


class Source(ABC):
    """An open checkpoint. Several threads may locate and read at once."""

    path: Place
    step: int
    world_size: int
    # For each item, the lowest rank to have saved each distinct tree.
    items: Mapping[str, Sequence[int]]
    # What it holds besides the state, such as a model's config.
    files: Collection[str]

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.read_threads = storage.read_threads
        self._met: dict[tuple[int, Shape, Box], tuple[object, list[tuple[Writing, Box]]]] = {}
        # Shards that are also in memory, by path.
        self.images: dict[str, memoryview] = {}

    @abstractmethod
    def has_item(self, item: str, rank: int) -> bool: ...

    @abstractmethod
    def tree(self, item: str, rank: int) -> Node: ...

    @abstractmethod
    def tensor(self, key: Key, rank: int | None = None) -> Stored | None:
        """Where ranks' versions differ, that of `rank`, or by default the lowest rank's."""

    @abstractmethod
    def locate(self, stored: Stored, writer: int, offset: Shape, size: Shape) -> Located: ...

    @abstractmethod
    def file(self, path: str) -> bytes:
        """One of `files`."""

    def overlaps(self, stored: Stored, wanted: Box) -> list[tuple[Located, Box]]:
        """The pieces that hold any of `wanted`, each with the part that it holds."""
        # Thousands of tensors may share one layout of thousands of boxes.
        if len(stored.boxes) <= _FEW_BOXES:
            met = self._meeting(stored, wanted)
        elif (question := (id(stored.boxes), stored.shape, wanted)) in self._met:
            met = self._met[question][1]
        else:
            self._met[question] = stored.boxes, (met := self._meeting(stored, wanted))
        return [(self.locate(stored, *writing), common) for writing, common in met]

    def _meeting(self, stored: Stored, wanted: Box) -> list[tuple[Writing, Box]]:
        near = stored.boxes
        try:
            for dim, (first, length) in enumerate(zip(*wanted, strict=True)):
                if length < stored.shape[dim] and len(near) > _FEW_BOXES:
                    near = [b for b in near if first - b[2][dim] < b[1][dim] < first + length]
            return [(b, common) for b in near if (common := wanted.intersect(Box(b[1], b[2])))]
        except (IndexError, ValueError):
            raise CorruptError(
                f"{self.path} has misshapen pieces of {dotted(stored.key)}"
            ) from None

    def read(self, run: Sequence[Blocks], buffer: memoryview, *, cached: bool) -> int:
        """Fetch and verify blocks of one file. Return the file offset of the buffer's first byte.

        `run` is in file order, and `buffer` is page-aligned and has room for the pages it spans.
        """
        shard = run[0].source.shard
        origin = run[0].start - run[0].start % ALIGNMENT
        needed = max(blocks.end for blocks in run) - origin
        where = self._storage.root / shard.path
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

    def _damage(self, what: str) -> CheckpointError:
        return CorruptError(what)

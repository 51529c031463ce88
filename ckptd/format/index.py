"""A rank's index: its files, pieces, checksums and values. Putting it in place is its vote."""

from collections.abc import Iterator
from math import prod
from typing import Annotated, Literal

import msgspec

from ckptd.errors import CorruptError
from ckptd.format.checksums import SUM_BYTES, block_count, digest
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box
from ckptd.format.names import Key, SaveId

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
WorldSize = Annotated[int, msgspec.Meta(gt=0, le=1 << 20)]
Counts = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
# A reader needs memory for a whole block.
BlockBytes = Annotated[int, msgspec.Meta(gt=0, le=16 << 20)]
# Seconds since 1970, within what a calendar can show.
Time = Annotated[float, msgspec.Meta(ge=0, le=1e11)]

# shard: this rank's part of a tensor that the pieces of all ranks make up together.
# share: as shard, but replicas hold it too, and this is only what fell to this rank to write.
# copy: each rank that has the tensor wrote all of it, and the commit compares them.
# own: as copy, but declared to belong to its rank whatever the bytes are.
Spread = Literal["shard", "share", "copy", "own"]

DIGEST_CHARS = 32


class Piece(msgspec.Struct, array_like=True, gc=False):
    """One box of a tensor, stored row-major from byte `start` of a shard."""

    key: Key
    dtype: str
    shape: Counts
    spread: Spread
    offset: Counts
    size: Counts
    start: Count

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"unknown dtype {self.dtype!r}")
        if not len(self.shape) == len(self.offset) == len(self.size):
            raise ValueError("a piece and its tensor differ in their number of dimensions")

    @property
    def box(self) -> Box:
        return Box(self.offset, self.size)

    @property
    def nbytes(self) -> int:
        return prod(self.size) * DTYPES[self.dtype].width


class Shard(msgspec.Struct):
    """One safetensors file. `sums` covers the header's blocks, then each piece's in turn."""

    path: str
    size: Count
    header_bytes: Count
    block_bytes: BlockBytes
    pieces: list[Piece]
    sums: bytes = b""

    def blocks(self) -> list[slice]:
        """The stretch of the file that each of its sums covers."""
        step = self.block_bytes
        spans = [(0, self.header_bytes), *((p.start, p.start + p.nbytes) for p in self.pieces)]
        spans = [(first, min(end, self.size)) for first, end in spans]
        return [
            slice(at, min(at + step, end)) for first, end in spans for at in range(first, end, step)
        ]

    def pieces_with_sums(self) -> Iterator[tuple[Piece, bytes]]:
        """Raises CorruptError unless the pieces lie end to end, and each block has its sum."""
        at = self.header_bytes
        end = block_count(at, self.block_bytes) * SUM_BYTES
        for piece in self.pieces:
            width = DTYPES[piece.dtype].width
            nbytes = prod(piece.size) * width
            start, end = end, end + block_count(nbytes, self.block_bytes) * SUM_BYTES
            if piece.start != at or at % width or end > len(self.sums):
                break
            at += nbytes
            yield piece, self.sums[start:end]
        else:
            if (at, end) == (self.size, len(self.sums)):
                return
        raise CorruptError(f"the index of {self.path} does not add up to a file")


class Request(msgspec.Struct):
    """What the caller asked for. Ranks must agree on all but `metrics` and `time`."""

    step: Count
    name: str
    overwrite: bool
    metrics: dict[str, float]
    time: Time


class Division(msgspec.Struct, frozen=True):
    """The list of replicated tensors that a group of `members` ranks divided among themselves."""

    members: Positive
    digest: str


class Attachment(msgspec.Struct, frozen=True):
    size: Count
    digest: str


class Index(msgspec.Struct):
    id: SaveId
    # Only rank 0's counts: see Summary.
    turn: Count
    rank: Count
    world_size: WorldSize
    request: Request
    # Each item's structure and values, as an encoded tree.
    items: dict[str, bytes]
    shards: list[Shard]
    # Corners of replicated tensors, hashed on every replica but not written.
    samples: list[Shard]
    divisions: dict[str, Division]
    attachments: dict[str, Attachment]


_decoder = msgspec.msgpack.Decoder(Index)


def encode_index(index: Index, ballot: bytes) -> bytes:
    """The ballot goes last, where it can be read without the rest."""
    body = msgspec.msgpack.encode({**msgspec.structs.asdict(index), "ballot": ballot})
    return body + digest(body).encode()


def decode_index(data: bytes, where: str) -> tuple[Index, str]:
    """Return the index and its digest, by which the manifest knows it."""
    body = memoryview(data)[:-DIGEST_CHARS]
    found = digest(body)
    if found.encode() != data[-DIGEST_CHARS:]:
        raise CorruptError(f"{where} does not match its checksum")
    try:
        return _decoder.decode(body), found
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is not a valid index: {error}") from None

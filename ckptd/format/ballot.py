"""A vote in brief: all that a commit needs of an index, in a size that follows the number of
distinct shapes and not that of tensors. Its keys are in a listing, which most ranks have alike.
"""

from collections import defaultdict

import msgspec
from xxhash import xxh3_64_digest

from ckptd.format.checksums import SUM_BYTES, digest
from ckptd.format.index import (
    DIGEST_CHARS,
    Attachment,
    Count,
    Counts,
    Division,
    Index,
    Request,
    Spread,
    WorldSize,
    encode_index,
)
from ckptd.format.names import Key, SaveId, dotted

# The keys of each group.
Listing = list[list[Key]]
_LENGTH_BYTES = 4


class Group(msgspec.Struct, array_like=True, gc=False):
    """Tensors of which a rank wrote the same boxes."""

    dtype: str
    shape: Counts
    spread: Spread
    boxes: tuple[tuple[Counts, Counts], ...]
    # A hash for each box of each tensor in turn.
    marks: bytes

    def mark(self, position: int, box: int) -> bytes:
        start = (position * len(self.boxes) + box) * SUM_BYTES
        return self.marks[start : start + SUM_BYTES]


class Ballot(msgspec.Struct):
    id: SaveId
    turn: Count
    rank: Count
    world_size: WorldSize
    request: Request
    # The digests of each item's tree, and of the listing.
    trees: dict[str, str]
    listing: str
    groups: list[Group]
    # For corners of replicated tensors: the dotted key, where the corner is, and its hash.
    samples: list[tuple[str, Counts, bytes]]
    divisions: dict[str, Division]
    attachments: dict[str, Attachment]


_decoder = msgspec.msgpack.Decoder(Ballot)


def summarize(index: Index) -> tuple[Ballot, Listing]:
    kinds: dict[Key, tuple[str, Counts, Spread]] = {}
    marks: defaultdict[Key, list[tuple[tuple[Counts, Counts], bytes]]] = defaultdict(list)
    for shard in index.shards:
        for piece, sums in shard.pieces_with_sums():
            kinds.setdefault(piece.key, (piece.dtype, piece.shape, piece.spread))
            if sums:
                marks[piece.key].append(((piece.offset, piece.size), xxh3_64_digest(sums)))
    members: defaultdict[tuple[str, Counts, Spread, tuple[tuple[Counts, Counts], ...]], list[Key]]
    members = defaultdict(list)
    for key, kind in kinds.items():
        marks[key].sort()
        members[*kind, tuple([box for box, _ in marks[key]])].append(key)
    listing = list(members.values())
    ballot = Ballot(
        id=index.id,
        turn=index.turn,
        rank=index.rank,
        world_size=index.world_size,
        request=index.request,
        trees={item: digest(tree) for item, tree in index.items.items()},
        listing=digest(msgspec.msgpack.encode(listing)),
        groups=[
            Group(*kind, b"".join([mark for key in keys for _, mark in marks[key]]))
            for kind, keys in members.items()
        ],
        samples=[
            (dotted(piece.key), piece.offset, sums)
            for sample in index.samples
            for piece, sums in sample.pieces_with_sums()
        ],
        divisions=index.divisions,
        attachments=index.attachments,
    )
    return ballot, listing


def encode_vote(index: Index) -> bytes:
    body = msgspec.msgpack.encode(summarize(index)[0])
    return encode_index(index, body + xxh3_64_digest(body) + len(body).to_bytes(_LENGTH_BYTES))


def ballot_in(tail: bytes) -> tuple[Ballot, str] | None:
    """From the end of a vote, with the digest of its index. None unless all of it is there."""
    end = len(tail) - DIGEST_CHARS - _LENGTH_BYTES - SUM_BYTES
    start = end - int.from_bytes(tail[end + SUM_BYTES : -DIGEST_CHARS])
    body = memoryview(tail)[start:end]
    if not 0 <= start < end or xxh3_64_digest(body) != tail[end : end + SUM_BYTES]:
        return None
    try:
        return _decoder.decode(body), tail[-DIGEST_CHARS:].decode()
    except ValueError:
        return None

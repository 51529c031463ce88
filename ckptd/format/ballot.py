"""A vote in brief: all that a commit needs of an index, in a size that follows the number of
distinct shapes and not that of tensors. Its keys are in a listing, which most ranks have alike.
"""

from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from ckptd.format.checksums import SUM_BYTES, block_count, digest, sums_of
from ckptd.format.index import (
    DIGEST_CHARS,
    Attachment,
    Count,
    Counts,
    Division,
    Index,
    Request,
    Shard,
    Spread,
    WorldSize,
    encode_index,
)
from ckptd.format.names import Key, SaveId, dotted
from ckptd.memo import Memo

# The keys of each group.
Listing = list[list[Key]]
# A group without its marks.
_Kind = tuple[str, Counts, Spread, tuple[tuple[Counts, Counts], ...]]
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


class _Grouping(NamedTuple):
    """All of a ballot's groups but their marks, which come from these stretches of the sums."""

    listing: Listing
    digest: str
    groups: list[tuple[_Kind, list[slice]]]


def summarize(index: Index, memo: Memo | None = None) -> tuple[Ballot, Listing]:
    layout = [(s.size, s.header_bytes, s.block_bytes, s.pieces, len(s.sums)) for s in index.shards]
    grouping = (memo or Memo()).get("grouping", layout, lambda: _group(index.shards))
    sums = memoryview(b"".join(shard.sums for shard in index.shards))
    ballot = Ballot(
        id=index.id,
        turn=index.turn,
        rank=index.rank,
        world_size=index.world_size,
        request=index.request,
        trees={item: digest(tree) for item, tree in index.items.items()},
        listing=grouping.digest,
        groups=[Group(*kind, sums_of(sums, stretches)) for kind, stretches in grouping.groups],
        samples=[
            (dotted(piece.key), piece.offset, sums)
            for sample in index.samples
            for piece, sums in sample.pieces_with_sums()
        ],
        divisions=index.divisions,
        attachments=index.attachments,
    )
    return ballot, grouping.listing


def _group(shards: list[Shard]) -> _Grouping:
    forms: dict[Key, tuple[str, Counts, Spread]] = {}
    boxes: defaultdict[Key, list[tuple[tuple[Counts, Counts], slice]]] = defaultdict(list)
    end = 0
    for shard in shards:
        end += block_count(shard.header_bytes, shard.block_bytes) * SUM_BYTES
        for piece, sums in shard.pieces_with_sums():
            forms.setdefault(piece.key, (piece.dtype, piece.shape, piece.spread))
            if sums:
                stretch = slice(end, end := end + len(sums))
                boxes[piece.key].append(((piece.offset, piece.size), stretch))
    members: defaultdict[_Kind, list[Key]] = defaultdict(list)
    for key, form in forms.items():
        boxes[key].sort(key=itemgetter(0))
        members[*form, tuple([box for box, _ in boxes[key]])].append(key)
    listing = list(members.values())
    groups = [(kind, [at for k in keys for _, at in boxes[k]]) for kind, keys in members.items()]
    return _Grouping(listing, digest(msgspec.msgpack.encode(listing)), groups)


def encode_vote(index: Index, ballot: Ballot) -> bytes:
    body = msgspec.msgpack.encode(ballot)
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

"""Writing a checkpoint in our own format, as one rank would have, but with no daemon."""

import time
from collections.abc import Iterator

import msgspec

from ckptd.format.ballot import encode_vote, summarize
from ckptd.format.checksums import Summer, digest
from ckptd.format.index import DIGEST_CHARS, Attachment, Index, Request, Shard
from ckptd.format.manifest import encode_manifest
from ckptd.format.names import CONVERTED_RUN, MANIFEST, SaveId, index_path, is_attachment_path
from ckptd.format.tally import Tally
from ckptd_client.conversion.contents import Contents
from ckptd_client.conversion.output import Output
from ckptd_client.conversion.stream import Segment, Values
from ckptd_client.formats.standins import flatten_alone
from ckptd_client.saving.request import check_contents
from ckptd_client.staging.plan import Arrangement, make_plan

# Not its folder's name, so that retention takes it for a copy that somebody made, and spares it.
_NAME = "converted checkpoint"


def write_ckptd(contents: Contents, output: Output, max_shard_bytes: int) -> None:
    flat = flatten_alone(contents.state)
    files = {path: data for path, data in contents.files.items() if is_attachment_path(path)}
    check_contents(flat.items, files)
    tensors = dict(zip((leaf[0] for leaf in flat.leaves), flat.tensors, strict=True))
    shards: dict[str, Shard] = {}
    layouts: dict[str, list[Segment]] = {}
    for part in make_plan(flat, 0, 2 * max(max_shard_bytes, 1 << 20), Arrangement()).parts:
        shard = msgspec.msgpack.decode(part.shard, type=Shard)
        shards[shard.path] = shard
        layouts[shard.path] = [part.header, *(Values(tensors[p.key], p.box) for p in shard.pieces)]

    def hashed(path: str, windows: Iterator[memoryview]) -> Iterator[memoryview]:
        shard = shards[path]
        summer = Summer(shard.blocks())
        for window in windows:
            summer.add(window)
            yield window
        shard.sums = summer.sums()

    output.write(layouts, hashed)
    index = Index(
        id=SaveId(CONVERTED_RUN, contents.step),
        turn=CONVERTED_RUN,
        rank=0,
        world_size=1,
        request=Request(contents.step, _NAME, False, {}, time.time()),
        items=flat.items,
        shards=list(shards.values()),
        samples=[],
        divisions={},
        attachments={path: Attachment(len(data), digest(data)) for path, data in files.items()},
    )
    (ballot, listing), tally = summarize(index), Tally(index.id)
    vote = encode_vote(index, ballot)
    tally.listings[ballot.listing] = listing
    tally.add(ballot, vote[-DIGEST_CHARS:].decode())
    output.write_small({**files, index_path(0): vote, MANIFEST: encode_manifest(tally.manifest())})

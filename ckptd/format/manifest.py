"""The manifest: what a checkpoint is, and which rank's index to ask for each part of it."""

from math import isfinite
from typing import Literal, TypeVar

import msgspec

from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.checksums import digest
from ckptd.format.dtypes import DTYPES
from ckptd.format.index import Attachment, Count, Counts, Time, WorldSize
from ckptd.format.names import BARE, Key, SaveId, is_attachment_path

FORMAT = "ckptd"
VERSION = 1
MAX_MANIFEST_BYTES = 256 << 20

# JSON has no words for these, and a diverged loss must still be saved.
Metric = float | Literal["nan", "inf", "-inf"]

# Who wrote which box: (rank, offset, size). Tensors that are cut alike share one layout.
Layout = tuple[tuple[Count, Counts, Counts], ...]


class Tensor(msgspec.Struct, omit_defaults=True, gc=False):
    key: Key
    dtype: str
    shape: Counts
    layout: Count
    # Each rank has its own version. The fields above describe the lowest rank's.
    per_rank: bool = False


class Summary(msgspec.Struct):
    """The fields that a listing needs, which decode without the cost of the rest."""

    id: SaveId
    # Saves are ordered by turn, then by counter. A run's turn is its own number, until it saves
    # after another run has begun and so takes a new one.
    turn: Count
    name: str
    step: Count
    time: Time
    world_size: WorldSize
    metrics: dict[str, Metric]
    overwrite: bool
    warnings: list[str]


class Manifest(Summary):
    # The digest of each rank's index.
    indexes: list[str]
    # For each item, the lowest rank to have saved each distinct tree.
    items: dict[str, list[Count]]
    tensors: list[Tensor]
    layouts: list[Layout]
    attachments: dict[str, Attachment]

    def check(self) -> None:
        if len(self.indexes) != self.world_size:
            raise ValueError("it does not name one index for each rank")
        if not all(self.items.values()) or not all(map(is_attachment_path, self.attachments)):
            raise ValueError("it has an item that no rank saved, or a file outside its checkpoint")
        for tensor in self.tensors:
            has_item = tensor.key and (tensor.key[0] in self.items or BARE in self.items)
            if not has_item or tensor.dtype not in DTYPES or tensor.layout >= len(self.layouts):
                raise ValueError(f"the item, dtype or layout of {tensor.key} does not exist")


class _Envelope(msgspec.Struct):
    format: str
    version: int
    digest: str
    checkpoint: msgspec.Raw


def to_metric(value: float) -> Metric:
    if isfinite(value):
        return value
    return "inf" if value > 0 else "-inf" if value < 0 else "nan"


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.json.encode(manifest)
    envelope = _Envelope(FORMAT, VERSION, _digest(VERSION, body), msgspec.Raw(body))
    return msgspec.json.encode(envelope) + b"\n"


View = TypeVar("View", bound=Summary)


def decode_manifest(data: bytes, view: type[View], where: str) -> View:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        body = bytes(envelope.checkpoint)
        if envelope.format != FORMAT or envelope.digest != _digest(envelope.version, body):
            raise CorruptError(f"{where} does not match its checksum")
        if envelope.version != VERSION:
            raise CheckpointError(
                f"{where} is in format version {envelope.version}, and this ckptd reads version "
                f"{VERSION}. Upgrade ckptd to open it."
            )
        found = msgspec.json.decode(body, type=view)
        if isinstance(found, Manifest):
            found.check()
        return found
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is not a valid manifest: {error}") from None


def _digest(version: int, body: bytes) -> str:
    # Covering the version tells a newer format from a flipped bit.
    return digest(b"%d\n%b" % (version, body))

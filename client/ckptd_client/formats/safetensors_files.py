"""Safetensors: one file, Hugging Face's shards with their index, or DCP's files for each rank."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from math import prod

import msgspec
import torch

from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box
from ckptd.format.image import METADATA, SHARDING
from ckptd.format.index import Count, Counts
from ckptd_client.formats.foreign import MODEL, Chunk, Foreign, Position
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.notes import CONFIG, EMBEDDING, parse_config

_MAX_HEADER_BYTES = 100_000_000
# Several of our dtypes are stored as U8, and the first is the one that it means.
_BY_CODE = {dtype.safetensors: name for name, dtype in reversed(DTYPES.items())}
_NUMBERED = re.compile(r"(?:shard-(\d+)-)?.*-(\d+)-of-(\d+)\.\w+")


class _Entry(msgspec.Struct):
    dtype: str
    shape: Counts
    data_offsets: tuple[Count, Count]


class _Sharding(msgspec.Struct):
    saved_offsets: Counts


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{"


def files_in_index(source: Foreign, path: str) -> dict[str, str]:
    """The file that holds each tensor, as a Hugging Face index says."""
    try:
        index = msgspec.convert(json.loads(source.storage.read(path) or b""), _Index)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{source.storage.root / path} is not a valid index: {error}") from None
    folder = posixpath.dirname(path)
    paths = {name: source.path_in(folder, name) for name in set(index.weight_map.values())}
    return {tensor: paths[name] for tensor, name in index.weight_map.items()}


def read_safetensors(source: Foreign, paths: Iterable[str]) -> dict[str, torch.Tensor]:
    chunks: defaultdict[str, dict[Box, Chunk]] = defaultdict(dict)
    dtypes: dict[str, tuple[torch.dtype, int]] = {}
    is_sharded = False
    for path in paths:
        try:
            pieces, has_offsets = _read_header(source, path)
        except (ValueError, KeyError, RecursionError) as error:
            where = source.storage.root / path
            raise CorruptError(f"{where} is not a valid safetensors file: {error}") from None
        is_sharded |= has_offsets
        for name, dtype, box, start in pieces:
            kind = dtype, len(box.size)
            if dtypes.setdefault(name, kind) != kind or (box.volume and box in chunks[name]):
                raise CorruptError(
                    f"{source.path} holds {name} more than once. Name the one file to read."
                )
            chunks[name][box] = Chunk(box, partial(Position, path, start))
    tensors = {}
    for name, boxes in chunks.items():
        ends = [[at + length for at, length in zip(*box, strict=True)] for box in boxes]
        shape = tuple(map(max, zip(*ends, strict=True)))
        tensors[name] = source.stand_in(name, shape, dtypes[name][0], list(boxes.values()))
    if is_sharded:
        _check_against_config(source, tensors)
    # DCP puts the item's name before each key. A Hugging Face model's own keys may begin alike.
    if is_sharded and CONFIG not in source.files and all(n.startswith("model.") for n in tensors):
        return {name.removeprefix(f"{MODEL}."): tensor for name, tensor in tensors.items()}
    return tensors


def check_numbering(source: Foreign, names: list[str]) -> None:
    """With no index, only the files' names tell which are missing."""
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(names) > 1 and len(found) < len(names) and not all("-part-" in n for n in names):
        raise CheckpointError(
            f"{source.path} has several safetensors files and no index of them: "
            f"{', '.join(names[:5])}. Name the one to read."
        )
    ranks = {int(match[1]) for match in found if match[1]}
    for what, present, count in [
        ("shard", ranks, max(ranks, default=0)),
        ("file", {int(match[2]) for match in found}, max((int(m[3]) for m in found), default=0)),
    ]:
        if len(present) < count:
            absent = next(number for number in range(1, count + 1) if number not in present)
            raise CorruptError(f"{source.path} is missing {what} {absent} of {count}")
    if ranks:
        source.doubts.append(
            f"has the shards of {len(ranks)} rank(s), and does not record how many saved. If there "
            "were more, its tensors are cut short"
        )


def _read_header(
    source: Foreign, path: str
) -> tuple[list[tuple[str, torch.dtype, Box, int]], bool]:
    with source.storage.open(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {_MAX_HEADER_BYTES} bytes")
        header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    metadata = msgspec.json.decode(header.pop(METADATA, b"null"), type=dict[str, str] | None) or {}
    offsets = msgspec.json.decode(metadata.get(SHARDING, "{}"), type=dict[str, _Sharding])
    entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}
    pieces = []
    end = 0
    for name, entry in sorted(entries.items(), key=lambda each: each[1].data_offsets):
        if _BY_CODE.get(entry.dtype) not in TORCH_DTYPES:
            raise ValueError(f"torch has no dtype for the {entry.dtype} of {name}")
        dtype = _BY_CODE[entry.dtype]
        box = Box(offsets[name].saved_offsets, entry.shape) if offsets else Box.whole(entry.shape)
        if (packing := DTYPES[dtype].packing) > 1:
            box = Box(*((*side[:-1], side[-1] // packing) if side else () for side in box))
        start, end = end, end + prod(box.size) * DTYPES[dtype].width
        if entry.data_offsets != (start, end) or len(box.offset) != len(box.size):
            raise ValueError(f"the offsets of {name} do not fit its shape")
        pieces.append((name, TORCH_DTYPES[dtype], box, 8 + length + start))
    if (size := source.storage.size(path)) != 8 + length + end:
        raise ValueError(f"it has {size} bytes, and its header describes {8 + length + end}")
    return pieces, bool(offsets)


def _check_against_config(source: Foreign, tensors: dict[str, torch.Tensor]) -> None:
    """The files of the last ranks can be missing without leaving a gap."""
    words = parse_config(source, CONFIG).get("vocab_size") if CONFIG in source.files else None
    rows = [len(t) for name, t in tensors.items() if t.ndim and EMBEDDING.search(name)]
    if isinstance(words, int) and rows and max(rows) < words:
        raise CorruptError(
            f"{source.path} is missing shards: its embedding has {max(rows)} rows, and its config "
            f"says {words}"
        )

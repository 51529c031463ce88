"""The header that makes a run of pieces a safetensors file."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec

from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Shape
from ckptd.format.index import Piece

# Direct I/O wants addresses, offsets and lengths in multiples of this.
ALIGNMENT = 4096
_VECTOR_BYTES = 128
METADATA = "__metadata__"
SHARDING = "DCP_SHARDING_INFO"


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def alignment_of(nbytes: int) -> int:
    """The largest power of two that divides a length, up to what vectorised copies gain from."""
    return math.gcd(nbytes, _VECTOR_BYTES)


def lay_out(pieces: Sequence[Piece], names: Sequence[str], *, sharded: bool = True) -> bytes:
    """Set each piece's `start`, and return the header that goes before them.

    Safetensors forbids holes, so the order of the pieces must align them: widest dtype first, or
    by `alignment_of` their lengths.
    """
    entries: dict[str, Any] = {}
    offsets = {}
    end = 0
    for piece, name in zip(pieces, names, strict=True):
        piece.start, end = end, end + piece.nbytes
        dtype = DTYPES[piece.dtype]
        code, shape, offset = dtype.safetensors, piece.size, piece.offset
        if dtype.packing > 1 and shape:
            shape, offset = _scale_last(shape, dtype.packing), _scale_last(offset, dtype.packing)
        elif dtype.packing > 1:
            shape, offset = (dtype.packing,), (0,)
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (piece.start, end)}
        offsets[name] = {"saved_offsets": offset}
    metadata = {"format": "pt"}
    if sharded:
        metadata[SHARDING] = msgspec.json.encode(offsets).decode()
    text = msgspec.json.encode({METADATA: metadata, **entries})
    text = text.ljust(aligned(8 + len(text)) - 8)
    for piece in pieces:
        piece.start += 8 + len(text)
    return len(text).to_bytes(8, "little") + text


def _scale_last(values: Shape, factor: int) -> Shape:
    return (*values[:-1], values[-1] * factor)

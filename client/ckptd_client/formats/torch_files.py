"""Files from `torch.save`. They are unpickled with `weights_only`, so none runs any code."""

import pickle
import re
import threading
import zipfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PosixPath
from typing import IO, Any

import torch

from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.geometry import Box, extent
from ckptd.format.names import Key, dotted
from ckptd_client.formats.foreign import Chunk, Foreign, Position
from ckptd_client.formats.numpy_pickles import STAND_INS
from ckptd_client.formats.standins import map_tensors
from ckptd_client.state.codecs import Unreadable
from ckptd_client.state.tensors import PLAIN, carrier

_ZIP = b"PK\x03\x04"
_LEGACY = re.compile(rb"\x80.(\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
_HARMLESS = (Namespace, PosixPath)
_lock = threading.Lock()


def is_torch_file(head: bytes) -> bool:
    return head.startswith(_ZIP) or bool(_LEGACY.match(head))


def unpickle(file: IO[bytes], device: str) -> Any:
    """Onto the device "meta", no tensor is read. Raises ValueError, with the cause."""
    try:
        with _allowing_more():
            return torch.load(file, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it is a pickle that needs {needed[1] if needed else 'more than plain data'}, and "
            "ckptd runs no code from a file. If you trust it, torch.load it and save what you need"
        ) from None
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(f"it is damaged, or not from torch.save: {error!r:.200}") from None


@contextmanager
def _allowing_more() -> Iterator[None]:
    """torch has one list for the whole process, which is as it was afterwards."""
    with _lock:
        allowed = torch.serialization.get_safe_globals()
        more: list[Any] = [kind for kind in _HARMLESS if kind not in allowed]
        has_numpy = any(getattr(each, "__module__", "").startswith("numpy") for each in allowed)
        with torch.serialization.safe_globals(more if has_numpy else [*more, *STAND_INS]):
            yield


def position_of(tensor: torch.Tensor, path: str, start: int = 0) -> Position:
    """For a tensor on "meta", from an archive that begins at byte `start` of a file."""
    storage: Any = tensor.untyped_storage()
    first = int(tensor.storage_offset())
    end = (first + extent(tuple(tensor.shape), tensor.stride())) * tensor.itemsize
    if not _is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        raise ValueError("it is not stored as plain values")
    if tensor.numel() and end > storage.nbytes():
        raise ValueError("it reaches past its storage")
    strides = None if tensor.is_contiguous() else tensor.stride()
    return Position(path, start + storage._checkpoint_offset + first * tensor.itemsize, strides)


def read_torch_file(source: Foreign, path: str) -> dict[Any, Any]:
    try:
        with source.storage.open(path) as file:
            state = _in_place(source, path, file) or _in_memory(source, path, file)
    except ValueError as error:
        kind = CorruptError if "damaged" in str(error) else CheckpointError
        raise kind(f"Cannot read {source.storage.root / path}: {error}.") from None
    if not isinstance(state, dict):
        raise CheckpointError(
            f"{source.storage.root / path} holds a {type(state).__name__}, not a dict of state."
        )
    return state


def _in_place(source: Foreign, path: str, file: IO[bytes]) -> Any:
    """Leave tensors where they are. None if the file is not laid out for that."""
    made: dict[object, torch.Tensor] = {}

    def replace(tensor: torch.Tensor, key: Key) -> torch.Tensor:
        position, shape = position_of(tensor, path), tuple(tensor.shape)
        storage: Any = tensor.untyped_storage()
        if records.get(storage._checkpoint_offset, 0) != storage.nbytes():
            raise ValueError("its records have been moved")
        chunks = [Chunk(Box.whole(shape), lambda: position)]
        found = source.stand_in(dotted(key), shape, tensor.dtype, chunks)
        return made.setdefault((position, shape, tensor.dtype), found)

    with suppress(ValueError, AttributeError, RuntimeError, zipfile.BadZipFile):
        records = _records(file)
        file.seek(0)
        return map_tensors(unpickle(file, "meta"), replace)
    return None


def _records(file: IO[bytes]) -> dict[int, int]:
    """The size of each record of an archive, by the position of its first byte."""
    records = {}
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            is_big_endian = (
                record.filename.endswith("/byteorder") and archive.read(record) == b"big"
            )
            if record.compress_type != zipfile.ZIP_STORED or is_big_endian:
                raise ValueError("its bytes are not the tensors' own")
            file.seek(record.header_offset + 26)
            name, extra = (int.from_bytes(file.read(2), "little") for _ in range(2))
            records[record.header_offset + 30 + name + extra] = record.file_size
    return records


def _in_memory(source: Foreign, path: str, file: IO[bytes]) -> Any:
    """For the format before torch 1.6, and archives that were packed again."""
    made: dict[object, torch.Tensor] = {}

    def replace(tensor: torch.Tensor, key: Key) -> Any:
        if not _is_dense(tensor) or tensor.is_meta:
            return Unreadable("it is sparse, quantized, of a subclass, or without values")
        shape, name = tuple(tensor.shape), f"{path}#{len(source.images)}"
        view = tensor.data_ptr(), shape, tensor.stride(), tensor.dtype, tensor.is_conj()
        if view not in made:
            values = tensor.detach().resolve_conj().resolve_neg().contiguous()
            array = values.view(carrier(tensor.dtype)).numpy().reshape(-1)
            source.images[name] = array.view("uint8").data
            chunks = [Chunk(Box.whole(shape), partial(Position, name, 0))]
            made[view] = source.stand_in(dotted(key), shape, tensor.dtype, chunks)
        return made[view]

    file.seek(0)
    return map_tensors(unpickle(file, "cpu"), replace)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in PLAIN and tensor.layout is torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_nested)

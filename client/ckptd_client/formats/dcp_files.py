"""DCP's own format: a `torch.save` archive for each chunk and value, end to end in a few files."""

import io
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any, NamedTuple

import msgspec
import torch

from ckptd.errors import CheckpointError, CorruptError
from ckptd.format.geometry import Box, Shape
from ckptd.format.index import Count, Counts
from ckptd.format.names import Key
from ckptd.format.tree import MAX_DEPTH
from ckptd_client.formats.dcp_metadata import dtype_in, parse_metadata
from ckptd_client.formats.foreign import Chunk, Foreign, Later, Position
from ckptd_client.formats.standins import map_tensors
from ckptd_client.formats.torch_files import position_of, unpickle
from ckptd_client.state.codecs import Unreadable

# Ranks that save without collectives each write one of their own.
METADATA = re.compile(r"(__\d+)?\.metadata")
_MOST_GAPS = 1000


class _Archive(NamedTuple):
    path: str
    start: Count
    length: Count


class _Tensor(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    archives: dict[Box, _Archive]


def read_dcp(source: Foreign, folder: str) -> dict[str, Any]:
    source.is_flattened = True
    leaves: dict[Key, _Tensor | _Archive] = {}
    path_of = cache(partial(source.path_in, folder))
    for name in sorted(filter(METADATA.fullmatch, source.storage.names(folder))):
        path = posixpath.join(folder, name)
        try:
            _collect(parse_metadata(source.storage.read(path) or b""), path_of, leaves)
        except CheckpointError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise CorruptError(f"Cannot read {source.storage.root / path}: {error}.") from None
    items: defaultdict[str | int, dict[Key, Any]] = defaultdict(dict)
    for key, leaf in leaves.items():
        items[key[0]][key] = leaf
    return {
        str(item): _nest(source, of_item, 1)
        if (item,) in of_item
        else Later(partial(_nest, source, of_item, 1))
        for item, of_item in items.items()
    }


def _collect(metadata: Any, path_of: Callable[[str], str], leaves: dict[Key, Any]) -> None:
    archives = {}
    for index, info in metadata.storage_data.items():
        if getattr(info, "transform_descriptors", None):
            raise ValueError("it was saved with extensions, such as compression")
        fields = path_of(info.relative_path), info.offset, info.length
        archives[index.fqn, getattr(index, "offset", None)] = msgspec.convert(fields, _Archive)
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    for name, described in metadata.state_dict_metadata.items():
        key = msgspec.convert(paths.get(name) or (name,), Key)
        if len(key) > MAX_DEPTH:
            raise ValueError(f"it is over {MAX_DEPTH} levels deep")
        if not hasattr(described, "chunks"):
            leaves.setdefault(key, archives[name, None])
            continue
        shape = msgspec.convert(described.size, Counts)
        tensor = leaves.setdefault(key, _Tensor(shape, dtype_in(described.properties), {}))
        for chunk in described.chunks:
            box = Box(*msgspec.convert((chunk.offsets, chunk.sizes), tuple[Counts, Counts]))
            if box.volume:
                tensor.archives.setdefault(box, archives[name, box.offset])


def _nest(source: Foreign, leaves: dict[Key, Any], depth: int) -> Any:
    """The value at a path of this length, given all the leaves that lie under it."""
    key, leaf = next(iter(leaves.items()))
    if len(leaves) == 1 and len(key) == depth:
        return _leaf(source, ".".join(map(str, key)), leaf)
    children: defaultdict[str | int, dict[Key, Any]] = defaultdict(dict)
    for key, leaf in leaves.items():
        if len(key) == depth:
            raise CorruptError(f"{source.path} has both a value and entries at {key}")
        children[key[depth]][key] = leaf
    found = {name: _nest(source, each, depth + 1) for name, each in children.items()}
    _number_parameters(found)
    positions = [name for name in found if type(name) is int]
    # An empty dict leaves a gap in its list.
    if len(positions) == len(found) and max(positions) < len(found) + _MOST_GAPS:
        return [found.get(position, {}) for position in range(max(positions) + 1)]
    return found


def _number_parameters(optimizer: dict[Any, Any]) -> None:
    """An optimizer's state is keyed as its groups list their parameters, or torch ignores it."""
    match optimizer:
        case {"state": dict(state), "param_groups": [*groups]}:
            listed = (group.get("params") for group in groups if isinstance(group, dict))
            numbers = {
                str(p): p for each in listed if type(each) is list for p in each if type(p) is int
            }
            optimizer["state"] = {numbers.get(name, name): each for name, each in state.items()}


def _leaf(source: Foreign, name: str, leaf: _Tensor | _Archive) -> Any:
    if isinstance(leaf, _Tensor):
        chunks = [
            Chunk(box, partial(_find, source, name, archive, box.size, leaf.dtype))
            for box, archive in leaf.archives.items()
        ]
        return source.stand_in(name, leaf.shape, leaf.dtype, chunks)

    def replace(tensor: torch.Tensor, _: Key) -> torch.Tensor:
        position, box = position_of(tensor, leaf.path, leaf.start), Box.whole(tensor.shape)
        return source.stand_in(name, box.size, tensor.dtype, [Chunk(box, lambda: position)])

    try:
        return map_tensors(_unpickle(source, leaf), replace)
    except ValueError as error:
        return Unreadable(str(error))


def _find(
    source: Foreign, name: str, archive: _Archive, size: Shape, dtype: torch.dtype
) -> Position:
    try:
        tensor = _unpickle(source, archive)
        if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != (size, dtype):
            raise ValueError("it is not what the metadata describes")
        return position_of(tensor, archive.path, archive.start)
    except ValueError as error:
        where = source.storage.root / archive.path
        raise CorruptError(f"Cannot read {name} in {where}: {error}.") from None


def _unpickle(source: Foreign, archive: _Archive) -> Any:
    with source.storage.open(archive.path) as file:
        if file.seek(0, io.SEEK_END) < archive.start + archive.length:
            raise CorruptError(f"{source.storage.root / archive.path} has been cut short")
        window: Any = _Window(file, archive)
        return unpickle(window, "meta")


class _Window(io.RawIOBase):
    """One archive, as a file of its own."""

    def __init__(self, file: IO[bytes], archive: _Archive) -> None:
        self._file = file
        self._start, self._end = archive.start, archive.start + archive.length
        self.seek(0)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(min(len(buffer), self._end - self._file.tell()), 0))
        buffer[: len(data)] = data
        return len(data)

"""The plan of a save: which tensors go where in which files. It holds no pointer, so it serves
for as long as the state keeps its structure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import msgspec
import torch

from ckptd.errors import SaveError
from ckptd.format.checksums import BLOCK_BYTES
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box, row_major_strides, split
from ckptd.format.image import METADATA, lay_out
from ckptd.format.index import Division, Piece, Shard
from ckptd.format.names import BARE, Key, dotted, item_folder, shard_path
from ckptd_client.staging.division import divide
from ckptd_client.state.codecs import dtype_name
from ckptd_client.state.flatten import Flat
from ckptd_client.state.leaves import Leaf
from ckptd_client.state.tensors import carrier, view_of

# Several files let several threads write. A tensor is cut only if it is over the hard limit.
_PARTS_WANTED = 8
_SMALL_PART_BYTES = 128 << 20
_LARGE_PART_BYTES = 1 << 30
_PART_LIMIT_BYTES = 2 << 30
# Keeps a header far below the 100 MB that safetensors allows.
_MAX_PIECES = 50_000
# These bound the descriptors that a state of very many items or boxes needs.
_MAX_FOLDERS = 32
_MAX_LANES = 8
# Copying a tensor costs as much as this many more bytes, and starting a thread pays from this many.
_CALL_BYTES, _THREAD_BYTES = 8 << 10, 8 << 20
_TORCH_GRAIN = 32768


class _Segment(NamedTuple):
    leaf: int
    # Within the local tensor. None for all of it.
    cut: Box | None
    piece: Piece
    name: str


class _Lane(NamedTuple):
    """What the pieces of one part have in common. Samples have no folder."""

    folder: str | None
    device: torch.device
    deferred: bool
    # Stock readers take only one box of a tensor from each file.
    occurrence: int
    # A file that does not change is not written again.
    frozen: bool = False


class Batch:
    """Pieces that one fused copy can move."""

    def __init__(self, dtype: torch.dtype, segments: list[_Segment], is_serial: bool) -> None:
        work = sum(segment.piece.nbytes + _CALL_BYTES for segment in segments)
        # How many it pays to share it among, on the CPU.
        self.threads = 1 + is_serial * (work // _THREAD_BYTES)
        self._carrier = carrier(dtype)
        self._reinterpret = self._carrier != dtype
        self._leaves = [segment.leaf for segment in segments]
        self._cuts = [(n, segment.cut) for n, segment in enumerate(segments) if segment.cut]
        self._pieces = [segment.piece for segment in segments]

    def sources(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        found = [tensors[leaf] for leaf in self._leaves]
        for position, cut in self._cuts:
            found[position] = view_of(found[position], cut)
        return [tensor.view(self._carrier) for tensor in found] if self._reinterpret else found

    def views(self, image: torch.Tensor) -> list[torch.Tensor]:
        width = self._carrier.itemsize
        typed = image[: len(image) - len(image) % width].view(self._carrier)
        return [
            typed.as_strided(piece.size, row_major_strides(piece.size), piece.start // width)
            for piece in self._pieces
        ]


@dataclass(eq=False)
class Part:
    """One file's worth of tensors, all on one device."""

    number: int
    # Empty for samples.
    path: str
    # The name of each of its pieces in the file.
    names: list[str]
    device: torch.device
    deferred: bool
    header: bytes
    size: int
    shard: bytes
    batches: list[Batch]

    def views(self, image: torch.Tensor) -> list[list[torch.Tensor]]:
        """Where each batch goes, in bytes that are laid out as this part's file."""
        return [batch.views(image) for batch in self.batches]


class Plan(NamedTuple):
    leaves: list[Leaf]
    parts: list[Part]
    divisions: dict[str, Division]


class Arrangement(NamedTuple):
    """What another program needs of the files, to read them in place."""

    # Tensors are cut only if they are too large for the budget.
    whole_tensors: bool = False
    # An item that goes into one file, if it can, and that file's path.
    single_file: tuple[str, str] | None = None


def make_plan(flat: Flat, rank: int, max_host_bytes: int, arrangement: Arrangement) -> Plan:
    work = divide(flat.leaves, may_cut=not arrangement.whole_tensors)
    limit = max_host_bytes // 2
    limit = limit if arrangement.whole_tensors else min(limit, _PART_LIMIT_BYTES)
    naming = _Naming()
    occurrences: Counter[Key] = Counter()
    lanes: defaultdict[_Lane, list[_Segment]] = defaultdict(list)
    for number, box in work.writes:
        key, dtype, _, device, _, deferred, frozen = flat.leaves[number]
        folder, name = naming.place(key)
        for cut in split(box, limit // dtype.itemsize):
            occurrence = occurrences[key]
            occurrences[key] += 1
            lane = _Lane(folder, device, deferred, occurrence % _MAX_LANES, frozen)
            unique = name if occurrence < _MAX_LANES else naming.unused(folder, name)
            lanes[lane].append(_segment(flat.leaves, number, cut, unique))
    for number, box in work.samples:
        lane = _Lane(None, flat.leaves[number][3], False, 0)
        lanes[lane].append(_segment(flat.leaves, number, box, str(number)))

    total = sum(segment.piece.nbytes for segments in lanes.values() for segment in segments)
    target = min(max(total // _PARTS_WANTED, _SMALL_PART_BYTES), _LARGE_PART_BYTES, limit)
    numbers: defaultdict[str, Iterator[int]] = defaultdict(count)
    parts: list[Part] = []
    item, its_path = arrangement.single_file or ("", "")
    for lane, segments in lanes.items():
        is_single = item and [other for other in lanes if other.folder == item] == [lane]
        groups = list(_fill(segments, limit if is_single else target))
        for group in groups:
            path = lane.folder and shard_path(lane.folder, rank, next(numbers[lane.folder]))
            path = its_path if is_single and len(groups) == 1 else path
            parts.append(_part(len(parts), path or "", lane, group, flat.tensors))
    return Plan(flat.leaves, parts, work.divisions)


class _Naming:
    """Gives each tensor a folder, and a name that is its alone in that folder's files."""

    def __init__(self) -> None:
        self._folders: dict[str | int, str] = {}
        self._places: dict[Key, tuple[str, str]] = {}
        self._taken: set[tuple[str, str]] = set()

    def place(self, key: Key) -> tuple[str, str]:
        if key not in self._places:
            if len(key) > 1 and key[0] not in self._folders and len(self._folders) < _MAX_FOLDERS:
                self._folders[key[0]] = item_folder(str(key[0]))
            own = self._folders.get(key[0])
            folder, name = (own, dotted(key[1:])) if own else (item_folder(BARE), dotted(key))
            self._places[key] = folder, self.unused(folder, name)
        return self._places[key]

    def unused(self, folder: str, name: str) -> str:
        if name == METADATA or (folder, name) in self._taken:
            return self.unused(folder, f"{name}#{len(self._taken)}")
        self._taken.add((folder, name))
        return name


def _segment(leaves: list[Leaf], number: int, box: Box, name: str) -> _Segment:
    key, dtype, size, _, holding, _, _ = leaves[number]
    if dtype_name(dtype) not in DTYPES:
        raise SaveError(f"Cannot save {dotted(key)}: {dtype} has no plain form. Convert it first.")
    offset = box.offset
    if holding.offset:
        offset = tuple(a + b for a, b in zip(holding.offset, offset, strict=True))
    shape = holding.shape or tuple(size)
    piece = Piece(key, dtype_name(dtype), shape, holding.spread, offset, box.size, 0)
    return _Segment(number, None if box.size == size else box, piece, name)


def _fill(segments: list[_Segment], target: int) -> Iterator[list[_Segment]]:
    group: list[_Segment] = []
    filled = 0
    for segment in segments:
        # With a generous guess at its entries in the header.
        cost = segment.piece.nbytes + 2 * len(segment.name) + 200
        if group and (filled + cost > target or len(group) == _MAX_PIECES):
            yield group
            group, filled = [], 0
        group.append(segment)
        filled += cost
    yield group


def _part(
    number: int, path: str, lane: _Lane, segments: list[_Segment], tensors: list[torch.Tensor]
) -> Part:
    segments.sort(key=lambda segment: -DTYPES[segment.piece.dtype].width)
    pieces = [segment.piece for segment in segments]
    names = [segment.name for segment in segments]
    header = lay_out(pieces, names)
    size = pieces[-1].start + pieces[-1].nbytes
    # One odd tensor in a list would cost all the others their fused copy.
    alike: defaultdict[tuple[torch.dtype, bool, bool], list[_Segment]] = defaultdict(list)
    for segment in segments:
        if segment.piece.nbytes:
            tensor = tensors[segment.leaf]
            source = view_of(tensor, segment.cut) if segment.cut else tensor
            alike[tensor.dtype, source.is_contiguous(), _is_serial(source)].append(segment)
    shard = msgspec.msgpack.encode(Shard(path, size, len(header), BLOCK_BYTES, pieces))
    batches = [Batch(dtype, group, is_serial) for (dtype, _, is_serial), group in alike.items()]
    return Part(number, path, names, lane.device, lane.deferred, header, size, shard, batches)


def _is_serial(tensor: torch.Tensor) -> bool:
    """Whether torch copies it on one thread, as it does on the CPU if it is small or transposed."""
    is_transposed = tensor.ndim == 2 and tensor.stride(0) == 1
    return tensor.is_cpu and (tensor.numel() <= _TORCH_GRAIN or is_transposed)

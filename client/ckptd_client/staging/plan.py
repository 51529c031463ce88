"""The plan of a save: which tensors go where in which files. It holds no pointer, so it serves
for as long as the state keeps its structure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import msgspec
import torch

from ckptd.errors import SaveError
from ckptd.format.checksums import BLOCK_BYTES
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box, row_major_strides, split
from ckptd.format.image import METADATA, alignment_of, lay_out
from ckptd.format.index import Division, Piece, Shard
from ckptd.format.names import BARE, Key, dotted, item_folder, shard_path
from ckptd_client.devices.base import is_dense
from ckptd_client.devices.host_copy import is_copied_serially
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

_ByLeaf = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]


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

    def __init__(self, dtype: torch.dtype, segments: list[_Segment]) -> None:
        self._carrier = carrier(dtype)
        self._reinterpret = self._carrier != dtype
        self.leaves = [segment.leaf for segment in segments]
        self._cuts = [(n, segment.cut) for n, segment in enumerate(segments) if segment.cut]
        self._pieces = [segment.piece for segment in segments]

    def sources(self, tensors: _ByLeaf) -> list[torch.Tensor]:
        found = [tensors[leaf] for leaf in self.leaves]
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

    def sources(self, tensors: _ByLeaf) -> list[list[torch.Tensor]]:
        """What each batch is copied from."""
        return [batch.sources(tensors) for batch in self.batches]


class Plan(NamedTuple):
    leaves: list[Leaf]
    # The numbers of the leaves that may be read after the call.
    deferred: frozenset[int]
    parts: list[Part]
    divisions: dict[str, Division]


class Arrangement(NamedTuple):
    """What another program needs of the files, to read them in place."""

    # Tensors are cut only if they are too large for the budget.
    whole_tensors: bool = False
    # An item that goes into one file, if it can, and that file's path.
    single_file: tuple[str, str] | None = None


def make_plan(
    flat: Flat,
    rank: int,
    max_host_bytes: int,
    arrangement: Arrangement,
    deferred: frozenset[int] = frozenset(),
) -> Plan:
    work = divide(flat.leaves, may_cut=not arrangement.whole_tensors)
    limit = max_host_bytes // 2
    limit = limit if arrangement.whole_tensors else min(limit, _PART_LIMIT_BYTES)
    item, its_path = arrangement.single_file or ("", "")
    naming = _Naming()
    occurrences: Counter[Key] = Counter()
    lanes: defaultdict[_Lane, list[_Segment]] = defaultdict(list)
    for number, box in work.writes:
        key, dtype, _, device, _, frozen = flat.leaves[number]
        folder, name = naming.place(key)
        for cut in split(box, limit // dtype.itemsize):
            occurrence = occurrences[key]
            occurrences[key] += 1
            unique = name if occurrence < _MAX_LANES else naming.unused(folder, name)
            segment = _segment(flat.leaves, number, cut, unique)
            may_wait = number in deferred and folder != item
            may_wait = may_wait and is_dense(_source(segment, flat.tensors))
            lanes[_Lane(folder, device, may_wait, occurrence % _MAX_LANES, frozen)].append(segment)
    for number, box in work.samples:
        lane = _Lane(None, flat.leaves[number][3], False, 0)
        lanes[lane].append(_segment(flat.leaves, number, box, str(number)))

    total = sum(segment.piece.nbytes for segments in lanes.values() for segment in segments)
    target = min(max(total // _PARTS_WANTED, _SMALL_PART_BYTES), _LARGE_PART_BYTES, limit)
    numbers: defaultdict[str, Iterator[int]] = defaultdict(count)
    parts: list[Part] = []
    for lane, segments in lanes.items():
        is_single = item and [other for other in lanes if other.folder == item] == [lane]
        groups = list(_fill(segments, limit if is_single else target))
        for group in groups:
            path = lane.folder and shard_path(lane.folder, rank, next(numbers[lane.folder]))
            path = its_path if is_single and len(groups) == 1 else path
            parts.append(_part(len(parts), path or "", lane, group, flat.tensors))
    return Plan(flat.leaves, deferred, parts, work.divisions)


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
    key, dtype, size, _, holding, _ = leaves[number]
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
    segments.sort(key=lambda segment: -alignment_of(segment.piece.nbytes))
    pieces = [segment.piece for segment in segments]
    names = [segment.name for segment in segments]
    header = lay_out(pieces, names)
    size = pieces[-1].start + pieces[-1].nbytes
    # One odd tensor in a list would cost all the others their fused copy.
    alike: defaultdict[tuple[torch.dtype, bool, bool], list[_Segment]] = defaultdict(list)
    for segment in segments:
        if segment.piece.nbytes:
            source = _source(segment, tensors)
            alike[source.dtype, source.is_contiguous(), is_copied_serially(source)].append(segment)
    shard = msgspec.msgpack.encode(Shard(path, size, len(header), BLOCK_BYTES, pieces))
    batches = [Batch(dtype, group) for (dtype, _, _), group in alike.items()]
    return Part(number, path, names, lane.device, lane.deferred, header, size, shard, batches)


def _source(segment: _Segment, tensors: list[torch.Tensor]) -> torch.Tensor:
    return view_of(tensors[segment.leaf], segment.cut) if segment.cut else tensors[segment.leaf]

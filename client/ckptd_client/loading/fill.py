"""Moving bytes from storage into tensors. Each of several threads reads, verifies and copies a few
megabytes at a time, so the three overlap and memory stays bounded.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from ckptd.catalog.source import Blocks, Located, Source, first_fault, runs
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box, Shape, extent, row_major_strides, split
from ckptd.format.image import ALIGNMENT, aligned
from ckptd.host import cores
from ckptd.threads import map_in_threads
from ckptd_client.devices import Device, Devices
from ckptd_client.devices.base import Pair
from ckptd_client.staging.buffer import Buffer
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.tensors import carrier, view_of

_CPU = torch.device("cpu")
_MANY_SLABS = 64
_MEBIBYTE = 1 << 20
_RUN_BYTES = 8 * _MEBIBYTE
_RUNS_PER_THREAD = 4
_ADDED_ELEMENTS = 1 << 18

# Threads that each make many tiny calls spend their time passing the GIL around.
_one_at_a_time = threading.Lock()


class Fill(NamedTuple):
    """`box` of a saved piece goes into `target`, which has the box's size."""

    source: Located
    box: Box
    target: torch.Tensor
    # Whether other ranks are likely to read the same bytes.
    is_common: bool
    # If set, this multiple of the values is added to the target.
    weight: float | None = None


class _Slab(NamedTuple):
    blocks: Blocks
    # The file offset of the target's first element, and the piece's strides.
    start: int
    strides: Shape
    target: torch.Tensor
    weight: float | None


class Run(NamedTuple):
    """What one read fetches."""

    slabs: list[_Slab]
    cached: bool

    @property
    def buffer_bytes(self) -> int:
        span = max(slab.blocks.end for slab in self.slabs) - self.slabs[0].blocks.start
        return aligned(span) + ALIGNMENT

    def from_memory(
        self, source: Source, devices: Devices, pinned: memoryview | None = None
    ) -> bool:
        """Return False if the source's images lack these bytes, or have them damaged."""
        image, origin = source.images.get(self.slabs[0].blocks.source.shard.path), 0
        if image is None:
            return False
        if pinned:
            origin = self.slabs[0].blocks.start // ALIGNMENT * ALIGNMENT
            wanted = image[origin : origin + self.buffer_bytes]
            image = pinned[: len(wanted)]
            np.copyto(np.asarray(image), np.asarray(wanted))  # Without the GIL.
        if first_fault([slab.blocks for slab in self.slabs], image, origin):
            return False
        _copy(self.slabs, image, origin, devices)
        return True

    def from_storage(self, source: Source, devices: Devices, buffer: memoryview) -> None:
        origin = source.read([slab.blocks for slab in self.slabs], buffer, cached=self.cached)
        _copy(self.slabs, buffer, origin, devices)


def fills_for(
    overlaps: Iterable[tuple[Located, Box]],
    box: Box,
    target: torch.Tensor,
    is_common: bool,
    weight: float | None = None,
) -> list[Fill]:
    """`target` stands for `box`, and each overlap goes to its own part of it."""
    return [
        Fill(
            source,
            common,
            target if common == box else view_of(target, common.relative_to(box.offset)),
            is_common,
            weight,
        )
        for source, common in overlaps
    ]


def plan_runs(fills: list[Fill], has_neighbours: bool, limit: int = _RUN_BYTES) -> list[Run]:
    by_file: defaultdict[tuple[str, bool], list[_Slab]] = defaultdict(list)
    for fill in fills:
        # A cut across rows still reads whole rows, most of them for other ranks.
        cached = has_neighbours and (
            fill.is_common or fill.box.size[1:] != fill.source.piece.size[1:]
        )
        by_file[fill.source.shard.path, cached].extend(_slabs(fill, limit))
    return [
        Run(run, cached)
        for (_, cached), slabs in by_file.items()
        for run in runs(slabs, attrgetter("blocks"), limit)
    ]


def own_devices() -> Devices:
    """For a process that reads alone."""
    return Devices(cores(), DEFAULT_TIMEOUT)


def run_fills(
    source: Source, fills: list[Fill], has_neighbours: bool, devices: Devices | None = None
) -> int:
    """Return how many bytes came from the source's images in memory."""
    if not fills:
        return 0
    devices = own_devices() if devices is None else devices
    devices.await_pinned(fill.target for fill in fills if fill.target.is_cpu)
    used = [devices[each] for each in {fill.target.device for fill in fills}]
    for each in used:
        each.follow_compute()
    device = max(used, key=attrgetter("is_remote"))
    # Large buffers for a small load would take longer to make than to fill.
    share = sum(fill.target.nbytes for fill in fills) // (_RUNS_PER_THREAD * device.load_threads)
    limit = min(max(share // _MEBIBYTE, 1) * _MEBIBYTE, device.load_bytes)
    todo, recalled = plan_runs(fills, has_neighbours, limit), 0
    buffers = _Buffers(device, max(run.buffer_bytes for run in todo))

    def recall(run: Run) -> bool:
        with buffers.lend() if device.is_remote else nullcontext() as pinned:
            return run.from_memory(source, devices, pinned)

    def fetch(run: Run) -> None:
        with buffers.lend() as buffer:
            run.from_storage(source, devices, buffer)

    with closing(buffers):
        if source.images:
            # With no disk to wait for, more threads than cores only get in each other's way.
            found = map_in_threads(recall, todo, min(device.load_threads, devices.cores))
            recalled = sum(s.target.nbytes for run in compress(todo, found) for s in run.slabs)
            todo = [run for run, is_done in zip(todo, found, strict=True) if not is_done]
        map_in_threads(fetch, todo, max(device.load_threads, source.read_threads))
    return recalled


class _Buffers:
    """A buffer for each thread that reads, pinned for the device, and made when first needed."""

    def __init__(self, device: Device, capacity: int) -> None:
        self._device, self._capacity = device, capacity
        self._free: list[Buffer] = []

    @contextmanager
    def lend(self) -> Iterator[memoryview]:
        try:
            buffer = self._free.pop()
        except IndexError:
            buffer = Buffer.allocate(self._capacity).made_ready(self._device, threads=1)
        try:
            yield buffer.bytes
        finally:
            self._free.append(buffer)

    def close(self) -> None:
        for buffer in self._free:
            buffer.close()


def _slabs(fill: Fill, limit: int) -> Iterator[_Slab]:
    source, box, target, _, weight = fill
    piece = source.piece
    strides = source.strides or row_major_strides(piece.size)
    if box.size == piece.size and not source.strides and (nbytes := piece.nbytes) <= limit:
        blocks = Blocks(source, piece.start, piece.start + nbytes)
        yield _Slab(blocks, piece.start, strides, target, weight)
        return
    width = DTYPES[piece.dtype].width
    first = _position(box.relative_to(piece.offset).offset, strides)
    if source.strides:
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        target, strides = target.permute(order), tuple(strides[dim] for dim in order)
    elif extent(box.size, strides) == box.volume and target.is_contiguous():
        # As one row it can be cut at the edges of blocks, so that none is read twice.
        target, strides = target.view(-1), (1,)
    for cut in split(Box.whole(target.shape), limit // width, strides):
        start = (first + _position(cut.offset, strides)) * width
        blocks = Blocks.covering(source, start, start + extent(cut.size, strides) * width)
        yield _Slab(blocks, piece.start + start, strides, view_of(target, cut), weight)


def _position(offset: Shape, strides: Shape) -> int:
    return sum(at * stride for at, stride in zip(offset, strides, strict=True))


def _copy(slabs: list[_Slab], memory: memoryview, origin: int, devices: Devices) -> None:
    pairs: defaultdict[torch.device, list[Pair]] = defaultdict(list)
    typed: dict[tuple[torch.dtype, int], torch.Tensor] = {}
    with torch.inference_mode(), _one_at_a_time if len(slabs) > _MANY_SLABS else nullcontext():
        for blocks, start, strides, target, weight in slabs:
            dtype = TORCH_DTYPES[blocks.source.piece.dtype]
            if dtype == target.dtype and carrier(dtype) != dtype and weight is None:
                dtype = carrier(dtype)
                target = target.view(dtype)
            # Other formats than ours put a tensor at any byte.
            first, skew = divmod(start - origin, dtype.itemsize)
            if (dtype, skew) not in typed:
                count = (len(memory) - skew) // dtype.itemsize
                typed[dtype, skew] = torch.frombuffer(memory, dtype=dtype, count=count, offset=skew)
            values = typed[dtype, skew].as_strided(target.shape, strides, first)
            if weight is None:
                pairs[target.device].append((target, values))
            else:
                # torch widens the values into a temporary, which had better stay in the cache.
                for cut in split(Box.whole(target.shape), _ADDED_ELEMENTS):
                    view_of(target, cut).add_(view_of(values, cut), alpha=weight)
        # Under the lock, since the CPU's copies are made one call at a time.
        devices[_CPU].upload(pairs.pop(_CPU, []))
    for device, its_pairs in pairs.items():
        devices[device].upload(its_pairs)

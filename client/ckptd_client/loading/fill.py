"""Moving bytes from storage into tensors. Each of a few threads reads, verifies and copies a few
megabytes at a time, so the three overlap and memory stays bounded.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import torch

from ckptd.catalog.source import Blocks, Located, Source, first_fault, runs
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box, Shape, extent, row_major_strides, split
from ckptd.format.image import ALIGNMENT, aligned
from ckptd.threads import map_in_threads
from ckptd_client.staging import cuda
from ckptd_client.staging.buffer import Buffer
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.tensors import carrier, view_of

_MOST_MEMORY_THREADS = 8
_MANY_SLABS = 64
_MEBIBYTE = 1 << 20
_RUN_BYTES = 8 * _MEBIBYTE
_FEWEST_RUNS = 16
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

    def from_memory(self, source: Source) -> bool:
        image = source.images.get(self.slabs[0].blocks.source.shard.path)
        if image is None or first_fault([slab.blocks for slab in self.slabs], image, 0):
            return False
        _copy(self.slabs, image, 0)
        return True

    def from_storage(self, source: Source, buffer: memoryview) -> None:
        origin = source.read([slab.blocks for slab in self.slabs], buffer, cached=self.cached)
        _copy(self.slabs, buffer, origin)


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


def run_fills(source: Source, fills: list[Fill], has_neighbours: bool) -> int:
    """Return how many bytes came from the source's images in memory."""
    gpu = None
    for gpu in filter(None, map(cuda.gpu_for, {fill.target.device for fill in fills})):
        # The threads copy on other streams than the caller's.
        gpu.follow_compute()
        gpu.wait(gpu.mark())
    # Large buffers for a small load would take longer to make than to fill.
    mebibytes = sum(fill.target.nbytes for fill in fills) // _FEWEST_RUNS // _MEBIBYTE
    limit = min(max(mebibytes, 1) * _MEBIBYTE, _RUN_BYTES)
    todo, recalled = plan_runs(fills, has_neighbours, limit), 0
    if source.images:
        # With no disk to wait for, more threads than cores only get in each other's way.
        threads = min(_MOST_MEMORY_THREADS, len(os.sched_getaffinity(0)))
        found = map_in_threads(lambda run: run.from_memory(source), todo, threads)
        recalled = sum(slab.target.nbytes for run in compress(todo, found) for slab in run.slabs)
        todo = [run for run, is_done in zip(todo, found, strict=True) if not is_done]
    buffers: list[Buffer] = []

    def fetch(run: Run) -> None:
        buffer = buffers.pop()
        try:
            run.from_storage(source, buffer.bytes)
        finally:
            buffers.append(buffer)

    capacity = max((run.buffer_bytes for run in todo), default=0)
    try:
        for _ in range(min(source.read_threads, len(todo))):
            buffers.append(Buffer.allocate(capacity).made_ready(gpu, huge_pages=True))
        map_in_threads(fetch, todo, len(buffers))
    finally:
        for buffer in buffers:
            buffer.close()
    return recalled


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


def _copy(slabs: list[_Slab], memory: memoryview, origin: int) -> None:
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
            if weight is None and target.is_cpu and target.ndim == 2 and target.stride(0) == 1:
                target.T.copy_(values.T.contiguous())  # torch transposes quickly only this way.
            elif weight is None:
                target.copy_(values)
            else:
                # torch widens the values into a temporary, which had better stay in the cache.
                for cut in split(Box.whole(target.shape), _ADDED_ELEMENTS):
                    view_of(target, cut).add_(view_of(values, cut), alpha=weight)

"""Moving bytes from storage into tensors. Each of a few threads reads, verifies and copies a few
megabytes at a time, so the three overlap and memory stays bounded.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

import torch

from ckptd.catalog.reader import Blocks, Located, Reader, first_fault, runs
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Box, Shape, extent, row_major_strides, split
from ckptd.format.image import ALIGNMENT, aligned
from ckptd_client.staging import cuda
from ckptd_client.staging.buffer import Buffer
from ckptd_client.staging.threads import map_in_threads
from ckptd_client.state.codecs import TORCH_DTYPES
from ckptd_client.state.tensors import carrier, view_of

Images = Mapping[str, memoryview]

_NO_IMAGES: Images = {}
_THREADS = 4
_MOST_MEMORY_THREADS = 8
_MANY_SLABS = 64
_RUN_BYTES = 8 << 20


class Fill(NamedTuple):
    """`box` of a saved piece goes into `target`, which has the box's size."""

    source: Located
    box: Box
    target: torch.Tensor
    # Whether other ranks are likely to read the same bytes.
    is_common: bool


class _Slab(NamedTuple):
    blocks: Blocks
    # The file offset of the target's first element, and the piece's strides.
    start: int
    strides: Shape
    target: torch.Tensor


def run_fills(
    reader: Reader, fills: list[Fill], has_neighbours: bool, images: Images = _NO_IMAGES
) -> int:
    """Return how many bytes came from `images`, which may hold shards, by path."""
    by_file: defaultdict[tuple[str, bool], list[_Slab]] = defaultdict(list)
    for fill in fills:
        # A cut across rows still reads whole rows, most of them for other ranks.
        cached = has_neighbours and (
            fill.is_common or fill.box.size[1:] != fill.source.piece.size[1:]
        )
        by_file[fill.source.shard.path, cached].extend(_slabs(fill))
    tasks = [
        (run, cached)
        for (_, cached), slabs in by_file.items()
        for run in runs(slabs, attrgetter("blocks"), _RUN_BYTES)
    ]
    gpu = None
    for gpu in filter(None, map(cuda.gpu_for, {fill.target.device for fill in fills})):
        # The threads copy on other streams than the caller's.
        gpu.follow_compute()
        gpu.wait(gpu.mark())
    one_at_a_time = threading.Lock()

    def copy(run: list[_Slab], memory: memoryview, origin: int) -> None:
        # Threads that each make many tiny calls spend their time passing the GIL around.
        with torch.inference_mode(), one_at_a_time if len(run) > _MANY_SLABS else nullcontext():
            _copy(run, memory, origin)

    def from_memory(run: list[_Slab]) -> bool:
        image = images.get(run[0].blocks.source.shard.path)
        if image is None or first_fault([slab.blocks for slab in run], image, 0):
            return False
        copy(run, image, 0)
        return True

    def from_storage(task: tuple[list[_Slab], bool]) -> None:
        run, cached = task
        buffer = buffers.pop()
        try:
            origin = reader.read([slab.blocks for slab in run], buffer.bytes, cached=cached)
            copy(run, buffer.bytes, origin)
        finally:
            buffers.append(buffer)

    recalled = 0
    if images:
        found = map_in_threads(from_memory, [run for run, _ in tasks], _memory_threads())
        recalled = sum(slab.target.nbytes for run, _ in compress(tasks, found) for slab in run)
        tasks = [task for task, is_done in zip(tasks, found, strict=True) if not is_done]
    buffers: list[Buffer] = []
    capacity = aligned(max((_span(run) for run, _ in tasks), default=0)) + ALIGNMENT
    try:
        for _ in range(min(_THREADS, len(tasks))):
            buffers.append(Buffer.allocate(capacity).made_ready(gpu, huge_pages=True))
        map_in_threads(from_storage, tasks, len(buffers))
    finally:
        for buffer in buffers:
            buffer.close()
    return recalled


def _memory_threads() -> int:
    """With no disk to wait for, more threads than cores only get in each other's way."""
    return min(_MOST_MEMORY_THREADS, len(os.sched_getaffinity(0)))


def _slabs(fill: Fill) -> Iterator[_Slab]:
    source, box, target, _ = fill
    piece = source.piece
    strides = row_major_strides(piece.size)
    if box.size == piece.size:
        nbytes = piece.nbytes
        if nbytes <= _RUN_BYTES:
            yield _Slab(
                Blocks(source, piece.start, piece.start + nbytes), piece.start, strides, target
            )
            return
    width = DTYPES[piece.dtype].width
    first = _position(box.relative_to(piece.offset).offset, strides)
    if extent(box.size, strides) == box.volume and target.is_contiguous():
        # As one row it can be cut at the edges of blocks, so that none is read twice.
        target, strides = target.view(-1), (1,)
    for cut in split(Box.whole(target.shape), _RUN_BYTES // width, strides):
        start = (first + _position(cut.offset, strides)) * width
        blocks = Blocks.covering(source, start, start + extent(cut.size, strides) * width)
        yield _Slab(blocks, piece.start + start, strides, view_of(target, cut))


def _position(offset: Shape, strides: Shape) -> int:
    return sum(at * stride for at, stride in zip(offset, strides, strict=True))


def _span(run: list[_Slab]) -> int:
    return max(slab.blocks.end for slab in run) - run[0].blocks.start


def _copy(run: list[_Slab], memory: memoryview, origin: int) -> None:
    typed: dict[torch.dtype, torch.Tensor] = {}
    for blocks, start, strides, target in run:
        dtype = TORCH_DTYPES[blocks.source.piece.dtype]
        if dtype == target.dtype and carrier(dtype) != dtype:
            dtype = carrier(dtype)
            target = target.view(dtype)
        if dtype not in typed:
            count = len(memory) // dtype.itemsize
            typed[dtype] = torch.frombuffer(memory, dtype=dtype, count=count)
        first = (start - origin) // dtype.itemsize
        target.copy_(typed[dtype].as_strided(target.shape, strides, first))

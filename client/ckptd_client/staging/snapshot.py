"""One snapshot on its way into shared memory: every copy, and what waits for what.

A part takes one of two routes. It is *captured* into device scratch and drained from there while
training runs, or it is copied *straight* to the host. Either way, training must not change its
tensors until they have been read:

    on a GPU       the compute stream waits, at the call, for the side stream to have read them
    on the CPU     they are read before the call returns
    if deferred    both waits move to `fence`
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from ckptd.format.geometry import Box, split
from ckptd_client.staging import cuda
from ckptd_client.staging.cpu import Tensors, copy_part
from ckptd_client.staging.cuda import Gpu
from ckptd_client.staging.plan import Part
from ckptd_client.staging.pool import Pool, Slot
from ckptd_client.staging.scratch import Scratch
from ckptd_client.state.tensors import view_of

# The most that a trainer's own copy to the host can find ahead of it: about 0.6 ms of PCIe 5.
CHUNK_BYTES = 32 << 20
# Smaller tensors are queued several at a time, to spare each its round trip.
_SMALL_PER_CHUNK = 128


@dataclass
class Staged:
    part: Part
    slot: Slot
    # If set, the slot is filled only once this event has happened.
    event: Any = None
    sums: bytes | None = None


class Sink(Protocol):
    def hand_over(self, staged: Staged, release: Callable[[], None]) -> None:
        """Take a part, and call `release` when its memory may be used again."""

    def check(self) -> None:
        """Raise if the save has failed."""


class Snapshot:
    def __init__(self, parts: list[Part], tensors: Tensors, pool: Pool, sink: Sink) -> None:
        self._parts = parts
        self._gpu_of = {part: cuda.gpu_for(part.device) for part in parts}
        self.gpus = {gpu for gpu in self._gpu_of.values() if gpu}
        # Filled in by the stager, and emptied here.
        self.scratch: dict[Part, Scratch] = {}
        self._tensors = tensors
        self._pool = pool
        self._sink = sink
        self._filled: list[Staged] = []
        self._deferred: dict[Part, list[Tensors]] = {}
        self._deferred_read = threading.Event()
        self._captured: dict[Gpu, Any] = {}

    @property
    def is_staged(self) -> bool:
        return not (self._filled or self._deferred or self.scratch)

    def begin(self) -> None:
        """On the trainer's thread: all that must happen before training goes on."""
        for gpu in self.gpus:
            gpu.follow_compute()
        self._capture(deferred=False)
        straight = [part for part in self._parts if part not in self.scratch]
        # The GPU's first, so that its copies run while the CPU's are made.
        for part in sorted(straight, key=lambda part: self._gpu_of[part] is None):
            if part.deferred:
                self._deferred[part] = self._sources(part)
            else:
                self._copy_straight(part)
                if not self.gpus:
                    self._hand_over()  # The disk can then work while the rest is copied.
        for gpu in self.gpus:
            gpu.hold_compute(gpu.mark())
        self._capture(deferred=True)
        self._captured = {gpu: gpu.mark() for gpu in self.gpus}
        if not self._deferred:
            self._deferred_read.set()

    def finish(self) -> None:
        """On any thread: the rest, until every part has been handed over."""
        self._hand_over()
        for gpu, event in self._captured.items():
            gpu.wait(event)  # Asleep, where a blocking copy would spin.
        for part, sources in self._deferred.items():
            staged = self._acquire(part)
            if its_gpu := self._gpu_of[part]:
                for targets, batch in zip(staged.slot.views, sources, strict=True):
                    _drain(its_gpu, targets, batch)
            else:
                staged.sums = copy_part(part, staged.slot.buffer, staged.slot.views, sources)
                self._hand_over()
        self._deferred_read.set()
        self._hand_over()
        for part, scratch in self.scratch.items():
            data = slice(len(part.header), part.size)
            target = self._acquire(part).slot.buffer.tensor[data]
            _drain(scratch.gpu, [target], [scratch.image[data]])
            scratch.give_back()
            self._hand_over()

    def fence(self) -> None:
        """Keep what the calling thread does next from changing tensors that are yet to be read."""
        self._deferred_read.wait()
        for gpu, event in self._captured.items():
            gpu.hold_compute(event)

    def close(self) -> None:
        """Let go of everything, whether or not staging got to its end."""
        try:
            for gpu in self.gpus:
                gpu.wait(gpu.mark())
            for scratch in self.scratch.values():
                scratch.give_back()
            for staged in self._filled:
                self._pool.release(staged.slot)
        finally:
            self._filled, self._tensors, self._deferred, self._captured = [], [], {}, {}
            self._deferred_read.set()

    def _sources(self, part: Part) -> list[Tensors]:
        return [batch.sources(self._tensors) for batch in part.batches]

    def _capture(self, *, deferred: bool) -> None:
        for part, scratch in self.scratch.items():
            if part.deferred == deferred:
                _queue(scratch.gpu, scratch.views or [], self._sources(part))

    def _copy_straight(self, part: Part) -> None:
        staged, sources, gpu = self._acquire(part), self._sources(part), self._gpu_of[part]
        if gpu:
            _queue(gpu, staged.slot.views, sources)
            staged.event = gpu.mark()
        else:
            staged.sums = copy_part(part, staged.slot.buffer, staged.slot.views, sources)

    def _acquire(self, part: Part) -> Staged:
        self._sink.check()
        slot = self._pool.acquire(part, before_waiting=self._hand_over)
        self._filled.append(Staged(part, slot))
        return self._filled[-1]

    def _hand_over(self) -> None:
        self._sink.check()
        while self._filled:
            staged = self._filled[0]
            if staged.event and (gpu := self._gpu_of[staged.part]):
                gpu.wait(staged.event)
            del self._filled[0]
            self._sink.hand_over(staged, partial(self._pool.release, staged.slot))


def _queue(gpu: Gpu, views: list[Tensors], sources: list[Tensors]) -> None:
    for targets, batch in zip(views, sources, strict=True):
        gpu.copy(targets, batch)


def _drain(gpu: Gpu, targets: Tensors, sources: Tensors) -> None:
    """Copy to the host behind training, leaving gaps for its own copies."""
    pairs = list(zip(targets, sources, strict=True))
    small = [pair for pair in pairs if pair[0].nbytes * _SMALL_PER_CHUNK <= CHUNK_BYTES]
    large = [pair for pair in pairs if pair[0].nbytes * _SMALL_PER_CHUNK > CHUNK_BYTES]
    for start in range(0, len(small), _SMALL_PER_CHUNK):
        gpu.copy(*map(list, zip(*small[start : start + _SMALL_PER_CHUNK], strict=True)))
        gpu.wait(gpu.mark())
    if large:
        gpu.copy_in_turn(*(list(_chunks(side)) for side in zip(*large, strict=True)))


def _chunks(tensors: tuple[torch.Tensor, ...]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        if tensor.nbytes <= CHUNK_BYTES:
            yield tensor
        else:
            boxes = split(Box.whole(tensor.shape), CHUNK_BYTES // tensor.itemsize)
            yield from (view_of(tensor, box) for box in boxes)

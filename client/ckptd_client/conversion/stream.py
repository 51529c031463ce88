"""Turning the plan of a file into its bytes. Threads fill windows ahead of whoever writes them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import torch

from ckptd.format.geometry import Box, stretch
from ckptd.format.image import aligned
from ckptd.host import cores
from ckptd_client.conversion.recipes import Maker, Portion, pages

# Bytes done, and of how many.
Progress = Callable[[int, int], None]

_WINDOW_BYTES = 8 << 20
_THREADS = min(max(cores(), 4), 8)


class Values(NamedTuple):
    """A box of a tensor, in row-major order. In a file it must start at a multiple of its width."""

    tensor: torch.Tensor
    box: Box

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Values":
        return cls(tensor, Box.whole(tensor.shape))


Segment = bytes | Values
# A segment's position in a window, and the range of its own bytes that goes there.
_Slice = tuple[Segment, int, int, int]


def size_of(segment: Segment) -> int:
    return (
        len(segment) if isinstance(segment, bytes) else segment.box.volume * segment.tensor.itemsize
    )


class Streamer:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._free = [pages(_WINDOW_BYTES) for _ in range(_THREADS + 2)]
        self._maker = Maker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def windows(self, segments: Sequence[Segment]) -> Iterator[memoryview]:
        """Whole pages, each valid until the next is asked for. The last is padded."""
        ahead: deque[tuple[memoryview, Future[int]]] = deque()
        slices = _in_windows(segments)
        while True:
            while self._free and (wanted := next(slices, None)):
                window = self._free.pop()
                ahead.append((window, self._threads.submit(self._fill, window, wanted)))
            if not ahead:
                return
            window, filled = ahead.popleft()
            yield window[: aligned(filled.result())]
            self._free.append(window)

    def _fill(self, window: memoryview, slices: list[_Slice]) -> int:
        image = torch.frombuffer(window, dtype=torch.uint8)
        portions = []
        for segment, at, first, end in slices:
            if isinstance(segment, bytes):
                window[at : at + end - first] = segment[first:end]
                continue
            tensor, width = segment.tensor, segment.tensor.itemsize
            for box in stretch(segment.box, first // width, end // width):
                target = image[at : (at := at + box.volume * width)].view(tensor.dtype)
                portions.append(Portion(tensor, box, target.view(box.size)))
        self._maker.make(portions)
        _, at, first, end = slices[-1]
        return at + end - first


def _in_windows(segments: Sequence[Segment]) -> Iterator[list[_Slice]]:
    slices: list[_Slice] = []
    filled = 0
    for segment in segments:
        first, size = 0, size_of(segment)
        while first < size:
            end = min(size, first + _WINDOW_BYTES - filled)
            slices.append((segment, filled, first, end))
            first, filled = end, filled + end - first
            if filled == _WINDOW_BYTES:
                yield slices
                slices, filled = [], 0
    if slices:
        yield slices

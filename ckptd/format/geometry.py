"""Boxes: the rectangular regions of a tensor that ranks hold, write and read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

# The work of checking a tiling doubles with each.
_MAX_CUT_DIMENSIONS = 12


class Box(NamedTuple):
    offset: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return prod(self.size)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + length) for at, length in zip(*self, strict=True))

    def fits_in(self, shape: Shape) -> bool:
        return len(self.offset) == len(self.size) == len(shape) and all(
            0 <= start <= start + length <= limit
            for start, length, limit in zip(*self, shape, strict=True)
        )

    def intersect(self, other: "Box") -> "Box | None":
        offset = tuple(map(max, self.offset, other.offset))
        size = tuple(
            min(a + m, b + n) - start
            for a, m, b, n, start in zip(*self, *other, offset, strict=True)
        )
        return Box(offset, size) if all(length > 0 for length in size) else None

    def relative_to(self, origin: Shape) -> "Box":
        return Box(tuple(a - b for a, b in zip(self.offset, origin, strict=True)), self.size)

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        """The part of this box that begins `start` steps into it along `dim`."""
        return Box(
            (*self.offset[:dim], self.offset[dim] + start, *self.offset[dim + 1 :]),
            (*self.size[:dim], length, *self.size[dim + 1 :]),
        )


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def extent(size: Shape, strides: Shape) -> int:
    """Elements from the first of a non-empty box to its last, in a layout with these strides."""
    return 1 + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))


def split(box: Box, limit: int, strides: Shape | None = None) -> Iterator[Box]:
    """Cut a box into boxes that extend over at most `limit` elements each, in row-major order."""
    strides = strides or row_major_strides(box.size)
    if not box.volume or extent(box.size, strides) <= limit:
        yield box
        return
    dim = next(dim for dim, length in enumerate(box.size) if length > 1)
    rows = max(1, min(limit // strides[dim], box.size[dim] - 1))
    for start in range(0, box.size[dim], rows):
        yield from split(box.narrow(dim, start, min(rows, box.size[dim] - start)), limit, strides)


def stretch(box: Box, first: int, end: int, dim: int = 0) -> Iterator[Box]:
    """The few boxes that make up elements `first` to `end` of a box, in row-major order."""
    if first >= end:
        return
    if end - first == box.volume:
        yield box
        return
    row = prod(box.size[dim + 1 :])
    top, bottom = -(-first // row), end // row
    if first % row:
        partial = box.narrow(dim, top - 1, 1)
        yield from stretch(partial, first % row, min(end - (top - 1) * row, row), dim + 1)
    if top < bottom:
        yield box.narrow(dim, top, bottom - top)
    if top <= bottom and end % row:
        yield from stretch(box.narrow(dim, bottom, 1), 0, end % row, dim + 1)


def tiling_fault(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Say where `boxes` fail to cover `shape` exactly once, or None if they do.

    A box's indicator function is determined by its corners, with alternating signs. Boxes tile
    a shape exactly when their corners cancel against the shape's own, so no two are compared.
    """
    if list(boxes) == [Box.whole(shape)] or _is_sliced(shape, boxes):
        return None
    for box in boxes:
        if not box.fits_in(shape):
            return f"a piece of size {box.size} at {box.offset} lies outside the shape {shape}"
    cut = [dim for dim, length in enumerate(shape) if any(b.size[dim] != length for b in boxes)]
    if len(cut) > _MAX_CUT_DIMENSIONS:
        return f"it is cut along more than {_MAX_CUT_DIMENSIONS} dimensions"
    corners: Counter[Shape] = Counter()
    for box, weight in [(Box.whole(shape), -1), *((box, 1) for box in boxes)]:
        if box.volume:
            for far in product((0, 1), repeat=len(cut)):
                corner = list(box.offset)
                for dim, is_far in zip(cut, far, strict=True):
                    corner[dim] += is_far * box.size[dim]
                corners[tuple(corner)] += weight * (-1) ** sum(far)
    first = min((corner for corner, count in corners.items() if count), default=None)
    if first is None:
        return None
    return f"{'several pieces hold' if corners[first] > 0 else 'no piece holds'} element {first}"


def _is_sliced(shape: Shape, boxes: Sequence[Box]) -> bool:
    """A quick way for the usual tiling, which is slices along one dimension."""
    size = boxes[0].size if boxes and len(boxes[0].size) == len(shape) else shape
    dim = next((dim for dim, length in enumerate(shape) if size[dim] != length), None)
    if dim is None:
        return False
    zeros, end = (0,) * len(shape), 0
    before, after = (zeros[:dim], shape[:dim]), (zeros[dim + 1 :], shape[dim + 1 :])
    for offset, size in sorted(boxes):
        if offset != (*before[0], end, *after[0]) or (size[:dim], size[dim + 1 :]) != (
            before[1],
            after[1],
        ):
            return False
        end += size[dim] if len(size) > dim else 0
    return end == shape[dim]

"""Boxes and tilings, against brute force."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.format import geometry
from ckptd.format.geometry import Box, extent, row_major_strides, split, tiling_fault

shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def boxes_in(shape):
    spans = st.tuples(
        *(st.lists(st.integers(0, n), min_size=2, max_size=2).map(sorted) for n in shape)
    )
    return spans.map(lambda s: Box(tuple(a for a, _ in s), tuple(b - a for a, b in s)))


def coverage(shape, boxes):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))] += 1
    return counts


@settings(max_examples=300)
@given(st.data(), shapes, st.integers(1, 30))
def test_tiling_agrees_with_counting(data, shape, limit):
    tiles = list(split(Box.whole(shape), limit))
    assert tiling_fault(shape, tiles) is None
    boxes = tiles[data.draw(st.integers(0, 2)) :] + data.draw(st.lists(boxes_in(shape), max_size=2))
    counts, fault = coverage(shape, boxes), tiling_fault(shape, boxes)
    wrong = [at for at in product(*map(range, shape)) if counts[at] != 1]
    if wrong:
        assert fault.endswith(f"element {wrong[0]}")
        assert fault.startswith("several" if counts[wrong[0]] else "no piece")
    else:
        assert fault is None


@given(st.data(), shapes, st.integers(1, 30))
def test_splits_and_intersections_cover_what_they_should(data, shape, limit):
    a, b = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    strides = row_major_strides(shape)
    parts = list(split(a, limit, strides))
    assert (coverage(shape, parts) == coverage(shape, [a])).all()
    assert all(extent(part.size, strides) <= limit for part in parts if part.volume)
    common = a.intersect(b)
    assert (coverage(shape, [common] if common else []) == (coverage(shape, [a, b]) == 2)).all()


@pytest.mark.parametrize("side", [16, 32])
def test_checking_a_tiling_takes_linear_work(side, monkeypatch):
    corners = []
    counted = lambda *a, **k: (corners.append(c) or c for c in product(*a, **k))  # noqa: E731
    monkeypatch.setattr(geometry, "product", counted)
    shape = (2 * side, 2 * side)
    tiles = [Box((2 * i, 2 * j), (2, 2)) for i in range(side) for j in range(side)]
    assert tiling_fault(shape, tiles) is None
    assert len(corners) == 4 * (len(tiles) + 1)
    assert "no piece holds" in tiling_fault(shape, tiles[:100] + tiles[101:])
    assert "several" in tiling_fault(shape, [*tiles, Box((5, 5), (1, 1))])

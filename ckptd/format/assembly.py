"""What the votes say of some tensors that every rank holds alike: who wrote which box, and whether
repeats are equal. Where several ranks wrote the same thing, the lowest one's stands for them all.
"""

from math import prod
from typing import NamedTuple

from ckptd.errors import SaveError
from ckptd.format.ballot import Group
from ckptd.format.dtypes import DTYPES
from ckptd.format.geometry import Shape
from ckptd.format.manifest import Layout
from ckptd.format.names import Key, dotted

_GLOBAL = ("shard", "share")


class Holder(NamedTuple):
    rank: int
    group: Group
    # Where in the group each of the tensors is.
    positions: list[int]


class Assembly(NamedTuple):
    dtype: str
    shape: Shape
    layout: Layout
    # Of the tensors, by their place among the keys: those that differ between ranks.
    per_rank: set[int]
    # For each tensor, in copies beyond the first.
    repeated_bytes: int


def assemble(keys: list[Key], holders: list[Holder]) -> Assembly:
    """`holders` are in the order of their ranks."""
    first = holders[0]
    kinds = {(h.group.dtype, h.group.shape, h.group.spread in _GLOBAL): h for h in holders[::-1]}
    if len(kinds) > 1 and any(is_global for _, _, is_global in kinds):
        one, other = sorted(kinds.values(), key=lambda holder: holder.rank)[:2]
        raise SaveError(
            f"{dotted(keys[0])} is {_describe(one)} but {_describe(other)}. Declare it alike on "
            "every rank, or give different tensors different names"
        )
    if first.group.spread in _GLOBAL:
        layout, differing = _boxes(keys, holders)
        return Assembly(first.group.dtype, first.group.shape, layout, differing, 0)
    dtype, shape, boxes = first.group.dtype, first.group.shape, first.group.boxes
    differing = set()
    if len(kinds) > 1 or any(h.group.spread == "own" or h.group.boxes != boxes for h in holders):
        differing.update(range(len(keys)))
    for holder in holders[1:]:
        for box in range(len(boxes)):
            _compare(first, box, holder, box, differing)
    repeated = (len(holders) - 1) * prod(shape) * DTYPES[dtype].width
    return Assembly(dtype, shape, tuple((first.rank, *box) for box in boxes), differing, repeated)


def _boxes(keys: list[Key], holders: list[Holder]) -> tuple[Layout, set[int]]:
    writers: dict[tuple[Shape, Shape], tuple[Holder, int]] = {}
    differing: set[int] = set()
    for holder in holders:
        for number, box in enumerate(holder.group.boxes):
            if box in writers:
                _compare(*writers[box], holder, number, differing)
            else:
                writers[box] = holder, number
    # A rank that wrote only its share could not get its own version back.
    if differing and any(holder.group.spread == "share" for holder in holders):
        raise SaveError(
            f"{dotted(keys[min(differing)])} names different tensors in different groups of "
            "replicas. Give them different names, or wrap the item in PerRank"
        )
    return tuple([(holder.rank, *box) for box, (holder, _) in writers.items()]), differing


def _compare(a: Holder, box_a: int, b: Holder, box_b: int, differing: set[int]) -> None:
    if len(differing) == len(a.positions):
        return
    is_laid_alike = a.positions is b.positions and box_a == box_b
    if not (is_laid_alike and a.group.marks == b.group.marks):
        pairs = enumerate(zip(a.positions, b.positions, strict=True))
        differing.update(
            [n for n, (x, y) in pairs if a.group.mark(x, box_a) != b.group.mark(y, box_b)]
        )


def _describe(holder: Holder) -> str:
    group = holder.group
    kind = "sharded or replicated" if group.spread in _GLOBAL else "local"
    return f"a {kind} {group.dtype} tensor of shape {group.shape} on rank {holder.rank}"

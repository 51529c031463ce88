"""Which boxes of its tensors this rank writes. Replicas reach the same answer without talking."""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from ckptd.format.checksums import digest
from ckptd.format.geometry import Box, split
from ckptd.format.index import Division
from ckptd_client.ranks import Replicas
from ckptd_client.state.leaves import Leaf

# A tensor is cut between replicas only if it is large, both outright and against a rank's share.
_SMALLEST_CUT_BYTES = 16 << 10
_SHARE_FRACTION = 32
_SAMPLED_TENSORS = 32
_SAMPLED_ELEMENTS = 256


class Work(NamedTuple):
    """Boxes are local to their tensors, and come with the number of their leaf."""

    writes: list[tuple[int, Box]]
    samples: list[tuple[int, Box]]
    divisions: dict[str, Division]


def divide(leaves: list[Leaf], may_cut: bool) -> Work:
    work = Work([], [], {})
    groups: defaultdict[Replicas, list[int]] = defaultdict(list)
    for number, (_, _, size, _, holding, _) in enumerate(leaves):
        if holding.replicas:
            groups[holding.replicas].append(number)
        else:
            work.writes.append((number, Box.whole(size)))
    for replicas, numbers in groups.items():
        # The order of an optimizer's state can differ between replicas.
        numbers.sort(key=lambda n: (repr(leaves[n][0]), leaves[n][4].offset or ()))
        listing = repr([(*leaves[n][:3], leaves[n][4].shape, leaves[n][4].offset) for n in numbers])
        work.divisions[replicas.name] = Division(replicas.members, digest(listing.encode()))
        work.writes.extend(_share(leaves, numbers, replicas, may_cut))
        for number in numbers[:: -(-len(numbers) // _SAMPLED_TENSORS)]:
            work.samples.append(
                (number, next(split(Box.whole(leaves[number][2]), _SAMPLED_ELEMENTS)))
            )
    work.writes.sort()
    return work


def _share(
    leaves: list[Leaf], numbers: list[int], replicas: Replicas, may_cut: bool
) -> list[tuple[int, Box]]:
    """Lay the tensors end to end, and take this rank's stretch of the line.

    Lengths are those of the global tensors. Every group of replicas then chooses alike, and the
    manifest needs few distinct layouts.
    """
    lengths = [prod(leaves[n][4].shape or leaves[n][2]) * leaves[n][1].itemsize for n in numbers]
    total = sum(lengths) or 1
    low, high = (
        total * place // replicas.members for place in (replicas.place, replicas.place + 1)
    )
    smallest_cut = max(_SMALLEST_CUT_BYTES, total // replicas.members // _SHARE_FRACTION)
    mine = []
    start = 0
    for number, length in zip(numbers, lengths, strict=True):
        box = Box.whole(leaves[number][2])
        if may_cut and length > smallest_cut and box.volume > 1:
            dim = max(range(len(box.size)), key=lambda d: min(box.size[d], _SHARE_FRACTION * 4))
            first, end = (
                min(max(at - start, 0), length) * box.size[dim] // length for at in (low, high)
            )
            if first < end:
                mine.append((number, box.narrow(dim, first, end - first)))
        elif low <= min(start + length // 2, total - 1) < high:
            mine.append((number, box))
        start += length
    return mine

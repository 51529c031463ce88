"""The ranks that save and load together. Only set-up and loads talk across them; saves never do."""

import os
import platform
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ckptd.errors import CheckpointError
from ckptd.format.checksums import digest
from ckptd.host import share_of_cores

T = TypeVar("T")
Group = dist.ProcessGroup | None


class Replicas(NamedTuple):
    """Ranks that hold the same bytes, and this rank's place among them."""

    name: str
    place: int
    members: int


class Node(NamedTuple):
    """The machine that this rank shares with others."""

    ranks: int
    # Every CPU that any of them may run on, and this rank's share of the cores.
    cpus: set[int]
    cores: int


class Ranks:
    def __init__(self, group: Group = None, distributed: bool = True) -> None:
        initialized = is_in_world()
        self._group = group
        self._me = dist.get_rank() if initialized else 0
        if initialized and distributed and dist.get_rank(group) < 0:
            raise CheckpointError(f"Rank {self._me} is not in the group that it passed.")
        # Numbered as in the world, in the order of the group.
        self._members = members_of(group) if initialized and distributed else (self._me,)
        self._replicas: dict[tuple[int, ...], Replicas | None] = {}
        self.rank = self._members.index(self._me)
        self.size = len(self._members)

    @cached_property
    def node(self) -> Node:
        """The first use of this is a collective."""
        found = self.each(lambda: (platform.node(), os.sched_getaffinity(0)))
        affinities = [cpus for host, cpus in found if host == found[self.rank][0]]
        return Node(len(affinities), set().union(*affinities), share_of_cores(affinities))

    def replicas(self, world_ranks: Iterable[int] | None = None) -> Replicas | None:
        """Those of `world_ranks` (by default, all) that take part. None if this rank is alone."""
        wanted = self._members if world_ranks is None else tuple(world_ranks)
        if wanted not in self._replicas:
            found = sorted({self._me, *wanted} & set(self._members))
            replicas = Replicas(digest(repr(found).encode()), found.index(self._me), len(found))
            self._replicas[wanted] = replicas if len(found) > 1 else None
        return self._replicas[wanted]

    def new_cpu_group(self) -> Group:
        """These ranks again, over gloo. None if this one is alone."""
        if self.size == 1:
            return None
        is_part = self.size < dist.get_world_size()
        group: Group = dist.new_group(
            self._members, backend="gloo", use_local_synchronization=is_part
        )
        return group

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and return all results. If it fails on one, all raise alike."""
        if self.size == 1:
            return [work()]
        result = error = failure = None
        try:
            result = work()
        except Exception as raised:
            error = raised
            ours = isinstance(error, CheckpointError)
            failure = (type(error), str(error)) if ours else (CheckpointError, repr(error))
        replies: list[Any] = [None] * self.size
        dist.all_gather_object(replies, (result, failure), group=self._group)
        for rank, (_, failure) in enumerate(replies):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}") from error
        return [result for result, _ in replies]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its error."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        result: T = results[0]
        return result


def is_in_world() -> bool:
    return dist.is_available() and dist.is_initialized()


def members_of(group: Group) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))

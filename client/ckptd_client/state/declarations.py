"""Wrappers that say how state is spread over ranks, where ckptd cannot tell by itself."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from ckptd_client.ranks import Group

T = TypeVar("T")


@dataclass
class Replicated(Generic[T]):
    """`value` is the same on every rank of `group` (default: all), so they write one copy."""

    value: T
    group: Group = None


@dataclass
class PerRank(Generic[T]):
    """`value` belongs to this rank, and is only ever loaded by the same rank of the same world."""

    value: T


class Sharded:
    """This rank's pieces of a tensor of `global_shape`, each as (offset, tensor)."""

    def __init__(
        self, global_shape: Sequence[int], pieces: Iterable[tuple[Sequence[int], torch.Tensor]]
    ) -> None:
        self.global_shape = tuple(map(int, global_shape))
        self.pieces = [(tuple(map(int, offset)), tensor) for offset, tensor in pieces]


def undeclared(value: Any) -> Any:
    return undeclared(value.value) if isinstance(value, PerRank | Replicated) else value

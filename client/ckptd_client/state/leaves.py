"""The tensors that a walk over a state finds: how each is held, and which are tied."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ckptd.errors import SaveError
from ckptd.format import tree
from ckptd.format.geometry import Shape
from ckptd.format.index import Spread
from ckptd.format.names import BARE, Key, dotted
from ckptd.format.tree import Node
from ckptd_client.ranks import Ranks, Replicas
from ckptd_client.state.tensors import UnsupportedError, is_dtensor, localize, same_view

_ON_HOST, _ON_GPU = [tree.TENSOR], [tree.TENSOR, "cuda"]


class Holding(NamedTuple):
    """How a local tensor relates to those of other ranks. With no `shape`, it is the whole."""

    spread: Spread
    replicas: Replicas | None = None
    shape: Shape | None = None
    offset: Shape | None = None


COPY, OWN = Holding("copy"), Holding("own")

# All that a plan needs of a tensor: key, dtype, local size, device, holding, and whether it is
# frozen. A bare tuple, since there is one for each tensor at each save.
Leaf = tuple[Key, torch.dtype, torch.Size, torch.device, Holding, bool]


class Leaves:
    """Adding a tensor returns the node that stands for it in the tree."""

    def __init__(self, ranks: Ranks | None) -> None:
        self.leaves: list[Leaf] = []
        self.tensors: list[torch.Tensor] = []
        self._ranks = ranks
        self._at: dict[int, list[int]] = {}
        self._sharded: dict[tuple[object, int], tuple[Key, object]] = {}
        # What ties go by: the addresses of plain tensors, and the ids of sharded ones.
        self.tokens: set[int] = set()
        # What `extend` has left out of the two tables: the first leaf's number, and the values.
        self._unlisted: list[tuple[int, Iterable[Any]]] = []

    def empty_like(self) -> "Leaves":
        return Leaves(self._ranks)

    def extend(
        self,
        leaves: list[Leaf],
        tensors: Iterable[torch.Tensor],
        values: Iterable[Any],
        tokens: set[int],
    ) -> None:
        """Add what is tied to nothing so far. Each of `values` is what its tensor was found as."""
        self._unlisted.append((len(self.leaves), values))
        self.leaves += leaves
        self.tensors += tensors
        self.tokens |= tokens

    def add_plain(self, tensor: torch.Tensor, key: Key, holding: Holding) -> Node:
        try:
            address, size = tensor.data_ptr(), tensor.shape
        except RuntimeError:
            address, size = 0, torch.Size()
        if not address:
            try:
                localize(tensor)  # Passes an empty tensor, and says what is wrong with any other.
            except UnsupportedError as error:
                raise refusal(key, str(error)) from None
        else:
            self._meet(address)
            sharers = self._at.setdefault(address, [])
            for number in sharers:
                other, _, _, _, its_holding, _ = self.leaves[number]
                same_use = _item_of(other) == _item_of(key) and its_holding == holding
                if same_use and same_view(self.tensors[number], tensor):
                    return [tree.TIE, other]
            sharers.append(len(self.leaves))
        frozen = type(tensor) is not torch.Tensor and not tensor.requires_grad
        self.leaves.append((key, tensor.dtype, size, tensor.device, holding, frozen))
        self.tensors.append(tensor)
        return _ON_GPU if tensor.is_cuda else _ON_HOST

    def add(self, value: Any, key: Key, holding: Holding) -> Node:
        """Add any kind of tensor, or a Sharded."""
        local = localize(value)
        if not local.is_sharded or (holding is OWN and len(local.pieces) == 1):
            return self.add_plain(local.pieces[0][1], key, holding)
        if holding is OWN:
            raise UnsupportedError("only a single local tensor can be PerRank")
        self._meet(id(value))
        first, _ = self._sharded.setdefault((_item_of(key), id(value)), (key, value))
        if first != key:
            return [tree.TIE, first]
        if is_dtensor(value):
            holding = self.replicated(local.replicas, COPY)
        frozen = isinstance(value, torch.nn.Parameter) and not value.requires_grad
        for offset, piece in local.pieces:
            spread: Spread = "share" if holding.replicas else "shard"
            placed = Holding(spread, holding.replicas, local.shape, offset)
            self.leaves.append((key, piece.dtype, piece.shape, piece.device, placed, frozen))
            self.tensors.append(piece)
        return _ON_GPU if any(piece.is_cuda for _, piece in local.pieces) else _ON_HOST

    def replicated(self, world_ranks: tuple[int, ...] | None, declared: Holding) -> Holding:
        """The holding of what these ranks (by default, all) have alike, unless it was declared."""
        if declared is not COPY or world_ranks == () or self._ranks is None:
            return declared
        replicas = self._ranks.replicas(world_ranks)
        return Holding("share", replicas) if replicas else COPY

    def _meet(self, token: int) -> None:
        while token in self.tokens and self._unlisted:
            start, values = self._unlisted.pop()
            for number, value in enumerate(values, start):
                key, _, _, _, holding, _ = self.leaves[number]
                if holding.shape is not None:
                    self._sharded.setdefault((_item_of(key), id(value)), (key, value))
                elif address := self.tensors[number].data_ptr():
                    self._at.setdefault(address, []).append(number)
        self.tokens.add(token)


def refusal(key: Key, reason: str) -> SaveError:
    return SaveError(f"Cannot save {dotted(key)}: {reason}.")


def check_distinct(names: list[Any], key: Key) -> None:
    if len(set(names)) != len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise refusal(key, f"it has two entries named {repeated!r}. Put each part in a dict")


def _item_of(key: Key) -> object:
    """Ties stay within an item, so that each item loads without the others' files."""
    return key[0] if len(key) > 1 else BARE

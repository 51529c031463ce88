"""Sparing a save the walk over what has kept its structure since the last.

A *nest* is a part of the state that holds many tensors and nothing else: a module, an optimizer's
moments, or dicts like those. A few passes over its tensors, none of them in Python, tell whether
walking it would give what it gave last time. No tensor is kept from one save to the next.
"""

from collections.abc import Callable, Mapping
from itertools import chain, count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import torch

from ckptd.format.names import Key
from ckptd.format.tree import Node
from ckptd.memo import Memo
from ckptd_client.state.bulk import are_names, encoded
from ckptd_client.state.leaves import Leaf, Leaves
from ckptd_client.state.tensors import PLAIN, dtensor_type, view_traits

FEWEST_TENSORS = 32
_DEEPEST = 3
_shard = attrgetter("_local_tensor")  # As to_local(), which is twenty times as slow.
_traits = attrgetter("dtype", "shape", "device", "requires_grad")
_sharded_traits = attrgetter("shape", "placements", "device_mesh", "requires_grad")


class Nest(NamedTuple):
    key: Key
    tensors: list[Any]
    # All else that its walk depends on.
    outline: object
    # Adds its tensors to the leaves, and gives a node for each of `slots`.
    walk: Callable[[Leaves], list[Node]]
    # Places in the tree, as a list and an index.
    slots: list[tuple[list[Node], int]]


class _Reading(NamedTuple):
    # With each DTensor's shard in its place.
    tensors: list[torch.Tensor]
    # What ties go by: the addresses of plain tensors, and the ids of sharded ones.
    tokens: set[int]
    traits: object


class _Record(NamedTuple):
    nodes: list[msgspec.Raw]
    leaves: list[Leaf]
    # Where among the nest's tensors that of each leaf is.
    positions: list[int]


def outline_of(root: Mapping[Any, Any]) -> tuple[list[object], list[Any]] | None:
    """Its keys and its tensors, if it is dicts within dicts that all end in tensors together."""
    first: Any = root
    for _ in range(_DEEPEST):
        if type(first := next(iter(first.values()), None)) is not dict:
            break
    if not isinstance(first, torch.Tensor):
        return None
    names, values = list(root), list(root.values())
    outline: list[object] = [names]
    while are_names(names) and set(map(type, values)) == {dict} and len(outline) < 2 * _DEEPEST:
        names = list(chain.from_iterable(values))
        outline += [list(map(len, values)), names]
        values = list(chain.from_iterable(map(dict.values, values)))
    return (outline, values) if are_names(names) and are_many_tensors(values) else None


def are_many_tensors(values: list[Any]) -> bool:
    return len(values) >= FEWEST_TENSORS and set(map(type, values)) <= {*PLAIN, dtensor_type()}


def layouts_of(tensors: list[Any]) -> list[object]:
    kind = dtensor_type()
    return [_sharded_traits(each) if type(each) is kind else each.shape for each in tensors]


def settle(nests: list[Nest], found: Leaves, memo: Memo) -> None:
    """Add each nest's tensors to the leaves, and put its nodes in the tree."""
    readings = list(map(_read, nests))
    tokens = [found.tokens(), *(reading.tokens for reading in readings if reading)]
    # A tie from one nest to anything else takes a walk that sees them both.
    are_apart = None not in readings and len(set().union(*tokens)) == sum(map(len, tokens))
    for nest, reading in zip(nests, readings, strict=True):
        nodes = _replay(nest, reading, found, memo) if reading and are_apart else None
        for (parent, index), node in zip(nest.slots, nodes or nest.walk(found), strict=True):
            parent[index] = node


def _replay(nest: Nest, reading: _Reading, found: Leaves, memo: Memo) -> list[msgspec.Raw] | None:
    def record() -> _Record | None:
        nodes = nest.walk(apart := found.empty_like())
        places = dict(zip(map(id, reading.tensors), count()))
        if not all(id(tensor) in places for tensor in apart.tensors):
            return None
        positions = [places[id(tensor)] for tensor in apart.tensors]
        return _Record(list(map(encoded, nodes)), apart.leaves, positions)

    if known := memo.get(("nest", nest.key), (nest.outline, reading.traits), record):
        found.leaves += known.leaves
        found.tensors += map(reading.tensors.__getitem__, known.positions)
    return known and known.nodes


def _read(nest: Nest) -> _Reading | None:
    """None if any tensor is out of the ordinary. The walk then says how, or deals with it."""
    values = tensors = nest.tensors
    kind, kinds = dtensor_type(), list(map(type, values))
    sharded = [value for value in values if type(value) is kind] if kind in kinds else []
    if sharded:
        tensors = [_shard(value) if type(value) is kind else value for value in values]
        if not set(map(type, tensors)) <= set(PLAIN):
            return None
    if any(map(hasattr, values, repeat("global_offsets"))):
        return None
    try:
        tokens = list(map(torch.Tensor.data_ptr, tensors))
        traits = [kinds, list(map(_traits, tensors)), list(map(_sharded_traits, sharded))]
    except RuntimeError:
        return None
    # A sharded tensor is tied by its id, unless it is PerRank, so then both count.
    tokens += map(id, sharded)
    distinct = set(tokens)
    if len(distinct) < len(tokens) or 0 in distinct:
        lasts = dict(zip(tokens, count())) | {0: -1}
        pattern = list(map(lasts.__getitem__, tokens))
        tied = {m for n, last in enumerate(pattern) if last not in (n, -1) for m in (n, last)}
        traits += [pattern, [view_traits(tensors[n]) for n in sorted(tied) if n < len(tensors)]]
    return _Reading(tensors, distinct - {0} if 0 in distinct else distinct, traits)

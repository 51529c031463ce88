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
from ckptd.format.tree import Node, are_names
from ckptd.memo import Memo
from ckptd_client.state.bulk import encoded
from ckptd_client.state.leaves import Leaf, Leaves
from ckptd_client.state.tensors import PLAIN, dtensor_type, is_dtensor, view_traits

FEWEST_TENSORS = 32
_DEEPEST = 3
_shard = attrgetter("_local_tensor")  # As to_local(), without its cost for each call.
_traits = attrgetter("dtype", "shape", "device", "requires_grad")
_sharded_traits = attrgetter("shape", "placements", "device_mesh", "requires_grad")


class Nest(NamedTuple):
    # All that its walk depends on, but for its tensors.
    outline: object
    tensors: list[Any]


class _Reading(NamedTuple):
    # With each DTensor's shard in its place.
    tensors: list[torch.Tensor]
    tokens: set[int]
    traits: object


class _Record(NamedTuple):
    nodes: list[msgspec.Raw]
    leaves: list[Leaf]
    # Where among the nest's tensors that of each leaf is.
    positions: list[int]


def nest_of(root: Mapping[Any, Any], *context: object) -> Nest | None:
    """None unless it is dicts within dicts that all end in tensors together."""
    first: Any = root
    for _ in range(_DEEPEST):
        if type(first := next(iter(first.values()), None)) is not dict:
            break
    if not isinstance(first, torch.Tensor):
        return None
    names, values = list(root), list(root.values())
    outline: list[object] = [context, names]
    while are_names(names) and set(map(type, values)) == {dict} and len(outline) < 2 * _DEEPEST:
        names = list(chain.from_iterable(values))
        outline += [list(map(len, values)), names]
        values = list(chain.from_iterable(map(dict.values, values)))
    return Nest(outline, values) if are_names(names) and are_many_tensors(values) else None


def are_many_tensors(values: list[Any]) -> bool:
    return len(values) >= FEWEST_TENSORS and set(map(type, values)) <= {*PLAIN, dtensor_type()}


def layouts_of(tensors: list[Any]) -> list[object]:
    kind = dtensor_type()
    return [_sharded_traits(each) if type(each) is kind else each.shape for each in tensors]


def replay(
    nest: Nest, key: Key, walk: Callable[[Leaves], list[Node]], found: Leaves, memo: Memo
) -> list[Node] | None:
    """Do as `walk` would with `found`, unless that takes the walk itself."""
    reading = _read(nest)
    if reading is None or not reading.tokens.isdisjoint(found.tokens):
        return None

    def record() -> _Record | None:
        nodes = walk(apart := found.empty_like())
        places = dict(zip(map(id, reading.tensors), count()))
        if any(id(tensor) not in places for tensor in apart.tensors) or any(
            is_dtensor(each) and each.device_mesh.get_coordinate() is None for each in nest.tensors
        ):
            return None
        positions = [places[id(tensor)] for tensor in apart.tensors]
        return _Record(list(map(encoded, nodes)), apart.leaves, positions)

    if not (known := memo.get(("nest", key), (nest.outline, reading.traits), record)):
        return None
    tensors, values = (
        map(each.__getitem__, known.positions) for each in (reading.tensors, nest.tensors)
    )
    found.extend(known.leaves, tensors, values, reading.tokens)
    return known.nodes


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

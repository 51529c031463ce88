"""The tree that a walk makes of optimizers, with names in place of positions."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd.format.tree import Node
from ckptd.memo import Memo
from ckptd_client.state.declarations import PerRank
from ckptd_client.state.leaves import Holding, check_distinct, refusal
from ckptd_client.state.nests import layouts_of, nest_of
from ckptd_client.state.optimizers import (
    GROUPS,
    PARAMS,
    STATE,
    Member,
    Unwrapped,
    lineup_of,
    members_by_part,
    shard_of,
)
from ckptd_client.state.tensors import is_dtensor

if TYPE_CHECKING:
    from ckptd_client.state.flatten import Walk


def fill_optimizer_node(
    walk: "Walk", node: Node, parts: list[Unwrapped], states: list[Any], key: Key, holding: Holding
) -> None:
    surveyed = walk.surveyed
    members = cache(lambda: members_by_part(parts, surveyed))
    lineup = lineup_of(parts, surveyed)
    names = (walk.memo or Memo()).get(
        ("names", key),
        lineup,
        lambda: [[member.name for member in each] for each in members()],
    )
    groups, extras = [], {}
    for state, its_names in zip(states, names, strict=True):
        groups += [{**g, PARAMS: [its_names[n] for n in g[PARAMS]]} for g in state[GROUPS]]
        extras.update({n: v for n, v in state.items() if n not in (STATE, GROUPS)})
    nest = None
    if len(parts) == 1:
        nest = nest_of(states[0][STATE], lineup, layouts_of(parts[0].parameters), holding)
    stateful, moments, node[3] = walk.replayed(
        nest, key, lambda walk: _moments(walk, parts, states, members(), key, holding)
    )
    labels, rest = walk.pairs({GROUPS: groups, **extras}, key, holding)
    node[1] = [tree.DICT, [STATE, *labels], [[tree.DICT, stateful, moments], *rest]]


def _moments(
    walk: "Walk",
    parts: list[Unwrapped],
    states: list[Any],
    members_of: list[list[Member]],
    key: Key,
    holding: Holding,
) -> list[Node]:
    stateful, nodes = [], []
    table: dict[str | int, list[Any]] = {}
    for part, state, members in zip(parts, states, members_of, strict=True):
        for parameter, owner, position, name in members:
            table[name] = [position, tuple(parameter.shape), owner and owner.key]
        for place, values in state[STATE].items():
            if type(place) is not int:
                raise refusal(key, "it has state that belongs to none of its parameters")
            parameter, owner, _, name = members[place]
            replicas = owner.entry.replicas if owner and not part.zero else ()
            if is_dtensor(parameter) and any(map(_is_local_part, values.values())):
                values = {n: PerRank(v) if _is_local_part(v) else v for n, v in values.items()}
                table[name].append(shard_of(parameter))
            stateful.append(name)
            held = walk.found.replicated(replicas, holding)
            nodes.append(walk.node(values, (*key, STATE, name), held))
    check_distinct(stateful, key)
    return [stateful, nodes, table]


def _is_local_part(value: object) -> bool:
    """A plain moment of a sharded parameter describes this rank's shard, even if all are equal."""
    return type(value) is torch.Tensor and value.ndim > 0

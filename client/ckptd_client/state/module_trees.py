"""The tree that a walk makes of modules."""

from typing import TYPE_CHECKING, Any

import torch

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd.format.tree import Node
from ckptd_client.state.leaves import COPY, Holding, check_distinct
from ckptd_client.state.modules import Surveyed, survey
from ckptd_client.state.nests import Nest, are_many_tensors

if TYPE_CHECKING:
    from ckptd_client.state.flatten import Walk


def module_node(walk: "Walk", modules: list[torch.nn.Module], key: Key, holding: Holding) -> Node:
    surveyed = []
    versions: dict[str, Any] = {}
    for state, found in map(survey, modules):
        surveyed.append(Surveyed(key, found, list(state.values())))
        metadata = getattr(state, "_metadata", {})
        versions |= {found.prefixes.get(raw, raw): each for raw, each in metadata.items()}
    walk.surveyed += surveyed
    values = [value for each in surveyed for value in each.values]
    outline = [each.survey for each in surveyed], holding
    nest = Nest(outline, values) if are_many_tensors(values) else None
    entries = walk.replayed(nest, key, lambda walk: _entries(walk, surveyed, key, holding))
    buffers = [name for each in surveyed for name in each.survey.buffers]
    return [tree.MODULE, [tree.DICT, *entries], versions_node(walk, versions, key), buffers]


def _entries(walk: "Walk", surveyed: list[Surveyed], key: Key, holding: Holding) -> list[Node]:
    names, nodes = [], []
    for _, found, values in surveyed:
        replicas, held = None, holding
        for entry, value in zip(found.entries, values, strict=True):
            if entry.replicas is not replicas:
                replicas, held = entry.replicas, walk.found.replicated(entry.replicas, holding)
            names.append(entry.name)
            nodes.append(walk.node(value, (*key, entry.name), held))
    check_distinct(names, key)
    return [names, nodes]


def versions_node(walk: "Walk", metadata: dict[str, Any], key: Key) -> Node:
    """A module's metadata is nearly always a version alone, which then stands for it."""
    nodes = [
        each["version"]
        if len(each) == 1 and type(each.get("version")) is int
        else walk.node(dict(each), key, COPY)
        for each in metadata.values()
    ]
    return [tree.DICT, list(metadata), nodes]

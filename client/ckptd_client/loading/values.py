"""Building values from saved trees: first find the tensors they need, later put them together."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from itertools import count
from operator import itemgetter
from typing import Any

from ckptd.format import tree
from ckptd.format.names import Key
from ckptd.format.tree import Node
from ckptd_client.loading.report import MisfitError
from ckptd_client.state.codecs import BY_TAG, UNREADABLE

# Makes a value, once its tensors have been read.
Build = Callable[[], Any]


def tensor_nodes(node: Node, key: Key) -> Iterator[tuple[Key, Node]]:
    """Every tensor in a tree, with its path. Checks on the way that the tree can be built."""
    while (tag := tree.tag_of(node)) and tag not in tree.STRUCTURAL:
        if tag == UNREADABLE:
            raise MisfitError(str(node[1]))
        if tag not in BY_TAG and tag not in tree.ROLES:
            name = tag.removeprefix("codec:")
            raise MisfitError(f"it needs the codec {name!r}. Call register_codec before loading")
        node = node[1]
    if tag in (tree.TENSOR, tree.TIE):
        yield key, node
    elif tag:
        if tag == tree.DICT and not _are_scalars(node[1]):
            for name in node[1]:
                yield from tensor_nodes(name, key)
        if not (_are_scalars(node[-1]) or type(node[-1]) is tree.Records):
            for label, child in tree.children(node).items():
                if child == tree.PLAIN_TENSOR:
                    yield (*key, label), child
                elif type(child) is list:
                    yield from tensor_nodes(child, (*key, label))


def opaque_tensors(node: Node, key: Key) -> Iterator[Key]:
    """The tensors that a codec needs the values of, to build its own."""
    inner = node
    while (tag := tree.tag_of(inner)) and tag not in tree.STRUCTURAL:
        if tag.startswith(("codec:", "numpy.")):
            yield from (each for each, _ in tensor_nodes(node, key))
            return
        inner = inner[1]
    for label, child in tree.children(inner).items():
        if type(child) is list:
            yield from opaque_tensors(child, (*key, label))


def stored_key(node: Node, key: Key) -> Key:
    return tuple(node[1]) if node[0] == tree.TIE else key


def build(node: Node, key: Key, tensors: Mapping[Key, Any]) -> Any:
    tag = tree.tag_of(node)
    if tag is None:
        return node
    if tag in (tree.TENSOR, tree.TIE):
        return tensors[key]
    if tag == tree.LIST:
        return _build_each(node[1], count(), key, tensors)
    if tag == tree.DICT:
        names = node[1] if _are_scalars(node[1]) else [build(n, key, tensors) for n in node[1]]
        values = _build_each(node[2], map(tree.label, node[1]), key, tensors)
        return dict(zip(names, values, strict=True))
    inner = build(node[1], key, tensors)
    if tag == tree.MODULE:
        return module_state(inner, node)
    return inner if tag in tree.ROLES else BY_TAG[tag].decode(inner)


def _build_each(
    nodes: list[Node], labels: Iterable[str | int], key: Key, tensors: Mapping[Key, Any]
) -> list[Any]:
    if _are_scalars(nodes):
        return nodes.copy()
    if type(nodes) is tree.Records:
        return list(map(dict, map(zip, *(map(itemgetter(n), nodes) for n in (1, 2)))))
    return [build(node, (*key, label), tensors) for node, label in zip(nodes, labels, strict=False)]


def _are_scalars(nodes: list[Node]) -> bool:
    return type(nodes) is tree.Scalars or list not in map(type, nodes)


def module_state(entries: dict[str, Any], module: Node) -> OrderedDict[str, Any]:
    state = OrderedDict(entries)
    vars(state)["_metadata"] = module_metadata(module)
    return state


def module_metadata(module: Node) -> OrderedDict[str, Any]:
    try:
        saved = build(module[2], (), {}).items()
    except (KeyError, TypeError, ValueError) as error:
        raise MisfitError(f"its metadata cannot be rebuilt: {error!r}") from error
    return OrderedDict((p, {"version": each} if type(each) is int else each) for p, each in saved)


def conform(value: Any, template: Any) -> Any:
    """Undo DCP's flattening, which drops empty dicts and the types of dicts and of their keys."""
    if type(value) is list and type(template) is list and len(value) == len(template):
        return list(map(conform, value, template))
    if type(value) is not dict or not isinstance(template, dict):
        return value
    names = {str(name): name for name in template}
    has_numbers = bool(template) and all(type(name) is int for name in template)
    result = copy.copy(template)
    for name in [name for name, each in template.items() if not _is_hollow(each)]:
        del result[name]
    for text, each in value.items():
        name = names.get(text, int(text) if has_numbers and str(text).isdecimal() else text)
        result[name] = conform(each, template.get(name))
    return result


def _is_hollow(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_hollow, value.values()))


def refill(live: Any, value: Any, refilled: dict[int, object]) -> Any:
    """Return `value`, in `live` if that can hold it: the caller may have kept the container.

    One placeholder that stands in several places is used only for the first.
    """
    if type(live) is not type(value) or not isinstance(live, list | dict) or id(live) in refilled:
        return value
    refilled[id(live)] = live
    if isinstance(live, list):
        live[:] = value
        return live
    inner = {
        name: refill(live.get(name), each, refilled)
        for name, each in value.items()
        if type(each) not in tree.SCALARS
    }
    live.clear()
    # A subclass has to see each entry set, and a Counter's own update would add.
    update: Any = dict.update if type(live) is dict else MutableMapping.update
    update(live, {**value, **inner} if inner else value)
    if isinstance(live, defaultdict):
        live.default_factory = value.default_factory
    if isinstance(live, OrderedDict):
        vars(live).update(vars(value))
    return live

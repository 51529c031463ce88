"""An item's structure and values, as a tree of plain data that MessagePack can encode.

A node is None, a bool, an int, a float, a str, bytes, or a list that begins with a tag:

    ["dict", keys, values]     ["list", values]
    ["tensor"]                 the tensor whose key is this node's path
    ["tensor", "cuda"]         the same, for one that was on a GPU
    ["tie", key]               the same tensor as at another key
    [tag, node, ...]           any other tag wraps a node, which stays at the same path
"""

from collections.abc import Iterable
from itertools import chain
from operator import countOf, itemgetter
from typing import Any

import msgspec

from ckptd.errors import CorruptError
from ckptd.format.names import Key

Node = Any

DICT, LIST, TENSOR, TIE = "dict", "list", "tensor", "tie"
# [MODULE, dict, dict of versions (or whole metadata) by prefix, names of buffers]
MODULE = "module"
# [OPTIMIZER, dict, class name, {parameter: [position, shape, dotted key or None, shard if any]}]
OPTIMIZER = "optimizer"
# [OBJECT, node, class name]
OBJECT = "object"
PER_RANK, RNG = "per_rank", "rng"

STRUCTURAL = frozenset((DICT, LIST, TENSOR, TIE))
ROLES = frozenset((MODULE, OPTIMIZER, OBJECT, PER_RANK, RNG))
MAX_DEPTH = 100

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
# Keys that stand for themselves in a path.
NAMES = frozenset((str, int))
PLAIN_TENSOR = [TENSOR]
_MANY = 32


class Scalars(list[Node]):
    """The keys or values of a decoded container, if they are many and none of them has a tag."""


class Records(list[Node]):
    """Its values, if they are many and all are dicts of scalars."""


class _Parameter(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    position: int
    shape: list[int]
    key: str | None
    shard: list[list[int]] | None = None


def label(name: Node) -> str | int:
    """The path element for a dict's key, given that key's node."""
    return name if type(name) in NAMES else f"<{name!r}>"


def are_names(keys: Iterable[object]) -> bool:
    """Whether they stand for themselves in a path. 1.0 and True, which equal 1, do not."""
    return NAMES.issuperset(map(type, keys))


def are_scalars(values: Iterable[object]) -> bool:
    return SCALARS.issuperset(map(type, values))


def encode_tree(node: Node) -> bytes:
    return msgspec.msgpack.encode(node)


def decode_tree(data: bytes, where: str) -> Node:
    try:
        root = msgspec.msgpack.decode(data)
        _check([root], 0, 0)
    except (ValueError, TypeError, RecursionError) as error:
        raise CorruptError(f"{where} holds a malformed tree: {error}") from None
    return root


def _check(nodes: list[Node], levels: int, wrappers: int) -> list[Node]:
    """Raise ValueError unless these are nodes, so that no walk over a tree has to doubt it.

    Return them, marked if they are many and alike.
    """
    if levels > MAX_DEPTH + 2 or wrappers > 3 * MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if are_scalars(nodes):
        return Scalars(nodes) if len(nodes) >= _MANY else nodes
    if levels <= MAX_DEPTH and _are_records(nodes):
        return Records(nodes)
    for node in nodes:
        if type(node) in SCALARS or node == PLAIN_TENSOR:
            continue
        match node:
            case ["dict", list(names), list(values)] if len(names) == len(values):
                node[1:] = _check(names, levels + 1, wrappers), _check(values, levels + 1, wrappers)
            case ["list", list(values)]:
                node[1] = _check(values, levels + 1, wrappers)
            case ["tensor", str()]:
                pass
            case ["tie", key]:
                msgspec.convert(key, Key)
            case ["module", ["dict", *_] as entries, ["dict", *_] as versions, buffers]:
                msgspec.convert(buffers, list[str])
                _check([entries, versions], levels, wrappers + 1)
            case ["optimizer", ["dict", *_] as state, str(), dict(parameters)]:
                msgspec.convert(list(parameters.values()), list[_Parameter])
                _check([state], levels, wrappers + 1)
            case ["object", inner, str()]:
                _check([inner], levels, wrappers + 1)
            case [str(tag), inner] if tag not in STRUCTURAL | {MODULE, OPTIMIZER, OBJECT}:
                _check([inner], levels, wrappers + 1)
            case _:
                raise ValueError("one of its nodes is of no known form")
    return nodes


def _are_records(nodes: list[Node]) -> bool:
    if len(nodes) < _MANY or set(map(type, nodes)) != {list}:
        return False
    if set(map(len, nodes)) != {3} or countOf(map(itemgetter(0), nodes), DICT) < len(nodes):
        return False
    names, values = (list(map(itemgetter(n), nodes)) for n in (1, 2))
    return (
        set(map(type, chain(names, values))) == {list}
        and list(map(len, names)) == list(map(len, values))
        and are_scalars(chain.from_iterable(chain(names, values)))
    )


def peel(node: Node, until: str | None = None) -> Node:
    """Strip wrappers, down to the one tagged `until` or else to what they wrap."""
    while type(node) is list and node[0] not in STRUCTURAL and node[0] != until:
        node = node[1]
    return node


def tag_of(node: Node) -> str | None:
    return node[0] if type(node) is list else None


def wrapper(node: Node, tag: str) -> Node | None:
    """The wrapper with this tag, if `node` is one or has one inside."""
    found = peel(node, tag)
    return found if tag_of(found) == tag else None


def children(node: Node) -> dict[str | int, Node]:
    """What a container holds, by path element. Anything else has no children."""
    node = peel(node)
    if tag_of(node) == DICT:
        labels = node[1] if are_names(node[1]) else map(label, node[1])
        return dict(zip(labels, node[2], strict=True))
    return dict(enumerate(node[1])) if tag_of(node) == LIST else {}

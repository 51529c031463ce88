"""An item's structure and values, as a tree of plain data that MessagePack can encode.

A node is None, a bool, an int, a float, a str, bytes, or a list that begins with a tag:

    ["dict", keys, values]     ["list", values]
    ["tensor"]                 the tensor whose key is this node's path
    ["tensor", "cuda"]         the same, for one that was on a GPU
    ["tie", key]               the same tensor as at another key
    [tag, node, ...]           any other tag wraps a node, which stays at the same path
"""

from typing import Any

import msgspec

from ckptd.errors import CorruptError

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


def label(name: Node) -> str | int:
    """The path element for a dict's key, given that key's node."""
    return name if type(name) in (str, int) else f"<{name!r}>"


def encode_tree(node: Node) -> bytes:
    return msgspec.msgpack.encode(node)


def decode_tree(data: bytes, where: str) -> Node:
    try:
        return msgspec.msgpack.decode(data)
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} holds a malformed tree: {error}") from None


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
        return dict(zip(map(label, node[1]), node[2], strict=True))
    return dict(enumerate(node[1])) if tag_of(node) == LIST else {}

"""Long lists and dicts of plain values, encoded at once in place of a walk over each."""

from itertools import chain, repeat
from typing import Any

import msgspec

from ckptd.format import tree
from ckptd.format.tree import SCALARS, Node, are_names, are_scalars

_FEWEST = 32
_STRETCH = 4096
# How MessagePack begins an array whose length follows in four bytes.
_ARRAY_32 = b"\xdd"


def in_bulk(value: dict[Any, Any] | list[Any]) -> Node | None:
    """Its node, if it holds only scalars, or only rows of them: dicts, lists or tuples alike."""
    if len(value) < _FEWEST:
        return None
    try:
        if isinstance(value, list):
            return (nodes := _encoded(value)) and [tree.LIST, nodes]
        nodes = _encoded(list(value.values()))
        if nodes and are_names(value):
            return [tree.DICT, encoded(list(value)), nodes]
    except (
        OverflowError,
        ValueError,
        TypeError,
        RecursionError,
        msgspec.EncodeError,
    ):  # One of them is not so plain.
        pass
    return None


def encoded(node: Node) -> msgspec.Raw:
    return msgspec.Raw(tree.encode_tree(node))


def _encoded(values: list[Any]) -> msgspec.Raw | None:
    """A stretch at a time, so that each object is fetched from memory once for all the passes."""
    pieces = [_ARRAY_32, len(values).to_bytes(4)]
    for start in range(0, len(values), _STRETCH):
        stretch = values[start : start + _STRETCH]
        if (data := _scalars(stretch) or _rows(stretch)) is None:
            return None
        pieces.append(data[1 if len(stretch) < 16 else 3 :])  # Without its own length.
    return msgspec.Raw(b"".join(pieces))


def _scalars(values: list[Any]) -> bytes | None:
    if type(values[0]) not in SCALARS:
        return None
    data = tree.encode_tree(values)  # First, since it waits for memory far less than the check.
    return data if are_scalars(values) else None


def _rows(values: list[Any]) -> bytes | None:
    kind = type(values[0])
    if kind not in (dict, list, tuple) or set(map(type, values)) != {kind}:
        return None
    cells = list(map(tuple, map(dict.values, values))) if kind is dict else values
    if not are_scalars(chain.from_iterable(cells)):
        return None
    if kind is dict:
        nodes = zip(repeat(tree.DICT), map(tuple, values), cells)
        return tree.encode_tree(list(nodes)) if are_names(chain.from_iterable(values)) else None
    lists = zip(repeat(tree.LIST), cells)
    return tree.encode_tree(list(lists if kind is list else zip(repeat("tuple"), lists)))

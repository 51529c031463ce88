"""The walk over a state that gives its trees, encoded, and a flat list of its tensors."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch

from ckptd.errors import SaveError
from ckptd.format import tree
from ckptd.format.names import BARE, Key
from ckptd.format.tree import Node
from ckptd.memo import Memo
from ckptd_client.ranks import Ranks, members_of
from ckptd_client.state import codecs, optimizers
from ckptd_client.state.bulk import in_bulk
from ckptd_client.state.companions import is_processor
from ckptd_client.state.declarations import PerRank, Replicated, Sharded, undeclared
from ckptd_client.state.leaves import COPY, OWN, Holding, Leaf, Leaves, check_distinct, refusal
from ckptd_client.state.module_trees import module_node, versions_node
from ckptd_client.state.modules import Surveyed, as_modules
from ckptd_client.state.nests import (
    FEWEST_TENSORS,
    Nest,
    are_many_tensors,
    nest_of,
    replay,
)
from ckptd_client.state.objects import accessors, holds_object, is_stateful_loader
from ckptd_client.state.optimizer_trees import fill_optimizer_node
from ckptd_client.state.rng import RNG
from ckptd_client.state.tensors import PLAIN, UnsupportedError

_ALWAYS_PLAIN = frozenset((type(None), bool, float, bytes))
_INT64 = range(-(2**63), 2**63)


class Flat(NamedTuple):
    items: dict[str, bytes]
    leaves: list[Leaf]
    tensors: list[torch.Tensor]
    modules: list[Surveyed]
    optimizers: list[optimizers.Unwrapped]


def flatten(state: Mapping[str, Any], ranks: Ranks, memo: Memo | None = None) -> Flat:
    """`memo` makes it quicker for a state like the last, with the same `ranks`."""
    if not isinstance(state, Mapping):
        raise SaveError(f"state must be a dict such as {{'model': model}}, not {type(state)}.")
    for name in state:
        if type(name) is not str or not name or not name.isprintable():
            raise SaveError(f"The names in state must be printable strings, unlike {name!r}.")
    walk = Walk(Leaves(ranks), memo)
    try:
        items = walk.items(state)
        walk.finish()
    finally:
        walk.postponed.clear()  # Or a cycle would keep the tensors alive.
    if memo:
        memo.end_round()
    encoded = {name: tree.encode_tree(node) for name, node in items.items()}
    return Flat(encoded, walk.found.leaves, walk.found.tensors, walk.surveyed, walk.optimizers)


def label_of(name: object, key: Key) -> str | int:
    """The path element for one of a dict's keys. `key` is the dict's own path."""
    return name if type(name) is str and name.isascii() else tree.label(_key_node(name, key))


def _key_node(name: object, key: Key) -> Node:
    walk = Walk(Leaves(None), is_key=True)
    node = walk.node(name, key, COPY)
    if walk.found.leaves or isinstance(name, torch.nn.Module):
        raise refusal(key, "it has tensors or modules for keys. Key it by name")
    return node


class Walk:
    def __init__(self, found: Leaves, memo: Memo | None = None, is_key: bool = False) -> None:
        self.found = found
        self.memo = memo
        # A key's node goes into a path, and so cannot be encoded ahead.
        self._is_key = is_key
        self.surveyed: list[Surveyed] = []
        self.optimizers: list[optimizers.Unwrapped] = []
        self.postponed: list[Callable[[], None]] = []

    def items(self, state: Mapping[str, Any]) -> dict[str, Node]:
        if are_many_tensors(list(state.values())):
            return {BARE: self._dict(state, (), COPY)}
        items: dict[str, Node] = {}
        bare: dict[str, Node] = {}
        for name, value in state.items():
            if type(value) not in PLAIN and is_processor(undeclared(value)):
                continue  # It is saved as files.
            node = self.node(value, (name,), COPY)
            is_bare = tree.tag_of(tree.peel(node)) not in (tree.DICT, tree.LIST)
            (bare if is_bare else items)[name] = node
        return items | ({BARE: [tree.DICT, list(bare), list(bare.values())]} if bare else {})

    def node(self, value: Any, key: Key, holding: Holding) -> Node:
        kind = type(value)
        if kind in PLAIN and not hasattr(value, "global_offsets"):
            return self.found.add_plain(value, key, holding)
        if (
            kind in _ALWAYS_PLAIN
            or (kind is int and value in _INT64)
            or (kind is str and (value.isascii() or value.isprintable() or _is_utf8(value)))
        ):
            return value
        if len(key) > tree.MAX_DEPTH:
            raise refusal(key[:5], f"it holds itself, or is over {tree.MAX_DEPTH} levels deep")
        try:
            if kind is dict:
                return self._dict(value, key, holding)
            return self._other(value, key, holding)
        except UnsupportedError as error:
            raise refusal(key, str(error)) from None

    def finish(self) -> None:
        """Optimizers wait until every parameter's module has been seen, and generators until
        every state_dict() that might draw from them has run.
        """
        while self.postponed:
            self.postponed.pop(0)()

    def replayed(
        self, nest: Nest | None, key: Key, walk: Callable[["Walk"], list[Node]]
    ) -> list[Node]:
        """What `walk` gives, from memory if it is over a nest that is as it was."""
        if not (nest and self.memo):
            return walk(self)
        return replay(nest, key, lambda apart: walk(Walk(apart)), self.found, self.memo) or walk(
            self
        )

    def _other(self, value: Any, key: Key, holding: Holding) -> Node:
        kind = type(value)
        if kind in (list, tuple) or kind not in codecs.BY_TYPE:
            if isinstance(value, torch.Tensor | Sharded):
                return self.found.add(value, key, holding)
            if modules := as_modules(value):
                return module_node(self, modules, key, holding)
            parts = optimizers.as_optimizers(value)
            states = [part.state_dict() for part in parts]
            if parts and all(map(optimizers.is_standard, states)):
                node: Node = [tree.OPTIMIZER, _empty_dict(), type(parts[0].optimizer).__name__, {}]
                self.optimizers += parts
                self.postponed.append(
                    partial(fill_optimizer_node, self, node, parts, states, key, holding)
                )
                return node
        if kind is list:
            return self._in_bulk(value, key) or [
                tree.LIST,
                [self.node(child, (*key, n), holding) for n, child in enumerate(value)],
            ]
        if kind is OrderedDict and hasattr(value, "_metadata"):
            versions = versions_node(self, value._metadata, key)
            return [tree.MODULE, self._dict(value, key, holding), versions, []]
        if codec := codecs.BY_TYPE.get(kind):
            try:
                simpler = codec.encode(value)
            except TypeError as error:
                raise UnsupportedError(str(error)) from error
            if type(simpler) is kind:
                raise UnsupportedError("its codec returned the same type again")
            if not isinstance(value, tuple | dict) and holds_object(simpler):
                raise UnsupportedError(
                    f"a {kind.__name__} is loaded by making a new one, so the module or object in "
                    "it would never be filled. Put that in a dict or a list"
                )
            return [codec.tag, self.node(simpler, key, holding)]
        if isinstance(value, PerRank):
            return [tree.PER_RANK, self.node(value.value, key, OWN)]
        if isinstance(value, Replicated):
            members = None if value.group is None else members_of(value.group)
            return self.node(value.value, key, self.found.replicated(members, COPY))
        if isinstance(value, RNG):
            node = [tree.RNG, _empty_dict()]
            self.postponed.append(
                lambda: setitem(node, 1, self.node(value.state_dict(), key, holding))
            )
            return node
        if holding is COPY and is_stateful_loader(value):
            # Equal positions on all ranks would still mean other data in another world.
            return self.node(PerRank(value), key, holding)
        if live := accessors(value):
            return [tree.OBJECT, self.node(live.get(), key, holding), kind.__name__]
        raise UnsupportedError(
            f"ckptd has no codec for {kind.__module__}.{kind.__qualname__}. Convert it to plain "
            "values, give it state_dict and load_state_dict, or call register_codec"
        )

    def _in_bulk(self, value: Any, key: Key) -> Node | None:
        return None if self._is_key or len(key) >= tree.MAX_DEPTH else in_bulk(value)

    def _dict(self, value: Mapping[Any, Any], key: Key, holding: Holding) -> Node:
        if len(value) < FEWEST_TENSORS:
            return [tree.DICT, *self.pairs(value, key, holding)]
        nest = nest_of(value, holding) if self.memo else None
        return self._in_bulk(value, key) or [
            tree.DICT,
            *self.replayed(nest, key, lambda walk: walk.pairs(value, key, holding)),
        ]

    def pairs(self, value: Mapping[Any, Any], key: Key, holding: Holding) -> list[Node]:
        names = labels = list(value)
        if not all(type(name) is str and name.isascii() for name in names):
            names = [name if _is_small_int(name) else _key_node(name, key) for name in names]
            labels = list(map(tree.label, names))
            check_distinct(labels, key)
        nodes = [
            self.node(child, (*key, label), holding)
            for label, child in zip(labels, value.values(), strict=True)
        ]
        return [names, nodes]


def _empty_dict() -> Node:
    return [tree.DICT, [], []]


def _is_small_int(value: object) -> bool:
    return type(value) is int and value in _INT64


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text

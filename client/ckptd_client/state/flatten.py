"""The walk over a state that gives its trees, encoded, and a flat list of its tensors."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from ckptd.errors import SaveError
from ckptd.format import tree
from ckptd.format.names import BARE, Key
from ckptd.format.tree import Node
from ckptd_client.ranks import Ranks, members_of
from ckptd_client.state import codecs, optimizers
from ckptd_client.state.companions import is_processor
from ckptd_client.state.declarations import PerRank, Replicated, Sharded, undeclared
from ckptd_client.state.leaves import COPY, OWN, Holding, Leaf, Leaves, refusal
from ckptd_client.state.modules import as_modules, survey
from ckptd_client.state.objects import accessors, holds_object, is_stateful_loader
from ckptd_client.state.optimizers import GROUPS, PARAMS, STATE, Owner, Unwrapped
from ckptd_client.state.rng import RNG
from ckptd_client.state.tensors import PLAIN, UnsupportedError, is_dtensor

_ALWAYS_PLAIN = frozenset((type(None), bool, float, bytes))
_INT64 = range(-(2**63), 2**63)


class Flat(NamedTuple):
    items: dict[str, bytes]
    leaves: list[Leaf]
    tensors: list[torch.Tensor]


def flatten(state: Mapping[str, Any], ranks: Ranks, overlap: bool) -> Flat:
    if not isinstance(state, Mapping):
        raise SaveError(f"state must be a dict such as {{'model': model}}, not {type(state)}.")
    walk = _Walk(ranks, overlap)
    items: dict[str, Node] = {}
    bare: dict[str, Node] = {}
    for name, value in state.items():
        if type(name) is not str or not name or not name.isprintable():
            raise SaveError(f"The names in state must be printable strings, unlike {name!r}.")
        if type(value) not in PLAIN and is_processor(undeclared(value)):
            continue  # It is saved as files.
        node = walk.node(value, (name,), COPY)
        is_bare = tree.tag_of(tree.peel(node)) not in (tree.DICT, tree.LIST)
        (bare if is_bare else items)[name] = node
    walk.finish()
    if bare:
        items[BARE] = [tree.DICT, list(bare), list(bare.values())]
    encoded = {name: tree.encode_tree(node) for name, node in items.items()}
    return Flat(encoded, walk.found.leaves, walk.found.tensors)


def label_of(name: object, key: Key) -> str | int:
    """The path element for one of a dict's keys. `key` is the dict's own path."""
    return name if type(name) is str and name.isascii() else tree.label(_key_node(name, key))


def _key_node(name: object, key: Key) -> Node:
    walk = _Walk(None, False)
    node = walk.node(name, key, COPY)
    if walk.found.leaves or isinstance(name, torch.nn.Module):
        raise refusal(key, "it has tensors or modules for keys. Key it by name")
    return node


class _Walk:
    def __init__(self, ranks: Ranks | None, overlap: bool) -> None:
        self.found = Leaves(ranks)
        self._overlap = overlap
        self._owners: dict[int, Owner] = {}
        self._postponed: list[tuple[Node, Callable[[], list[Node]]]] = []

    def node(self, value: Any, key: Key, holding: Holding, deferred: bool = False) -> Node:
        kind = type(value)
        if kind in PLAIN and not hasattr(value, "global_offsets"):
            return self.found.add_plain(value, key, holding, deferred)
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
                return self._dict(value, key, holding, deferred)
            return self._other(value, key, holding, deferred)
        except UnsupportedError as error:
            raise refusal(key, str(error)) from None

    def finish(self) -> None:
        while self._postponed:  # Emptied, so that no cycle keeps tensors alive.
            node, walk = self._postponed.pop(0)
            node[1:] = walk()

    def _postpone(self, tag: str, walk: Callable[[], list[Node]]) -> Node:
        """Optimizers wait until every parameter's module has been seen, and generators until
        every state_dict() that might draw from them has run.
        """
        self._postponed.append(([tag, [tree.DICT, [], []]], walk))
        return self._postponed[-1][0]

    def _other(self, value: Any, key: Key, holding: Holding, deferred: bool) -> Node:
        kind = type(value)
        if kind in (list, tuple) or kind not in codecs.BY_TYPE:
            if isinstance(value, torch.Tensor | Sharded):
                return self.found.add(value, key, holding, deferred)
            if modules := as_modules(value):
                return self._modules(modules, key, holding)
            parts = optimizers.as_optimizers(value)
            states = [part.state_dict() for part in parts]
            if parts and all(map(optimizers.is_standard, states)):
                walk = partial(self._optimizer, parts, states, key, holding)
                return self._postpone(tree.OPTIMIZER, walk)
        if kind is list:
            return [tree.LIST, self._elements(value, key, holding, deferred)]
        if kind is OrderedDict and hasattr(value, "_metadata"):
            versions = self._versions(value._metadata, key)
            return [tree.MODULE, self._dict(value, key, holding, deferred), versions, []]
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
            return [codec.tag, self.node(simpler, key, holding, deferred)]
        if isinstance(value, PerRank):
            return [tree.PER_RANK, self.node(value.value, key, OWN, deferred)]
        if isinstance(value, Replicated):
            members = None if value.group is None else members_of(value.group)
            return self.node(value.value, key, self.found.replicated(members, COPY), deferred)
        if isinstance(value, RNG):
            return self._postpone(tree.RNG, lambda: [self.node(value.state_dict(), key, holding)])
        if holding is COPY and is_stateful_loader(value):
            # Equal positions on all ranks would still mean other data in another world.
            return self.node(PerRank(value), key, holding)
        if live := accessors(value):
            return [tree.OBJECT, self.node(live.get(), key, holding), kind.__name__]
        raise UnsupportedError(
            f"ckptd has no codec for {kind.__module__}.{kind.__qualname__}. Convert it to plain "
            "values, give it state_dict and load_state_dict, or call register_codec"
        )

    def _dict(self, value: Mapping[Any, Any], key: Key, holding: Holding, deferred: bool) -> Node:
        names = labels = list(value)
        if not all(type(name) is str and name.isascii() for name in names):
            names = [name if _is_small_int(name) else _key_node(name, key) for name in names]
            labels = list(map(tree.label, names))
            _check_distinct(labels, key)
        nodes = [
            self.node(child, (*key, label), holding, deferred)
            for label, child in zip(labels, value.values(), strict=True)
        ]
        return [tree.DICT, names, nodes]

    def _elements(
        self, values: list[Any], key: Key, holding: Holding, deferred: bool
    ) -> list[Node]:
        # Long lists of numbers, such as a sampler's order, are common and need no walk.
        kinds = set(map(type, values))
        if kinds <= _ALWAYS_PLAIN or (
            kinds == {int} and min(values) in _INT64 and max(values) in _INT64
        ):
            return values.copy()
        return [self.node(child, (*key, n), holding, deferred) for n, child in enumerate(values)]

    def _modules(self, modules: list[torch.nn.Module], key: Key, holding: Holding) -> Node:
        names, nodes, buffers, versions = [], [], [], {}
        for module in modules:
            state, found = survey(module)
            replicas, held = None, holding
            for entry, value in zip(found.entries, state.values(), strict=True):
                if entry.replicas is not replicas:
                    replicas, held = entry.replicas, self.found.replicated(entry.replicas, holding)
                deferred = self._overlap and entry.waits_for_step
                names.append(entry.name)
                nodes.append(self.node(value, (*key, entry.name), held, deferred))
                if entry.is_parameter and id(value) not in self._owners:
                    self._owners[id(value)] = Owner(key, entry)
            buffers += found.buffers
            for prefix, metadata in getattr(state, "_metadata", {}).items():
                versions[found.prefixes.get(prefix, prefix)] = metadata
        _check_distinct(names, key)
        return [tree.MODULE, [tree.DICT, names, nodes], self._versions(versions, key), buffers]

    def _versions(self, metadata: dict[str, Any], key: Key) -> Node:
        """A module's metadata is nearly always a version alone, which then stands for it."""
        nodes = [
            each["version"]
            if len(each) == 1 and type(each.get("version")) is int
            else self.node(dict(each), key, COPY)
            for each in metadata.values()
        ]
        return [tree.DICT, list(metadata), nodes]

    def _optimizer(
        self, parts: list[Unwrapped], states: list[Any], key: Key, holding: Holding
    ) -> list[Node]:
        everyone = optimizers.members_of_all(parts, self._owners)
        stateful, nodes, groups, extras = [], [], [], {}
        table: dict[str | int, list[Any]] = {}
        for part, state in zip(parts, states, strict=True):
            members = [everyone[id(parameter)] for parameter in part.parameters]
            for parameter, owner, position, name in members:
                table[name] = [position, tuple(parameter.shape), owner and owner.key]
            for place, values in state[STATE].items():
                if type(place) is not int:
                    raise refusal(key, "it has state that belongs to none of its parameters")
                parameter, owner, _, name = members[place]
                replicas = owner.entry.replicas if owner and not part.zero else ()
                if is_dtensor(parameter) and any(map(_is_local_part, values.values())):
                    values = {n: PerRank(v) if _is_local_part(v) else v for n, v in values.items()}
                    table[name].append(optimizers.shard_of(parameter))
                stateful.append(name)
                held = self.found.replicated(replicas, holding)
                nodes.append(self.node(values, (*key, STATE, name), held, self._overlap))
            groups += [{**g, PARAMS: [members[n].name for n in g[PARAMS]]} for g in state[GROUPS]]
            extras.update({n: v for n, v in state.items() if n not in (STATE, GROUPS)})
        _check_distinct(stateful, key)
        _, names, rest = self._dict({GROUPS: groups, **extras}, key, holding, False)
        body = [tree.DICT, [STATE, *names], [[tree.DICT, stateful, nodes], *rest]]
        return [body, type(parts[0].optimizer).__name__, table]


def _is_local_part(value: object) -> bool:
    """A plain moment of a sharded parameter describes this rank's shard, even if all are equal."""
    return type(value) is torch.Tensor and value.ndim > 0


def _is_small_int(value: object) -> bool:
    return type(value) is int and value in _INT64


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def _check_distinct(names: list[Any], key: Key) -> None:
    if len(set(names)) != len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise refusal(key, f"it has two entries named {repeated!r}. Put each part in a dict")

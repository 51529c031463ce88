"""What the ranks saved at each key, for a walk over the live state to look up as it goes."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from ckptd.catalog.source import Source
from ckptd.format import tree
from ckptd.format.names import BARE, Key
from ckptd.format.tree import Node
from ckptd_client.loading.report import MisfitError

Rename = Callable[[str], str] | None
Label = str | int

DIFFERS = "each rank saved its own, so it loads only on the same rank of an equally large world"


class Version(NamedTuple):
    """The node that one rank saved at `key`. `own_rank` is set if that rank is the one loading."""

    node: Node
    key: Key
    own_rank: int | None
    per_rank: bool

    def child(self, label: Label, node: Node) -> "Version":
        per_rank = self.per_rank or tree.wrapper(node, tree.PER_RANK) is not None
        return Version(node, (*self.key, label), self.own_rank, per_rank)


class Saved:
    """A rank's own version comes first. Others are looked up only for what it lacks."""

    __slots__ = ("_find_others", "_other_children", "_own_children", "own")

    def __init__(self, own: Version | None, find_others: Callable[[], list[Version]]) -> None:
        self.own = own
        self._find_others = find_others
        self._own_children: dict[Label, Node] | None = None
        self._other_children: dict[Label, list[Version]] | None = None

    def exists(self) -> bool:
        return bool(self.own or self.others())

    def others(self) -> list[Version]:
        """Each distinct version, lowest rank first."""
        return self._find_others()

    def versions(self) -> list[Version]:
        return [self.own] if self.own else self.others()

    def pick(self) -> Version:
        return self.own or agreed(self.others())

    def is_container(self) -> bool:
        return all(
            tree.tag_of(tree.peel(v.node)) in (tree.DICT, tree.LIST) for v in self.versions()
        )

    def child(self, label: Label) -> "Saved":
        nodes = self._own_nodes()
        own = self.own.child(label, nodes[label]) if self.own and label in nodes else None
        return Saved(own, lambda: self._other_versions().get(label, []))

    def labels(self) -> Collection[Label]:
        """The children of this rank's own version, or failing one, those of any."""
        return self._own_nodes() if self.own else self._other_versions()

    def all_labels(self) -> Collection[Label]:
        return {**dict.fromkeys(self._other_versions()), **self._own_nodes()}

    def unwanted(self, wanted: Collection[Label]) -> list[Label]:
        return [label for label in self.labels() if label not in wanted]

    def _own_nodes(self) -> dict[Label, Node]:
        if self._own_children is None:
            self._own_children = tree.children(self.own.node) if self.own else {}
        return self._own_children

    def _other_versions(self) -> dict[Label, list[Version]]:
        if self._other_children is None:
            self._other_children = {}
            for version in self.others():
                for label, node in tree.children(version.node).items():
                    self._other_children.setdefault(label, []).append(version.child(label, node))
        return self._other_children


class Root(Saved):
    """The whole state. An item's tree is decoded only if the item is asked for."""

    def __init__(self, reader: Source, own_rank: int | None) -> None:
        super().__init__(None, list)
        self._reader = reader
        self._own_rank = own_rank
        self._bare = self._item(BARE)

    def child(self, label: Label) -> Saved:
        bare = self._bare.child(label)
        if label == BARE or label not in self._reader.items:
            return bare
        item = self._item(str(label))
        return Saved(item.own or bare.own, lambda: item.others() + bare.others())

    def all_labels(self) -> Collection[Label]:
        return [*(item for item in self._reader.items if item), *self._bare.all_labels()]

    def unwanted(self, wanted: Collection[Label]) -> list[Label]:
        """Items may be left out at will, but bare tensors are one flat state dict."""
        return [
            label for label in self._bare.unwanted(wanted) if is_tensor(self._bare.child(label))
        ]

    def _item(self, item: str) -> Saved:
        reader = self._reader  # Or a cycle would keep it for the collector to find.

        def version(rank: int, own_rank: int | None) -> Version:
            node = reader.tree(item, rank)
            if item == BARE:
                return Version(node, (), own_rank, False)
            return Version(None, (), own_rank, False).child(item, node)

        rank = self._own_rank
        has_own = rank is not None and self._reader.has_item(item, rank)
        ranks = self._reader.items.get(item, [])
        own = version(rank, rank) if has_own and rank is not None else None
        return Saved(own, cache(lambda: [version(each, None) for each in ranks]))


def agreed(versions: list[Version]) -> Version:
    """The one version that this rank may take."""
    first = versions[0]
    if first.own_rank is None and (
        any(version.per_rank for version in versions)
        or (len(versions) > 1 and len({tree.encode_tree(v.node) for v in versions}) > 1)
    ):
        raise MisfitError(DIFFERS)
    return first


def is_tensor(saved: Saved) -> bool:
    """A generator or an array is no tensor, though it may be stored as one."""
    node = saved.versions()[0].node
    while tree.tag_of(node) == tree.PER_RANK:
        node = node[1]
    return tree.tag_of(node) in (tree.TENSOR, tree.TIE)

"""What the ranks saved at each key, for a walk over the live state to look up as it goes."""

from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import NamedTuple

from ckptd.catalog.reader import Reader
from ckptd.errors import MismatchError
from ckptd.format import tree
from ckptd.format.names import BARE, Key, dotted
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
        return bool(self.versions())

    def others(self) -> list[Version]:
        """Each distinct version, lowest rank first."""
        return self._find_others()

    def versions(self) -> list[Version]:
        return [self.own] if self.own else self.others()

    def pick(self) -> Version:
        return agreed(self.versions())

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

    def __init__(self, reader: Reader, own_rank: int | None) -> None:
        super().__init__(None, list)
        self._reader = reader
        self._own_rank = own_rank
        self._bare = self._item(BARE)

    def child(self, label: Label) -> Saved:
        bare = self._bare.child(label)
        if label == BARE or label not in self._reader.manifest.items:
            return bare
        item = self._item(str(label))
        return Saved(item.own or bare.own, lambda: item.others() + bare.others())

    def all_labels(self) -> Collection[Label]:
        return [*(item for item in self._reader.manifest.items if item), *self._bare.all_labels()]

    def unwanted(self, wanted: Collection[Label]) -> list[Label]:
        """Items may be left out at will, but bare tensors are one flat state dict."""
        return [
            label for label in self._bare.unwanted(wanted) if is_tensor(self._bare.child(label))
        ]

    def _item(self, item: str) -> Saved:
        def version(rank: int, own_rank: int | None) -> Version:
            node = self._reader.tree(item, rank)
            if item == BARE:
                return Version(node, (), own_rank, False)
            return Version(None, (), own_rank, False).child(item, node)

        rank = self._own_rank
        has_own = rank is not None and item in self._reader.index(rank).items
        ranks = self._reader.manifest.items.get(item, [])
        own = version(rank, rank) if has_own and rank is not None else None
        return Saved(own, cache(lambda: [version(each, None) for each in ranks]))


class Renamed(Saved):
    """The saved tensors, values and objects under new dotted keys, in whatever nesting is asked."""

    def __init__(self, leaves: dict[str, Saved], original: Saved, is_root: bool = False) -> None:
        super().__init__(original.own, original.others)
        self._leaves = leaves
        self._original = original
        self._is_root = is_root

    @classmethod
    def of(cls, root: Root, rename: Callable[[str], str]) -> "Renamed":
        leaves: dict[str, Saved] = {}
        for key, saved in _leaves(root, ()):
            name = rename(dotted(key))
            if not isinstance(name, str) or leaves.setdefault(name, saved) is not saved:
                raise MismatchError(
                    f"rename gave {name!r} for {dotted(key)!r}, but each key needs its own string."
                )
        return cls(leaves, root, is_root=True)

    def exists(self) -> bool:
        return bool(self._leaves) or super().exists()

    def is_container(self) -> bool:
        return bool(self._leaves) or super().is_container()

    def child(self, label: Label) -> Saved:
        if leaf := self._leaves.get(str(label)):
            return leaf
        prefix = f"{label}."
        inside = {
            k.removeprefix(prefix): s for k, s in self._leaves.items() if k.startswith(prefix)
        }
        original = self._original.child(label)
        # What stood here was renamed away, unless it is a dict, whose entries are the leaves.
        return Renamed(inside, original if _is_branch(original) else Saved(None, list))

    def unwanted(self, wanted: Collection[Label]) -> list[Label]:
        names = set(map(str, wanted))

        def is_wanted(name: str) -> bool:
            atoms = name.split(".")
            return any(".".join(atoms[: n + 1]) in names for n in range(len(atoms)))

        return [
            name
            for name, saved in self._leaves.items()
            if not is_wanted(name)
            and (not self._is_root or (len(saved.versions()[0].key) == 1 and is_tensor(saved)))
        ]


def agreed(versions: list[Version]) -> Version:
    """The one version that this rank may take."""
    if not versions:
        raise MisfitError("rename moved its entries, and it can only be loaded whole")
    first = versions[0]
    if first.own_rank is None and (
        any(version.per_rank for version in versions)
        or (len(versions) > 1 and len({tree.encode_tree(v.node) for v in versions}) > 1)
    ):
        raise MisfitError(DIFFERS)
    return first


def is_tensor(saved: Saved) -> bool:
    return tree.tag_of(tree.peel(saved.versions()[0].node)) in (tree.TENSOR, tree.TIE)


def _is_branch(saved: Saved) -> bool:
    return saved.exists() and all(
        tree.tag_of(tree.peel(version.node)) == tree.DICT
        and not any(tree.wrapper(version.node, t) for t in (tree.OBJECT, tree.OPTIMIZER, tree.RNG))
        for version in saved.versions()
    )


def _leaves(saved: Saved, key: Key) -> Iterator[tuple[Key, Saved]]:
    for label in saved.all_labels():
        child = saved.child(label)
        if _is_branch(child):
            yield from _leaves(child, (*key, label))
        else:
            yield (*key, label), child

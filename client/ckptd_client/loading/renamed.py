"""The saved state as `rename=` makes it look."""

from collections.abc import Callable, Collection, Iterator

from ckptd.errors import MismatchError
from ckptd.format import tree
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import Label, Root, Saved, Version, is_tensor

_OBJECTS = (tree.OBJECT, tree.OPTIMIZER, tree.RNG)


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

    def pick(self) -> Version:
        """Only a container that nothing has left or entered can be taken whole."""
        before = {dotted(key): leaf.versions()[0].key for key, leaf in _leaves(self._original, ())}
        if before != {name: leaf.versions()[0].key for name, leaf in self._leaves.items()}:
            raise MisfitError("rename moved its entries, but it has no tensors here to take them")
        return super().pick()

    def child(self, label: Label) -> Saved:
        if leaf := self._leaves.get(str(label)):
            return leaf
        prefix = f"{label}."
        inside = {
            k.removeprefix(prefix): s for k, s in self._leaves.items() if k.startswith(prefix)
        }
        original = self._original.child(label)
        # What stood here was renamed away, unless it is a container, whose entries are the leaves.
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


def _leaves(saved: Saved, key: Key) -> Iterator[tuple[Key, Saved]]:
    for label in saved.all_labels():
        child = saved.child(label)
        if _is_branch(child):
            yield from _leaves(child, (*key, label))
        else:
            yield (*key, label), child


def _is_branch(saved: Saved) -> bool:
    """Objects, and containers of plain values alone, are loaded whole and so renamed whole."""
    nodes = [version.node for version in saved.versions()]
    return (
        not any(map(_is_object, nodes))
        and saved.is_container()
        and any(map(_holds_more_than_values, nodes))
    )


def _is_object(node: Node) -> bool:
    return any(tree.wrapper(node, role) for role in _OBJECTS)


def _holds_more_than_values(node: Node) -> bool:
    return tree.tag_of(node) in (tree.TENSOR, tree.TIE, *tree.ROLES) or any(
        map(_holds_more_than_values, tree.children(node).values())
    )

"""Reading a checkpoint with no live state to guide it."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from ckptd.catalog.source import Source, Stored
from ckptd.errors import CheckpointError, MismatchError, NotFoundError
from ckptd.format import tree
from ckptd.format.names import Key, dotted
from ckptd.format.tree import Node
from ckptd_client.formats.recognition import open_latest
from ckptd_client.loading.fill import run_fills
from ckptd_client.loading.load import warn_of_notes
from ckptd_client.loading.report import MisfitError
from ckptd_client.loading.saved import Root, Saved, Version, agreed
from ckptd_client.loading.targets import Targets, new_tensor
from ckptd_client.loading.values import Build, build, module_state, opaque_tensors, tensor_nodes
from ckptd_client.state.collector import collector_paused
from ckptd_client.state.optimizers import GROUPS, STATE

# Gives something to take the place of a tensor, which is then not read.
Defer = Callable[[Stored], Any]


@collector_paused()
def read(
    path: str | os.PathLike[str], *, rank: int | None = None, items: Iterable[str] | None = None
) -> dict[str, Any]:
    """All of a checkpoint, or of a root's latest, as whole CPU tensors and values.

    Objects come back as their state dicts. With `rank`, the state is as that rank saved it.
    Without, it is that of all ranks together, and a MismatchError if they differ. `items` names
    the only ones to read. `path` may be in any format that `load` takes.
    """
    return read_source(open_latest(path), rank, items)


def item_names(reader: Source) -> list[str]:
    return [str(label) for label in Root(reader, None).all_labels()]


def read_source(
    reader: Source, rank: int | None, items: Iterable[str] | None, defer: Defer | None = None
) -> dict[str, Any]:
    world_size = reader.world_size
    if rank is not None and not 0 <= rank < world_size:
        raise NotFoundError(f"{reader.path} has no rank {rank}: it was saved by {world_size}.")
    walk = _Walk(reader, defer)
    root = Root(reader, 0 if world_size == 1 else rank)
    found = {}
    for name in dict.fromkeys(root.all_labels() if items is None else items):
        saved = root.child(name)
        if not saved.exists():
            raise NotFoundError(
                f"{reader.path} has no {name!r}. It has {list(root.all_labels())[:20]}."
            )
        if saved.own is None and tree.wrapper(saved.others()[0].node, tree.RNG):
            walk.targets.report(
                "note", (name,), "is left out, since each rank has its own. Pass rank="
            )
        elif saved.own or rank is None:
            found[str(name)] = walk.plan(saved, (name,))
    warn_of_notes(walk.targets.findings)
    run_fills(reader, walk.targets.fills, has_neighbours=False)
    return {name: _built(finish, name) for name, finish in found.items()}


def _built(finish: Build, name: str) -> Any:
    try:
        return finish()
    except Exception as error:
        raise CheckpointError(
            f"Cannot rebuild {name} from what was saved: {error!r}. Leave it out with items=."
        ) from error


class _Walk:
    def __init__(self, reader: Source, defer: Defer | None) -> None:
        self._defer = defer
        self._opaque: set[Key] = set()
        self.targets = Targets(reader)
        self._tensors: dict[Key, Any] = {}
        self._buffers: set[Key] = set()

    def plan(self, saved: Saved, key: Key) -> Build:
        try:
            return self._plan(saved, key)
        except MisfitError as error:
            raise _refusal(key, error, saved.own is not None) from None

    def _plan(self, saved: Saved, key: Key) -> Build:
        versions = saved.versions()
        modules = [node for v in versions if (node := tree.wrapper(v.node, tree.MODULE))]
        self._buffers.update((*key, name) for module in modules for name in module[3])
        if len(versions) == 1 or any(version.per_rank for version in versions):
            return self._value(agreed(versions))
        # Pipeline stages each saved a part of one namespace.
        if len(modules) == len(versions):
            entries = self._union(saved, key)
            return lambda: module_state(entries(), modules[0])
        if all(tree.tag_of(version.node) == tree.DICT for version in versions):
            return self._union(saved, key)
        if all(tree.wrapper(version.node, tree.OPTIMIZER) for version in versions):
            state = self._union(saved.child(STATE), (*key, STATE))
            distinct = {
                tree.encode_tree(node): version.child(number, node)
                for version in saved.child(GROUPS).versions()
                for number, node in tree.children(version.node).items()
            }
            groups = [self._value(group) for group in distinct.values()]
            return lambda: {STATE: state(), GROUPS: [group() for group in groups]}
        return self._value(agreed(versions))

    def _union(self, saved: Saved, key: Key) -> Build:
        names: dict[str | int, Node] = {
            tree.label(name): name for v in saved.versions() for name in tree.peel(v.node)[1]
        }
        children = {label: self.plan(saved.child(label), (*key, label)) for label in names}
        return lambda: {build(names[label], key, {}): child() for label, child in children.items()}

    def _value(self, version: Version) -> Build:
        nodes = dict(tensor_nodes(version.node, version.key))
        self._buffers.update(_buffers_in(version.node, version.key) if nodes else ())
        self._opaque.update(opaque_tensors(version.node, version.key) if self._defer else ())
        tensors = {
            key: self._tensor(version._replace(node=node, key=key)) for key, node in nodes.items()
        }
        return lambda: build(version.node, version.key, tensors)

    def _tensor(self, version: Version) -> Any:
        try:
            stored = self.targets.stored(version, any_rank=version.key in self._buffers)
        except MisfitError as error:
            raise _refusal(version.key, error, version.own_rank is not None) from None
        if stored.per_rank and version.own_rank is None:
            note = "differed between the ranks that saved it, and has the first rank's values"
            self.targets.report("note", version.key, note)
        if stored.key in self._tensors:
            return self._tensors[stored.key]
        if self._defer and version.key not in self._opaque:
            self._tensors[stored.key] = self._defer(stored)
        else:
            self._tensors[stored.key] = new_tensor(stored, "cpu")
            self.targets.fill(self._tensors[stored.key], stored, version.key)
        return self._tensors[stored.key]


def _refusal(key: Key, error: MisfitError, has_rank: bool) -> MismatchError:
    advice = "leave it out with items=" if has_rank else "pass rank=, or leave it out with items="
    return MismatchError(f"Cannot read {dotted(key)}: {error}. To read the rest, {advice}.")


def _buffers_in(node: Node, key: Key) -> list[Key]:
    if module := tree.wrapper(node, tree.MODULE):
        return [(*key, name) for name in module[3]]
    children = tree.children(node).items()
    return [k for label, child in children for k in _buffers_in(child, (*key, label))]

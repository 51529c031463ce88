"""What is to be written or compared: a state whose tensors are still on storage, and its files."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ckptd.catalog.source import Source
from ckptd.errors import CheckpointError, NotFoundError
from ckptd.format import tree
from ckptd.format.names import Key, dotted, item_folder
from ckptd.storage import Place
from ckptd_client.conversion.recipes import deferred
from ckptd_client.formats.foreign import MODEL, STATE_DICTS
from ckptd_client.loading.read import item_names, read_source
from ckptd_client.loading.saved import Root, is_tensor
from ckptd_client.loading.spelling import WRAPPER_PREFIXES
from ckptd_client.state.notes import NOTES, Notes, parse_json, parse_notes

EXTRA_STATE = "_extra_state"


@dataclass
class Contents:
    """The methods are for contents that are one item."""

    # Where it came from, for messages.
    path: Place
    step: int
    state: dict[str, Any]
    files: dict[str, bytes]

    def own_file(self, name: str) -> bytes | None:
        """The item's file, or else the checkpoint's."""
        paths = (posixpath.join(item_folder(self.item), name), name)
        return next((self.files[path] for path in paths if path in self.files), None)

    def config(self, name: str) -> dict[str, Any]:
        return parse_json(self.own_file(name) or b"{}", f"{name} of {self.path}")

    @property
    def item(self) -> str:
        return next(iter(self.state))

    @property
    def notes(self) -> Notes:
        return parse_notes(self.own_file(NOTES), f"{NOTES} of {self.path}")

    @property
    def weights(self) -> dict[str, Any]:
        return {dotted(key): value for key, value in leaves(self.state[self.item])}


def whole(source: Source, rank: int | None, items: Sequence[str] | None = None) -> Contents:
    state = read_source(source, rank, items, partial(deferred, source))
    left_out = {item_folder(item) for item in source.items if item and item not in state}
    files = {
        path: source.file(path)
        for path in source.files
        if path.partition("/")[0] not in left_out and not path.endswith(".safetensors.index.json")
    }
    return Contents(source.path, source.step, state, files)


def one_item(source: Source, item: str | None, rank: int | None) -> Contents:
    """By default, the model's weights. A dotted name leads into an item."""
    root, names = Root(source, None), item_names(source)
    bare = [name for name in names if name not in source.items and is_tensor(root.child(name))]
    items = [name for name in names if name in source.items]
    item = item or _weights_item(source, root, items, bool(bare))
    if item in items:
        contents = whole(source, rank, [item])
        if not contents.state:
            raise NotFoundError(f"{source.path} has no one {item!r}. Choose another --rank.")
        return _unwrapped(contents)
    outer = [name for name in items if item.startswith(f"{name}.")][:1]
    contents = whole(source, rank, outer or bare)
    found = {dotted(key): value for key, value in leaves(contents.state)}
    inside = {n.removeprefix(f"{item}."): v for n, v in found.items() if n.startswith(f"{item}.")}
    # A flat state dict is the model, unless all of it has that for a prefix.
    if item == MODEL and len(inside) < len(found):
        inside = found
    if not inside:
        raise NotFoundError(f"{source.path} has no item {item!r}. It has {names[:20]}.")
    return _unwrapped(replace(contents, state={item.rpartition(".")[2]: inside}))


def leaves(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """As DCP flattens: into every dict, and into lists that hold dicts or tensors."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from leaves(each, (*key, str(name)))
    elif isinstance(value, list) and _holds_more_than_values(value):
        for position, each in enumerate(value):
            yield from leaves(each, (*key, position))
    else:
        yield key, value


def _unwrapped(contents: Contents) -> Contents:
    """Without the prefix that DDP or torch.compile gives every key."""
    weights = contents.weights
    for prefix in WRAPPER_PREFIXES:
        if weights and all(name.startswith(prefix) for name in weights):
            plain = {name.removeprefix(prefix): value for name, value in weights.items()}
            return replace(contents, state={contents.item: plain})
    return contents


def _weights_item(source: Source, root: Root, items: list[str], has_bare: bool) -> str:
    if usual := next((name for name in (MODEL, *STATE_DICTS) if name in items), None):
        return usual
    modules = [n for n in items if tree.wrapper(root.child(n).versions()[0].node, tree.MODULE)]
    if not modules and has_bare:
        return MODEL
    if len(candidates := modules or items) == 1:
        is_nested = not modules and root.child(candidates[0]).child(MODEL).exists()
        return f"{candidates[0]}.{MODEL}" if is_nested else candidates[0]
    raise CheckpointError(
        f"There is no telling which of {items[:20]} in {source.path} is the model. Name it with "
        "--item."
    )


def _holds_more_than_values(values: list[Any]) -> bool:
    return any(
        isinstance(each, dict | torch.Tensor)
        or (isinstance(each, list) and _holds_more_than_values(each))
        for each in values
    )

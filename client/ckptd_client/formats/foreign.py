"""A source in another program's format. Its reader gives a state with stand-ins for tensors."""

import posixpath
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ckptd.catalog.source import Located, Source, Stored
from ckptd.errors import CheckpointError, CorruptError, SaveError
from ckptd.format.geometry import Box, Shape, tiling_fault
from ckptd.format.index import Piece, Shard
from ckptd.format.names import BARE, Key
from ckptd.format.tree import DICT, Node, decode_tree, encode_tree
from ckptd.storage import Storage
from ckptd_client.formats.standins import flatten_alone, origin_of, stand_in
from ckptd_client.state.codecs import dtype_name

# The item that a model's own files are taken for.
MODEL = "model"
# What Lightning and many scripts call theirs.
STATE_DICTS = ("state_dict", "model_state_dict")


class Position(NamedTuple):
    """Where the first element of a box is, and its strides unless they are row-major."""

    path: str
    start: int
    strides: Shape | None = None


class Chunk(NamedTuple):
    box: Box
    # Called only if the box is wanted, since it may have to parse a header.
    find: Callable[[], Position]


class Later(NamedTuple):
    """An item that is parsed only if it is wanted."""

    make: Callable[[], Any]


class Foreign(Source):
    """It counts as saved by one rank, and has no checksums."""

    def __init__(self, storage: Storage, name: str, step: int) -> None:
        super().__init__(storage)
        self.storage = storage
        self.path = storage.root / name
        self.step, self.world_size = step, 1
        self.files: dict[str, str] = {}
        # What its format cannot vouch for, to tell the user.
        self.doubts: list[str] = []
        # DCP keeps only leaves, under keys that it has made strings of.
        self.is_flattened = False
        self._items: dict[str, Any] = {}
        self.is_one_model = False
        self._trees: dict[str, Node] = {}
        self._tensors: dict[Key, torch.Tensor] = {}
        self._shards: dict[str, Shard] = {}
        self._located: dict[tuple[Key, int], Located] = {}
        self._lock = threading.Lock()

    def add_model(self, tensors: dict[str, torch.Tensor]) -> None:
        self.is_one_model = True
        self.add_state({MODEL: tensors})

    def add_state(self, state: Mapping[Any, Any]) -> None:
        for name, value in state.items():
            if _is_item(value):
                self._items[str(name)] = value
            else:
                self._items.setdefault(BARE, {})[str(name)] = value
        self.items = dict.fromkeys(self._items, (0,))

    def call_weights(self, item: str) -> None:
        """Offer a lone state dict under the name that a load asks for, before it is read."""
        if item in self._items:
            return
        if self.is_one_model:
            weights = self._items.pop(MODEL)
        elif item != BARE and (usual := [n for n in STATE_DICTS if n in self._items]):
            weights = self._items.pop(usual[0])
        else:
            bare = self._items.get(BARE, {})
            weights = {n: bare.pop(n) for n in list(bare) if isinstance(bare[n], torch.Tensor)}
        if weights:
            self.add_state(weights if item == BARE else {item: weights})

    def stand_in(
        self, name: str, shape: Shape, dtype: torch.dtype, chunks: Sequence[Chunk]
    ) -> torch.Tensor:
        chunks = [chunk for chunk in chunks if chunk.box.volume]
        is_whole = len(chunks) == 1 and chunks[0].box == Box.whole(shape)
        if not is_whole and (fault := tiling_fault(shape, [chunk.box for chunk in chunks])):
            raise CorruptError(
                f"{self.path} does not hold all of {name} exactly once: {fault}. Check that it has "
                "every rank's files, and those of one save only."
            )
        return stand_in(shape, dtype, chunks)

    def path_in(self, folder: str, name: str) -> str:
        """For a name that was read from a file, and so may lead anywhere."""
        if posixpath.isabs(name) or ".." in name.split("/") or not name.isprintable():
            raise CorruptError(f"{self.path} names a file outside its folder: {name!r}")
        path = posixpath.join(folder, name)
        if not self.storage.is_file(path):
            raise CorruptError(f"{self.storage.root / path} is missing")
        return path

    def has_item(self, item: str, rank: int) -> bool:
        return item in self._items

    def tree(self, item: str, rank: int) -> Node:
        if item not in self._trees:
            value = self._items[item]
            value = value.make() if isinstance(value, Later) else value
            try:
                flat = flatten_alone({item: value} if item else value)
            except SaveError as error:
                cause = str(error).removeprefix("Cannot save ")
                raise CheckpointError(f"{self.path} has what ckptd cannot read: {cause}") from None
            self._tensors.update(zip((leaf[0] for leaf in flat.leaves), flat.tensors, strict=True))
            self._trees[item] = decode_tree(
                flat.items.get(item, encode_tree([DICT, [], []])), str(self.path)
            )
        return self._trees[item]

    def tensor(self, key: Key, rank: int | None = None) -> Stored | None:
        found = self._tensors.get(key)
        if found is None:
            return None
        boxes = [(n, chunk.box.offset, chunk.box.size) for n, chunk in enumerate(origin_of(found))]
        return Stored(key, dtype_name(found.dtype), tuple(found.shape), False, boxes)

    def locate(self, stored: Stored, writer: int, offset: Shape, size: Shape) -> Located:
        with self._lock:
            if (stored.key, writer) not in self._located:
                path, start, strides = origin_of(self._tensors[stored.key])[writer].find()
                if path not in self._shards:
                    nbytes = len(self.images.get(path, b"")) or self.storage.size(path)
                    self._shards[path] = Shard(path, nbytes, 0, 1, [])
                piece = Piece(stored.key, stored.dtype, stored.shape, "shard", offset, size, start)
                self._located[stored.key, writer] = Located(self._shards[path], piece, b"", strides)
            return self._located[stored.key, writer]

    def file(self, path: str) -> bytes:
        data = self.storage.read(self.files[path])
        if data is None:
            raise CorruptError(f"{self.storage.root / self.files[path]} is missing")
        return data


def _is_item(value: Any) -> bool:
    """As a save decides it. What it would refuse is an item too, to fail only if it is wanted."""
    if isinstance(value, Later | dict | torch.Tensor):
        return not isinstance(value, torch.Tensor)
    try:
        return BARE not in flatten_alone({"value": value}).items
    except SaveError:
        return True

"""An open checkpoint in ckptd's own format: where each tensor's pieces are."""

from ckptd.catalog.listing import Entry, inspect
from ckptd.catalog.source import Located, Source, Stored
from ckptd.errors import CheckpointError, CorruptError, NotFoundError
from ckptd.format.checksums import digest
from ckptd.format.geometry import Shape
from ckptd.format.index import Index, decode_index
from ckptd.format.manifest import MAX_MANIFEST_BYTES, Manifest, decode_manifest
from ckptd.format.names import MANIFEST, Key, dotted, index_path, is_shard_path
from ckptd.format.tree import Node, decode_tree
from ckptd.storage import MAX_READ_BYTES, open_storage


class Reader(Source):
    """Reads indexes only as they are needed."""

    def __init__(self, entry: Entry) -> None:
        super().__init__(open_storage(entry.path))
        self.path = entry.path
        self._id = entry.id
        data = self._file(MANIFEST, MAX_MANIFEST_BYTES)
        self.manifest = manifest = decode_manifest(data, Manifest, str(self.path / MANIFEST))
        if manifest.id != entry.id:
            raise self._vanished()
        self.step, self.world_size = manifest.step, manifest.world_size
        self.items, self.files = manifest.items, manifest.attachments
        self._tensors = {tensor.key: tensor for tensor in manifest.tensors}
        self._indexes: dict[int, Index] = {}
        self._pieces: dict[int, dict[Key, list[Located]]] = {}

    def has_item(self, item: str, rank: int) -> bool:
        return item in self.index(rank).items

    def file(self, path: str) -> bytes:
        data = self._file(path)
        if digest(data) != self.manifest.attachments[path].digest:
            raise self._damage(f"{self.path / path} does not match its checksum")
        return data

    def tree(self, item: str, rank: int) -> Node:
        return decode_tree(self.index(rank).items.get(item, b""), str(self.path / index_path(rank)))

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            where = str(self.path / index_path(rank))
            index, found = decode_index(self._file(index_path(rank)), where)
            if [found] != self.manifest.indexes[rank : rank + 1]:
                raise self._damage(f"{where} is not the index that the manifest names")
            paths = {shard.path for shard in index.shards if is_shard_path(shard.path)}
            if len(paths) < len(index.shards):
                raise CorruptError(f"{where} names a file twice, or one outside its checkpoint")
            self._indexes[rank] = index
        return self._indexes[rank]

    def tensor(self, key: Key, rank: int | None = None) -> Stored | None:
        found = self._tensors.get(key)
        if found is None:
            return None
        if rank is None or not found.per_rank:
            layout = self.manifest.layouts[found.layout]
            return Stored(key, found.dtype, found.shape, found.per_rank, layout)
        pieces = [located.piece for located in self._pieces_of(rank).get(key, ())]
        boxes = [(rank, piece.offset, piece.size) for piece in pieces]
        return Stored(key, pieces[0].dtype, pieces[0].shape, True, boxes) if pieces else None

    def locate(self, stored: Stored, writer: int, offset: Shape, size: Shape) -> Located:
        for located in self._pieces_of(writer).get(stored.key, ()):
            piece = located.piece
            if piece.offset == offset and piece.size == size and piece.dtype == stored.dtype:
                return located
        raise CorruptError(
            f"{self.path / index_path(writer)} lacks a piece of {dotted(stored.key)}"
        )

    def _pieces_of(self, rank: int) -> dict[Key, list[Located]]:
        if rank not in self._pieces:
            pieces: dict[Key, list[Located]] = {}
            for shard in self.index(rank).shards:
                for piece, sums in shard.pieces_with_sums():
                    pieces.setdefault(piece.key, []).append(Located(shard, piece, sums))
            self._pieces[rank] = pieces
        return self._pieces[rank]

    def _file(self, path: str, limit: int = MAX_READ_BYTES) -> bytes:
        data = self._storage.read(path, limit)
        if data is None:
            raise self._damage(f"{self.path / path} is missing")
        return data

    def _damage(self, what: str) -> CheckpointError:
        """Bytes that look wrong are no damage if the checkpoint has left from under us."""
        entry = inspect(self._storage, "")
        return CorruptError(what) if entry and entry.id == self._id else self._vanished()

    def _vanished(self) -> NotFoundError:
        return NotFoundError(f"{self.path} was removed or replaced while it was being read")

"""What the votes say of one tensor: who wrote which box, and whether repeats are equal."""

from ckptd.errors import SaveError
from ckptd.format.geometry import Shape
from ckptd.format.index import Piece
from ckptd.format.manifest import Layout
from ckptd.format.names import dotted

_GLOBAL = ("shard", "share")


class Assembly:
    """Where several ranks wrote the same thing, the lowest one's stands for them all."""

    __slots__ = ("_boxes", "_divided", "_rank", "per_rank", "piece", "repeated_bytes")

    def __init__(self, rank: int, piece: Piece) -> None:
        self.piece = piece
        self.per_rank = False
        self.repeated_bytes = 0
        self._rank = rank
        self._divided = False
        self._boxes: dict[tuple[Shape, Shape], tuple[int, bytes]] = {}

    def add(self, rank: int, pieces: list[tuple[Piece, bytes]]) -> None:
        """Add all of one rank's pieces, each with its checksums."""
        piece = pieces[0][0]
        alike = (piece.dtype, piece.shape) == (self.piece.dtype, self.piece.shape)
        if piece.spread in _GLOBAL or self.piece.spread in _GLOBAL:
            if not (alike and piece.spread in _GLOBAL and self.piece.spread in _GLOBAL):
                raise SaveError(
                    f"{dotted(piece.key)} is {_describe(self.piece)} on rank {self._rank} but "
                    f"{_describe(piece)} on rank {rank}. Declare it alike on every rank, or give "
                    "different tensors different names"
                )
            self._add_boxes(rank, pieces)
        else:
            self._add_copy(rank, pieces, alike)

    def layout(self) -> Layout:
        return tuple(sorted((rank, *box) for box, (rank, _) in self._boxes.items()))

    def _add_boxes(self, rank: int, pieces: list[tuple[Piece, bytes]]) -> None:
        for piece, sums in pieces:
            self._divided |= piece.spread == "share"
            if not sums:
                continue
            box = (piece.offset, piece.size)
            other, other_sums = self._boxes.setdefault(box, (rank, sums))
            self.per_rank |= sums != other_sums
            if rank < other:
                self._boxes[box] = (rank, sums)
        # A rank that wrote only its share could not get its own version back.
        if self.per_rank and self._divided:
            raise SaveError(
                f"{dotted(self.piece.key)} names different tensors in different groups of "
                "replicas. Give them different names, or wrap the item in PerRank"
            )

    def _add_copy(self, rank: int, pieces: list[tuple[Piece, bytes]], alike: bool) -> None:
        boxes = {(p.offset, p.size): (rank, sums) for p, sums in pieces if sums}
        self.per_rank |= pieces[0][0].spread == "own"
        if rank != self._rank:
            self.per_rank |= not alike or _contents(boxes) != _contents(self._boxes)
            self.repeated_bytes += sum(piece.nbytes for piece, _ in pieces)
        if rank <= self._rank:
            self.piece, self._rank, self._boxes = pieces[0][0], rank, boxes


def _contents(boxes: dict[tuple[Shape, Shape], tuple[int, bytes]]) -> dict[object, bytes]:
    return {box: sums for box, (_, sums) in boxes.items()}


def _describe(piece: Piece) -> str:
    kind = "sharded or replicated" if piece.spread in _GLOBAL else "local"
    return f"a {kind} {piece.dtype} tensor of shape {piece.shape}"

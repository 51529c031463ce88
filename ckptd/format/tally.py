"""The commit decision: votes go in one at a time, and a manifest or a reason to abort comes out."""

from collections import Counter, defaultdict

from ckptd.errors import SaveError
from ckptd.format.assembly import Assembly
from ckptd.format.checksums import digest
from ckptd.format.geometry import Box, Shape, tiling_fault
from ckptd.format.index import Attachment, Division, Index, Piece, Request
from ckptd.format.manifest import Layout, Manifest, Tensor, to_metric
from ckptd.format.names import Key, SaveId, dotted

# Equal copies beyond this are worth telling the user about.
_WASTE_BYTES = 64 << 20


class Tally:
    """Raises SaveError as soon as the votes cannot make a sound checkpoint.

    The manifest does not depend on the order of the votes, so any daemon may write it.
    """

    def __init__(self, save_id: SaveId) -> None:
        self._id = save_id
        self._world_size = self._turn = 0
        self._requests: dict[int, Request] = {}
        self._digests: dict[int, str] = {}
        self._trees: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._tensors: dict[Key, Assembly] = {}
        self._divisions: dict[str, Division] = {}
        self._dividers: Counter[str] = Counter()
        self._samples: dict[tuple[Key, Shape], bytes] = {}
        self._diverged: set[Key] = set()
        self._attachments: dict[str, Attachment] = {}

    @property
    def complete(self) -> bool:
        return 0 < len(self._digests) == self._world_size

    def add(self, index: Index, index_digest: str) -> None:
        self._check_request(index)
        self._world_size = index.world_size
        if index.rank == 0:
            self._turn = index.turn
        self._requests[index.rank] = index.request
        self._digests[index.rank] = index_digest
        for item, tree in index.items.items():
            variants, variant = self._trees[item], digest(tree)
            variants[variant] = min(index.rank, variants.get(variant, index.rank))
        for path, attachment in index.attachments.items():
            if self._attachments.setdefault(path, attachment) != attachment:
                raise SaveError(
                    f"ranks passed different contents for the file {path!r}. Pass it on one "
                    "rank, or give each rank's file its own name"
                )
        self._add_replicas(index)
        pieces: defaultdict[Key, list[tuple[Piece, bytes]]] = defaultdict(list)
        for shard in index.shards:
            for piece, sums in shard.pieces_with_sums():
                pieces[piece.key].append((piece, sums))
        for key, of_one_tensor in pieces.items():
            if key not in self._tensors:
                self._tensors[key] = Assembly(index.rank, of_one_tensor[0][0])
            self._tensors[key].add(index.rank, of_one_tensor)

    def manifest(self) -> Manifest:
        if any(self._dividers[group] != d.members for group, d in self._divisions.items()):
            raise SaveError(_UNEQUAL_REPLICAS)
        if not (self._trees or self._attachments):
            raise SaveError("the state was empty on every rank")
        layouts: dict[Layout, int] = {}
        sound: set[tuple[Shape, int]] = set()
        tensors = []
        for key in sorted(self._tensors, key=repr):
            seen = self._tensors[key]
            shape, layout = seen.piece.shape, seen.layout()
            number = layouts.setdefault(layout, len(layouts))
            if (shape, number) not in sound:
                _check_tiling(key, shape, layout)
                sound.add((shape, number))
            tensors.append(Tensor(key, seen.piece.dtype, shape, number, seen.per_rank))
        requests = [self._requests[rank] for rank in range(self._world_size)]
        metrics = {name: value for r in reversed(requests) for name, value in r.metrics.items()}
        return Manifest(
            id=self._id,
            turn=self._turn,
            name=requests[0].name,
            step=requests[0].step,
            time=requests[0].time,
            world_size=self._world_size,
            metrics={name: to_metric(value) for name, value in metrics.items()},
            overwrite=requests[0].overwrite,
            warnings=self._warnings(),
            indexes=[self._digests[rank] for rank in range(self._world_size)],
            items={item: sorted(trees.values()) for item, trees in sorted(self._trees.items())},
            tensors=tensors,
            layouts=list(layouts),
            attachments=dict(sorted(self._attachments.items())),
        )

    def _check_request(self, index: Index) -> None:
        world_size = self._world_size or index.world_size
        if index.id != self._id or index.world_size != world_size or index.rank >= world_size:
            raise SaveError(f"the vote of rank {index.rank} belongs to another save")
        rank, first = next(iter(self._requests.items()), (index.rank, index.request))
        for name in ("step", "name", "overwrite"):
            theirs, ours = getattr(first, name), getattr(index.request, name)
            if theirs != ours:
                raise SaveError(
                    f"ranks disagree on the {name}: rank {rank} passed {theirs!r} and rank "
                    f"{index.rank} passed {ours!r}. Every rank must make the same calls to "
                    "save_async, in the same order. If one made a call too many, later saves will "
                    "fail too, until all make a new Client"
                )

    def _add_replicas(self, index: Index) -> None:
        for group, division in index.divisions.items():
            if self._divisions.setdefault(group, division) != division:
                raise SaveError(_UNEQUAL_REPLICAS)
            self._dividers[group] += 1
        for sample in index.samples:
            for piece, sums in sample.pieces_with_sums():
                if self._samples.setdefault((piece.key, piece.offset), sums) != sums:
                    self._diverged.add(piece.key)

    def _warnings(self) -> list[str]:
        warnings = []
        if self._diverged:
            warnings.append(
                f"{min(map(dotted, self._diverged))} should be equal on its replicas but is not, "
                "and the checkpoint mixes their versions. If ranks are meant to differ, wrap the "
                "item in PerRank."
            )
        repeated = {k: t.repeated_bytes for k, t in self._tensors.items() if not t.per_rank}
        if sum(repeated.values()) > _WASTE_BYTES:
            largest = max(repeated, key=lambda key: (repeated[key], repr(key)))
            warnings.append(
                f"Several ranks wrote equal copies of large tensors, such as {dotted(largest)}. "
                "Wrap the item in Replicated, and they will share the writing of one copy."
            )
        return warnings


_UNEQUAL_REPLICAS = (
    "ranks that replicate state hold different lists of tensors. Replicas must agree on names, "
    "shapes and dtypes; wrap state that differs in PerRank"
)


def _check_tiling(key: Key, shape: Shape, layout: Layout) -> None:
    if fault := tiling_fault(shape, [Box(offset, size) for _, offset, size in layout]):
        raise SaveError(
            f"the pieces of {dotted(key)} do not make one tensor of shape {shape}: {fault}. Every "
            "rank that holds a shard must save, and different tensors need different names"
        )

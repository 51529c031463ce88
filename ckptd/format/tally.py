"""The commit decision: votes go in one at a time, and a manifest or a reason to abort comes out."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

from ckptd.errors import SaveError
from ckptd.format.assembly import Holder, assemble
from ckptd.format.ballot import Ballot, Group, Listing
from ckptd.format.geometry import Box, Shape, tiling_fault
from ckptd.format.index import Attachment, Division, Request
from ckptd.format.manifest import Layout, Manifest, Tensor, to_metric
from ckptd.format.names import Key, SaveId, dotted
from ckptd.memo import Memo

# Equal copies beyond this are worth telling the user about.
_WASTE_BYTES = 64 << 20


class Tally:
    """Raises SaveError as soon as the votes cannot make a sound checkpoint.

    The manifest does not depend on the order of the votes, so any daemon may write it.
    """

    def __init__(self, save_id: SaveId, memo: Memo | None = None) -> None:
        self._id = save_id
        self._memo = memo or Memo()
        self._world_size = self._turn = 0
        self._requests: dict[int, Request] = {}
        self._digests: dict[int, str] = {}
        self._trees: defaultdict[str, dict[str, int]] = defaultdict(dict)
        # By the digest of a listing, its keys and the groups of each rank that has it.
        # Those of the last save are known already.
        self._last_listings: dict[str, Listing] = self._memo.get("listings", None, dict)
        self.listings = dict(self._last_listings)
        self._groups: defaultdict[str, list[tuple[int, list[Group]]]] = defaultdict(list)
        self._divisions: dict[str, Division] = {}
        self._dividers: Counter[str] = Counter()
        self._samples: dict[tuple[str, Shape], bytes] = {}
        self._diverged: set[str] = set()
        self._attachments: dict[str, Attachment] = {}

    @property
    def complete(self) -> bool:
        return 0 < len(self._digests) == self._world_size

    def add(self, ballot: Ballot, index_digest: str) -> None:
        """Its listing must be among `listings` by the time of `manifest`."""
        self._check_request(ballot)
        self._world_size, rank = ballot.world_size, ballot.rank
        if rank == 0:
            self._turn = ballot.turn
        self._requests[rank] = ballot.request
        self._digests[rank] = index_digest
        for item, variant in ballot.trees.items():
            variants = self._trees[item]
            variants[variant] = min(rank, variants.get(variant, rank))
        for path, attachment in ballot.attachments.items():
            if self._attachments.setdefault(path, attachment) != attachment:
                raise SaveError(
                    f"ranks passed different contents for the file {path!r}. Pass it on one "
                    "rank, or give each rank's file its own name"
                )
        self._add_replicas(ballot)
        self._groups[ballot.listing].append((rank, ballot.groups))

    def manifest(self) -> Manifest:
        if any(self._dividers[group] != d.members for group, d in self._divisions.items()):
            raise SaveError(_UNEQUAL_REPLICAS)
        if not (self._trees or self._attachments):
            raise SaveError("the state was empty on every rank")
        layouts: dict[Layout, int] = {}
        sound: set[tuple[Shape, int]] = set()
        tensors: list[Tensor] = []
        repeated: dict[Key, int] = {}
        self._last_listings.clear()
        self._last_listings.update({name: self.listings[name] for name in self._groups})
        for place, (keys, holders) in enumerate(self._alike()):
            dtype, shape, layout, per_rank, repeated_bytes = assemble(keys, holders)
            number = layouts.setdefault(layout, len(layouts))
            if (shape, number) not in sound:
                _check_tiling(keys[0], shape, layout)
                sound.add((shape, number))
            traits = keys, dtype, shape, number, per_rank
            tensors += self._memo.get(("tensors", place), traits, partial(_tensors, *traits))
            if repeated_bytes:
                repeated |= {k: repeated_bytes for n, k in enumerate(keys) if n not in per_rank}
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
            warnings=self._warnings(repeated),
            indexes=[self._digests[rank] for rank in range(self._world_size)],
            items={item: sorted(trees.values()) for item, trees in sorted(self._trees.items())},
            tensors=tensors,
            layouts=list(layouts),
            attachments=dict(sorted(self._attachments.items())),
        )

    def _alike(self) -> Iterator[tuple[list[Key], list[Holder]]]:
        """The tensors, in sets that are in one group on every rank, with those ranks."""
        listings = {name: self.listings[name] for name in sorted(self._groups)}
        for keys, homes in self._memo.get("sets", list(listings), lambda: _sets(listings)):
            holders = [
                Holder(rank, groups[number], positions)
                for listing, number, positions in homes
                for rank, groups in self._groups[listing]
            ]
            yield keys, sorted(holders, key=itemgetter(0))

    def _check_request(self, ballot: Ballot) -> None:
        world_size = self._world_size or ballot.world_size
        if ballot.id != self._id or ballot.world_size != world_size or ballot.rank >= world_size:
            raise SaveError(f"the vote of rank {ballot.rank} belongs to another save")
        rank, first = next(iter(self._requests.items()), (ballot.rank, ballot.request))
        for name in ("step", "name", "overwrite"):
            theirs, ours = getattr(first, name), getattr(ballot.request, name)
            if theirs != ours:
                raise SaveError(
                    f"ranks disagree on the {name}: rank {rank} passed {theirs!r} and rank "
                    f"{ballot.rank} passed {ours!r}. Every rank must make the same calls to "
                    "save_async, in the same order. If one made a call too many, later saves will "
                    "fail too, until all make a new Client"
                )

    def _add_replicas(self, ballot: Ballot) -> None:
        for group, division in ballot.divisions.items():
            if self._divisions.setdefault(group, division) != division:
                raise SaveError(_UNEQUAL_REPLICAS)
            self._dividers[group] += 1
        for key, offset, sums in ballot.samples:
            if self._samples.setdefault((key, offset), sums) != sums:
                self._diverged.add(key)

    def _warnings(self, repeated: dict[Key, int]) -> list[str]:
        warnings = []
        if self._diverged:
            warnings.append(
                f"{min(self._diverged)} should be equal on its replicas but is not, "
                "and the checkpoint mixes their versions. If ranks are meant to differ, wrap the "
                "item in PerRank."
            )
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


def _sets(listings: dict[str, Listing]) -> list[tuple[list[Key], list[tuple[str, int, list[int]]]]]:
    """For each set of keys: every listing that has them, their group there, and their positions."""
    places: defaultdict[Key, list[tuple[str, int, int]]] = defaultdict(list)
    for name, listing in listings.items():
        for number, keys in enumerate(listing):
            for position, key in enumerate(keys):
                places[key].append((name, number, position))
    sets: defaultdict[tuple[tuple[str, int], ...], list[Key]] = defaultdict(list)
    for key, found in places.items():
        sets[tuple([place[:2] for place in found])].append(key)
    return [
        (keys, [(*home, [places[key][n][2] for key in keys]) for n, home in enumerate(homes)])
        for homes, keys in sets.items()
    ]


def _tensors(
    keys: list[Key], dtype: str, shape: Shape, layout: int, per_rank: set[int]
) -> list[Tensor]:
    return [Tensor(key, dtype, shape, layout, n in per_rank) for n, key in enumerate(keys)]


def _check_tiling(key: Key, shape: Shape, layout: Layout) -> None:
    if fault := tiling_fault(shape, [Box(offset, size) for _, offset, size in layout]):
        raise SaveError(
            f"the pieces of {dotted(key)} do not make one tensor of shape {shape}: {fault}. Every "
            "rank that holds a shard must save, and different tensors need different names"
        )

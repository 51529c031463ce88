"""The commit and the planning of a load at thousands of ranks, from synthetic votes.

python benchmarks/scale.py --latency-ms 0 10

The code under test is the real code, on real files. Each storage operation also sleeps for the
latency, as a request to a remote store would.
"""

import argparse
import json
import math
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner, metadata, planner

from ckptd.catalog.commit import SaveFolder
from ckptd.catalog.listing import find
from ckptd.catalog.reader import Reader
from ckptd.catalog.runs import claim_run
from ckptd.catalog.watch import Published, Watch
from ckptd.format import tree
from ckptd.format.ballot import encode_vote, summarize
from ckptd.format.checksums import BLOCK_BYTES, SUM_BYTES, block_count
from ckptd.format.index import Index, Piece, Request, Shard
from ckptd.format.names import SaveId, index_path, shard_path
from ckptd.format.retention import Policy
from ckptd.storage import PosixStorage
from ckptd_client import Sharded
from ckptd_client.loading.fill import plan_runs
from ckptd_client.loading.match import Matcher
from ckptd_client.loading.saved import Root
from ckptd_client.loading.targets import Targets
from ckptd_client.state.collector import collector_paused
from measure import in_ms, machine, peak_resident_bytes, print_table

SAVE = SaveId(1, 0)
WIDTH = 8192
# Twelve shapes, as a transformer with experts has, all sharded by rows.
SHAPES = [(WIDTH * n,) for n in (1, 2)] + [
    (WIDTH * n, 16 * m) for n in (1, 2, 3, 4, 5) for m in (1, 2)
]
TENSORS = dict(zip((f"layers.{n // 12}.block.weight_{n % 12}" for n in range(1000)), cycle(SHAPES)))
OPERATIONS = ("names", "read", "read_tail", "put", "create", "move", "sync", "remove_tree")


class Remote(PosixStorage):
    """Counts operations and makes them slow. A listing takes one for each 1,000 names."""

    def __init__(self, root: Path, latency: float) -> None:
        super().__init__(root)
        self.counts: Counter[str] = Counter()
        for name in OPERATIONS:
            setattr(self, name, self._slowed(name, getattr(self, name), latency))

    def _slowed(self, name: str, operation: Any, latency: float) -> Any:
        def slow(*args: Any, **options: Any) -> Any:
            result = operation(*args, **options)
            requests = max(math.ceil(len(result) / 1000), 1) if name == "names" else 1
            self.counts[name] += requests
            if latency:
                time.sleep(latency * requests)
            return result

        return slow


def box_of(shape: tuple[int, ...], rank: int, ranks: int) -> tuple[tuple[int, ...], ...]:
    rows = shape[0] // ranks
    return (rank * rows, *[0] * (len(shape) - 1)), (rows, *shape[1:])


def write_votes(root: Path, ranks: int, some: range) -> None:
    draft = root / SaveFolder(PosixStorage(root), SAVE).draft
    weights = tree.encode_tree([tree.DICT, list(TENSORS), [[tree.TENSOR]] * len(TENSORS)])
    for rank in some:
        boxes = {shape: box_of(shape, rank, ranks) for shape in SHAPES}
        pieces, at, blocks = [], 4096, 1
        for name, shape in TENSORS.items():
            pieces.append(Piece(("model", name), "float32", shape, "shard", *boxes[shape], at))
            at += (nbytes := 4 * math.prod(boxes[shape][1]))
            blocks += block_count(nbytes, BLOCK_BYTES)
        sums = os.urandom(blocks * SUM_BYTES)
        shard = Shard(shard_path("model", rank, 0), at, 4096, BLOCK_BYTES, pieces, sums)
        items = {"model": weights, "rng": tree.encode_tree([tree.LIST, [os.urandom(5000)]])}
        request = Request(1, "step", False, {}, 0.0)
        index = Index(SAVE, 1, rank, ranks, request, items, [shard], [], {}, {})
        (draft / index_path(rank)).write_bytes(encode_vote(index, summarize(index)[0]))


def commit(root: Path, ranks: int, latency: float) -> tuple[float, int, int, int]:
    """The worst case: no vote is seen before the last. Returns the seconds, the extra memory, and
    the operations of the leader and of one poll by a follower.
    """
    storage = Remote(root, latency)
    follower = Watch(SaveFolder(storage, SAVE), ranks, Policy())
    assert follower.poll() is None
    of_follower, storage.counts = storage.counts.total(), Counter()
    peak_resident_bytes()
    before, start = peak_resident_bytes(), time.perf_counter()
    ending = Watch(SaveFolder(storage, SAVE), ranks, Policy(), leads=True).poll()
    seconds = time.perf_counter() - start
    assert isinstance(ending, Published), ending
    return seconds, peak_resident_bytes() - before, storage.counts.total(), of_follower


def undo_commit(root: Path) -> None:
    (root / ".ckptd" / "outcomes" / str(SAVE)).unlink()
    (root / "step" / "manifest.json").unlink()
    (draft := root / SaveFolder(PosixStorage(root), SAVE).draft).parent.mkdir()
    (root / "step").rename(draft)


@collector_paused()
def plan_load(root: Path, ranks: int, saved_by: int) -> float:
    """For a rank in the middle of a world of `ranks`, up to the list of reads to make."""
    boxes = {name: box_of(shape, ranks // 2, ranks) for name, shape in TENSORS.items()}
    model = {n: Sharded(TENSORS[n], [(at, torch.empty(size))]) for n, (at, size) in boxes.items()}
    start = time.perf_counter()
    targets = Targets(reader := Reader(find(PosixStorage(root))))
    saved = Root(reader, ranks // 2 if ranks == saved_by else None)
    Matcher(targets, None, ranks == saved_by).match_state({"model": model}, saved)
    assert plan_runs(targets.fills, has_neighbours=True)
    assert not targets.findings
    return time.perf_counter() - start


def plan_with_dcp(ranks: int) -> tuple[float, int]:
    """The coordinator's global planning alone, without gathering the plans or writing metadata."""
    properties = metadata.TensorProperties(torch.float32)

    def item(name: str, rank: int) -> planner.WriteItem:
        offset, size = map(torch.Size, box_of(TENSORS[name], rank, ranks))
        chunk = metadata.ChunkStorageMetadata(offset, size)
        data = planner.TensorWriteData(chunk, properties, torch.Size(TENSORS[name]))
        return planner.WriteItem(
            metadata.MetadataIndex(name, offset), planner.WriteItemType.SHARD, None, data
        )

    peak_resident_bytes()
    before = peak_resident_bytes()
    plans = [planner.SavePlan([item(n, r) for n in TENSORS], planner_data={}) for r in range(ranks)]
    start = time.perf_counter()
    default_planner.DefaultSavePlanner().create_global_plan(plans)
    return time.perf_counter() - start, peak_resident_bytes() - before


def apart(work: Any, *arguments: Any) -> Any:
    """In a process of its own, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024, 4096])
    parser.add_argument("--latency-ms", type=float, nargs="+", default=[0, 10])
    parser.add_argument("--dcp-ranks", type=int, default=1024, help="the most to try DCP with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    rows = []
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory(dir=arguments.dir.absolute()) as folder:
            claim_run(storage := PosixStorage(root := Path(folder)))
            SaveFolder(storage, SAVE).begin(0, 600.0)
            with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as writers:
                batches = [range(first, ranks, 8) for first in range(8)]
                list(writers.map(partial(write_votes, root, ranks), batches))
            os.sync()
            times = []
            for latency in arguments.latency_ms:
                readings = []
                for _ in range(arguments.rounds):
                    if (root / "step").exists():
                        undo_commit(root)
                    readings.append(apart(commit, root, ranks, latency / 1000))
                times.append(in_ms([seconds for seconds, *_ in readings]))
            _, memory, of_leader, of_follower = max(readings)
            manifest = (root / "step" / "manifest.json").stat().st_size
            plans = [
                in_ms([apart(plan_load, root, world, ranks) for _ in range(arguments.rounds)])
                for world in (ranks, ranks // 2)
            ]
        stock = apart(plan_with_dcp, ranks) if ranks <= arguments.dcp_ranks else None
        sizes = [f"{memory / 1e6:.0f}", f"{manifest / 1e6:.2f}", str(of_leader), str(of_follower)]
        rows.append(
            [
                str(ranks),
                *times,
                *sizes,
                *plans,
                f"{stock[0]:.1f} s, {stock[1] / 1e6:.0f} MB" if stock else "",
            ]
        )
    print(json.dumps(machine(torch.device("cpu"))))
    print_table(
        [
            *("Ranks", *(f"Commit at {ms:g} ms, ms" for ms in arguments.latency_ms)),
            *("Leader, MB", "Manifest, MB", "Leader's operations", "A follower's poll"),
            *("Load plan, ms", "On half the ranks, ms", "DCP's global plan"),
        ],
        rows,
    )


if __name__ == "__main__":
    main()

"""What all the ranks on a node share: threads, jobs, kept memory, and a watcher for each save."""

import asyncio
import time
from dataclasses import dataclass
from weakref import WeakValueDictionary

from ckptd.catalog.commit import SaveFolder
from ckptd.daemon.job import Job
from ckptd.daemon.keeper import Keeper
from ckptd.daemon.watcher import Watcher
from ckptd.daemon.workers import Workers
from ckptd.protocol import Hello
from ckptd.storage import Place, PosixStorage


@dataclass
class Totals:
    """Each rank's share of a save counts once."""

    committed: int = 0
    failed: int = 0
    seconds: float = 0.0
    nbytes: int = 0
    last_commit: float = 0.0

    def add_commit(self, job: Job) -> None:
        self.committed += 1
        self.seconds += time.monotonic() - job.start
        self.nbytes += sum(shard.size for shard in job.files().values())
        self.last_commit = time.time()


class Node:
    def __init__(
        self, storage_type: type[PosixStorage], keep_seconds: float, workers: Workers
    ) -> None:
        self.storage_type = storage_type
        self.keeper = Keeper(keep_seconds)
        self.totals = Totals()
        self.workers = workers
        self.jobs: set[Job] = set()
        self._watchers: WeakValueDictionary[tuple[str, int], Watcher] = WeakValueDictionary()

    def watcher(self, save: SaveFolder, hello: Hello) -> Watcher:
        watcher = self._watchers.setdefault((hello.token, save.id.counter), Watcher(save, hello))
        watcher.rank = min(watcher.rank, hello.rank)
        return watcher

    async def finish_writing(self, root: Place) -> None:
        """Wait until every job now open under `root` has voted or failed."""
        jobs = [job for job in self.jobs if job.save.storage.root == root]
        await asyncio.gather(*(job.closed.wait() for job in jobs))

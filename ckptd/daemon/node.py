"""What all the ranks on a node share: threads, jobs, and one watcher for each save."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary

from ckptd.catalog.commit import SaveFolder
from ckptd.daemon.job import Job, Workers
from ckptd.daemon.watcher import Watcher
from ckptd.protocol import Hello
from ckptd.storage import Storage

_WRITE_THREADS = 8
_HASH_THREADS = 4


class Node:
    def __init__(self, storage_type: type[Storage]) -> None:
        self.storage_type = storage_type
        self.workers = Workers(
            ThreadPoolExecutor(_WRITE_THREADS), ThreadPoolExecutor(_HASH_THREADS)
        )
        self.jobs: set[Job] = set()
        self._watchers: WeakValueDictionary[tuple[str, int], Watcher] = WeakValueDictionary()

    def watcher(self, save: SaveFolder, hello: Hello) -> Watcher:
        watcher = self._watchers.setdefault((hello.token, save.id.counter), Watcher(save, hello))
        if hello.rank == 0:
            watcher.lead()
        return watcher

    async def finish_writing(self, root: Path) -> None:
        """Wait until every job now open under `root` has voted or failed."""
        jobs = [job for job in self.jobs if job.save.storage.root == root]
        await asyncio.gather(*(job.closed.wait() for job in jobs))

"""Clients for the checks to save with, and how much they may save."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch

from ckptd.host import snapshot_budget
from ckptd_cli.doctor.root import WorkFolder
from ckptd_cli.doctor.watchdog import Watchdog
from ckptd_cli.doctor.world import World
from ckptd_client import CheckpointError, Client, Save

_DEFAULT_BYTES = {"cuda": 10**9, "cpu": 256 * 10**6}
# A check holds up to three copies of its state in memory, and two on disk. A live job may be
# using both, so the rest is left alone.
_MEMORY_DIVISOR, _DISK_DIVISOR = 5, 8


@dataclass
class Clients:
    world: World
    watchdog: Watchdog
    folder: WorkFolder
    socket: Path | None
    timeout: float
    size: int | None
    # No name is used twice, since a daemon remembers what it has seen under a root.
    _numbers: defaultdict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(count))

    @contextmanager
    def open(
        self,
        name: str,
        *,
        distributed: bool = True,
        overlap: bool = False,
        max_device_bytes: int | None = None,
    ) -> Iterator[Client]:
        """Open a Client on a new root in the work folder, and remove that root after a success."""
        name = f"{name}-{next(self._numbers[name])}"
        client = Client(
            self.folder.storage.root / name,
            group=self.world.group,
            distributed=distributed,
            overlap=overlap,
            max_device_bytes=max_device_bytes,
            socket=self.socket,
            timeout=self.timeout,
        )
        try:
            yield client
        except BaseException:
            # Leaving `with Client` on an exception would have the daemon keep the memory.
            with suppress(CheckpointError):
                client.close()
            raise
        client.ranks.each(client.close)
        if client.ranks.rank == 0:
            self.folder.storage.remove_tree(name)

    def wait(self, save: Save) -> None:
        """Wait for the commit, for as long as the disk makes progress."""
        save.staged.result()
        with self.watchdog.suspended():
            save.result()

    def state_bytes(self, device: torch.device) -> int:
        """Return the size asked for, or less if host memory, device memory or the disk is short."""
        ranks_on_node = len(self.world.neighbours)
        limits = [self.size or _DEFAULT_BYTES[device.type]]
        limits.append(snapshot_budget(ranks_on_node) // _MEMORY_DIVISOR)
        if (free := self.folder.free_bytes()) is not None:
            limits.append(free // self.world.size // _DISK_DIVISOR)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            sharers = -(-ranks_on_node // torch.cuda.device_count())
            limits.append(torch.cuda.mem_get_info(device)[0] // sharers // _MEMORY_DIVISOR)
        return min(limits)

"""ckptd as the benchmarks drive it."""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch.distributed as dist

from ckptd_client import Client, load
from system import System
from workload import Training


class Ckptd(System):
    kind = "ckptd"
    queues = True

    def __init__(self, training: Training, root: Path, **options: Any) -> None:
        super().__init__(training, root)
        self.overlaps = options.get("overlap", False)
        # Started here, rather than by the client, so that its CPU time and memory are counted.
        self._sockets = TemporaryDirectory()
        self._daemon = None
        addresses: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(addresses, f"{self._sockets.name}/ckptd.sock")
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        address = self.address = addresses[dist.get_rank() - local_rank]
        if local_rank == 0:
            command = [sys.executable, "-m", "ckptd", "--socket", address]
            self._daemon = subprocess.Popen(
                command, stderr=None if self.on_gpu else subprocess.DEVNULL, start_new_session=True
            )
        # The default is half of what is available, which the other systems would cut into.
        budget = psutil.virtual_memory().total // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.client = Client(root, socket=address, max_host_bytes=budget, **options)

    def save(self, folder: Path) -> Future[Any]:
        return self.client.save_async(int(folder.name), self.training.state, name=folder.name)

    def prepare(self) -> None:
        self.client.prepare(self.training.state)

    def begin_loading(self) -> None:
        self.client.close()

    def load(self, folder: Path, training: Training) -> None:
        load(folder, training.state)

    @contextmanager
    def guard(self) -> Iterator[None]:
        self.client.fence()  # A real optimizer's step does this by itself.
        yield

    def close(self) -> None:
        self.client.close()
        dist.barrier()
        if self._daemon:
            self._daemon.kill()  # All is durable, and an integration may still be connected.
            self._daemon.wait()
        self._sockets.cleanup()

"""What the benchmarks ask of a checkpointer, and the two that show the hardware's limits."""

import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from measure import over_ranks, touched
from workload import Training


class System:
    """Each save is durable once its future resolves, or once the call returns if it has none."""

    kind = "peer"
    # Whether its copy runs behind forward and backward.
    overlaps = False
    reshards = True
    # Whether a save may begin before the last has ended.
    queues = False

    def __init__(self, training: Training, root: Path) -> None:
        self.training = training
        self.root = root
        self.on_gpu = training.device.type == "cuda"

    def save(self, folder: Path) -> Future[Any] | None:
        """`folder` is in the root, and is named by a number."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Allocate all that a save needs, so that the next is like any later one."""
        TimedSave(self, self.root / "0").wait()
        over_ranks(0)
        self.remove_saves(self.root / "0")

    def remove_saves(self, last: Path) -> None:
        """Delete every save. Call it on all ranks, once all are durable."""
        if dist.get_rank() == 0:
            # ckptd keeps its last, as in real use, since it looks there for files to reuse.
            for old in self.root.glob("[0-9]*"):
                if old != last or self.kind != "ckptd":
                    shutil.rmtree(old)
            os.sync()

    def begin_loading(self) -> None:
        """Let go of what only saves need, and do what need not be timed."""

    def load(self, folder: Path, training: Training) -> None:
        raise NotImplementedError

    def guard(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def close(self) -> None:
        pass


class TimedSave:
    """Begins a save, and notes when its call returns and when it is durable."""

    def __init__(self, system: System, folder: Path) -> None:
        self.start = time.perf_counter()
        self.future: Future[Any] | None = system.save(folder)
        self.returned = time.perf_counter()
        self.end = None if self.future else self.returned
        if self.future:
            self.future.add_done_callback(lambda _: setattr(self, "end", time.perf_counter()))

    def wait(self) -> None:
        if self.future:
            self.future.result()


class BareCopy(System):
    """The least that a snapshot in host memory costs, if training waits for it."""

    kind = "limit"

    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._sources = training.own_tensors()
        self._targets = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=self.on_gpu) for t in self._sources
        ]

    def save(self, folder: Path) -> None:
        torch._foreach_copy_(self._targets, self._sources, non_blocking=True)
        if self.on_gpu:
            torch.cuda.synchronize()


class BareDisk(System):
    """The least that the disk needs: as many bytes, moved directly, with no copy or check."""

    kind = "limit"
    _FILES = 4
    _CHUNK = 8 << 20

    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._length = training.nbytes // dist.get_world_size() // self._FILES // 4096 * 4096
        self._memory = memoryview(touched(self._length * self._FILES))
        torch.frombuffer(self._memory, dtype=torch.int64).copy_(torch.randint(2**62, ()))
        self._threads = ThreadPoolExecutor(self._FILES + 1)

    def save(self, folder: Path) -> Future[Any]:
        folder.mkdir(parents=True, exist_ok=True)
        writes = self._threads.map(partial(self._write, folder), range(self._FILES))
        return self._threads.submit(list, writes)

    def begin_loading(self) -> None:
        self._memory = memoryview(touched(self._CHUNK * self._FILES))

    def load(self, folder: Path, training: Training) -> None:
        list(self._threads.map(partial(self._read, folder), range(self._FILES)))

    def _write(self, folder: Path, file: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
        fd = os.open(folder / f"{dist.get_rank()}-{file}", flags, 0o644)
        os.ftruncate(fd, self._length)
        data = self._memory[file * self._length :][: self._length]
        for at in range(0, self._length, 4 * self._CHUNK):
            os.pwrite(fd, data[at : at + 4 * self._CHUNK], at)
        os.fsync(fd)
        os.close(fd)

    def _read(self, folder: Path, file: int) -> None:
        fd = os.open(folder / f"{dist.get_rank()}-{file}", os.O_RDONLY | os.O_DIRECT)
        buffer = self._memory[file * self._CHUNK :][: self._CHUNK]
        for at in range(0, self._length, self._CHUNK):
            os.preadv(fd, [buffer], at)
        os.close(fd)

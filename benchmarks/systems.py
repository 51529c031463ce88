"""The checkpointers under test, each at its best and each durable when its future resolves."""

import mmap
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckptd_client import Client
from ckptd_client.integrations.dcp import Writer
from workload import Training


class System:
    """`save` writes to `root/NUMBER`, and returns None if it finished within the call."""

    kind = "peer"

    def __init__(self, training: Training, root: Path) -> None:
        self.training = training
        self.root = root
        self.on_gpu = training.device.type == "cuda"

    def save(self, number: int) -> Future[Any] | None:
        raise NotImplementedError

    def guard(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def close(self) -> None:
        pass


class Ckptd(System):
    kind = "ckptd"

    def __init__(self, training: Training, root: Path, **options: Any) -> None:
        super().__init__(training, root)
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
                command, stderr=subprocess.DEVNULL, start_new_session=True
            )
        self.client = Client(root, socket=address, **options)

    def save(self, number: int) -> Future[Any]:
        return self.client.save_async(number, self.training.state, name=str(number))

    def close(self) -> None:
        self.client.close()
        dist.barrier()
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
        self._sockets.cleanup()


class CkptdAsDcp(Ckptd):
    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._writer = Writer({"socket": self.address})

    def save(self, number: int) -> Future[Any]:
        """All of `integrations.dcp.async_save` but its checks, with the daemon that is measured."""
        return self._writer.save(self.training.state, self.root.absolute() / str(number), number)

    def close(self) -> None:
        self._writer.destinations.close()
        super().close()


class TorchSave(System):
    def save(self, number: int) -> None:
        if self.training.is_sharded or dist.get_rank() == 0:
            (self.root / str(number)).mkdir(parents=True, exist_ok=True)
            with open(self.root / str(number) / f"{dist.get_rank()}.pt", "wb") as file:
                torch.save(self.training.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())


class DcpDefault(System):
    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        # Its background collectives must not interleave with training's.
        self.group = dist.new_group(backend="gloo")

    def save(self, number: int) -> Any:
        return dcp.async_save(
            self.training.state_dict(),
            checkpoint_id=self.root / str(number),
            process_group=self.group,
        )


class DcpTuned(DcpDefault):
    def __init__(self, training: Training, root: Path, mode: str, overlap: bool) -> None:
        super().__init__(training, root)
        self._mode = AsyncCheckpointerType(mode)
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=self.on_gpu,
                use_shared_memory=mode == "process",
                use_async_staging=overlap,
                use_non_blocking_copy=self.on_gpu,
            )
        )
        # torch 2.11 closes this after every save, which breaks the second. Later ones keep it.
        self._stager._state_dict_stager.close = lambda: None
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self._staged: Future[None] | None = None

    def save(self, number: int) -> Any:
        writer = dcp.FileSystemWriter(
            self.root / str(number),
            thread_count=int(os.environ.get("DCP_THREADS", "2")),
            sync_files=True,
            per_thread_copy_ahead=0,
        )
        response: Any = dcp.async_save(
            self.training.state_dict(),
            storage_writer=writer,
            planner=self._planner,
            process_group=self.group,
            async_checkpointer_type=self._mode,
            async_stager=self._stager,
        )
        self._staged = getattr(response, "staging_completion", None)
        return getattr(response, "upload_completion", response)

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._staged:
            self._staged.result()
        yield

    def close(self) -> None:
        self._stager.close()


class TorchCheckpointing(System):
    def __init__(self, training: Training, root: Path, overlap: bool) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.config import AsyncCheckpointSaverConfig

        from durable_storage import DurableStorageConfig

        super().__init__(training, root)
        self._overlap = overlap
        # Its direct I/O fails on ext4.
        storage = DurableStorageConfig(use_direct_io=False)
        config = CheckpointManager.Config(save=AsyncCheckpointSaverConfig(), storage_config=storage)
        self._manager = config.build()

    def save(self, number: int) -> Any:
        # It writes all that each rank passes, so replicas pass a share each.
        is_replicated = dist.get_world_size() > 1 and not self.training.is_sharded
        state = self.training.state_dict()
        if is_replicated:
            share = slice(dist.get_rank(), None, dist.get_world_size())
            state["model"] = dict(list(state["model"].items())[share])
            state["optimizer"]["state"] = dict(list(state["optimizer"]["state"].items())[share])
        written = self._manager.save(str(self.root / str(number)), state)
        if not self._overlap:
            with self._manager.lock():
                pass
        return written

    def guard(self) -> AbstractContextManager[Any]:
        return self._manager.lock()

    def close(self) -> None:
        self._manager.close()


class BareCopy(System):
    """The least that a snapshot in host memory costs, if training waits for it."""

    kind = "limit"

    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._sources = training.own_tensors()
        self._targets = [
            torch.empty(t.shape, dtype=t.dtype, pin_memory=self.on_gpu) for t in self._sources
        ]

    def save(self, number: int) -> None:
        torch._foreach_copy_(self._targets, self._sources, non_blocking=True)
        if self.on_gpu:
            torch.cuda.synchronize()


class BareWrite(System):
    """The least that the disk needs: as many bytes, written directly and synced, with no copy."""

    kind = "limit"
    _FILES = 4
    _CHUNK = 32 << 20

    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._length = training.nbytes // dist.get_world_size() // self._FILES // 4096 * 4096
        self._memory = memoryview(mmap.mmap(-1, self._length * self._FILES))
        torch.frombuffer(self._memory, dtype=torch.int32).random_()
        self._threads = ThreadPoolExecutor(self._FILES + 1)

    def save(self, number: int) -> Future[Any]:
        (self.root / str(number)).mkdir(parents=True, exist_ok=True)
        writes = self._threads.map(partial(self._write, number), range(self._FILES))
        return self._threads.submit(list, writes)

    def _write(self, number: int, file: int) -> None:
        path = self.root / str(number) / f"{dist.get_rank()}-{file}"
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
        os.ftruncate(fd, self._length)
        data = self._memory[file * self._length :][: self._length]
        done = 0
        while done < len(data):
            done += os.pwrite(fd, data[done : done + self._CHUNK], done)
        os.fsync(fd)
        os.close(fd)


SYSTEMS: dict[str, Callable[[Training, Path], System]] = {
    "ckptd": Ckptd,
    "ckptd-overlap": partial(Ckptd, overlap=True),
    "ckptd-dcp-api": CkptdAsDcp,
    "ckptd-no-scratch": partial(Ckptd, max_device_bytes=0),
    "ckptd-no-scratch-overlap": partial(Ckptd, max_device_bytes=0, overlap=True),
    "torch.save": TorchSave,
    "dcp-default": DcpDefault,
    "dcp-thread": partial(DcpTuned, mode="thread", overlap=False),
    "dcp-thread-overlap": partial(DcpTuned, mode="thread", overlap=True),
    "dcp-process": partial(DcpTuned, mode="process", overlap=False),
    "dcp-process-overlap": partial(DcpTuned, mode="process", overlap=True),
    "torch_checkpointing": partial(TorchCheckpointing, overlap=False),
    "torch_checkpointing-overlap": partial(TorchCheckpointing, overlap=True),
    "bare-copy": BareCopy,
    "bare-write": BareWrite,
}


def default_systems(device_type: str) -> list[str]:
    return [name for name in SYSTEMS if device_type == "cuda" or "no-scratch" not in name]

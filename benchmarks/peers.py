"""The other checkpointers, each at its best, and each made as durable as ckptd.

They load in place and are spared `load_state_dict`, which ckptd runs.
"""

import os
import pickle
import resource
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from measure import over_ranks, sync_files
from system import System
from workload import State, Training, local, tensors_in


class Peer(System):
    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        # Those with a helper process share each tensor's memory by a descriptor of its own.
        # Passing those takes the GIL from a trainer that is launching kernels, and names do not.
        if self.on_gpu or 3 * training.count > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            torch.multiprocessing.set_sharing_strategy("file_system")

    def load(self, folder: Path, training: Training) -> None:
        state = training.state_dict(pickled=self._pickled)
        self.fill(folder, state)
        if "values" in state:
            training.state["values"] = pickle.loads(state["values"]["pickle"].numpy())

    def fill(self, folder: Path, state: State) -> None:
        raise NotImplementedError

    def begin_loading(self) -> None:
        self._pickled = self.training.state_dict().get("values")


class OneFile(Peer):
    """Blocks until a file is synced: rank 0's, or every rank's if the state is sharded."""

    reshards = False

    def save(self, folder: Path) -> None:
        if self.training.is_sharded or dist.get_rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            self.write(self.training.state_dict(), self._path(folder))
            sync_files(self._path(folder))

    def fill(self, folder: Path, state: State) -> None:
        targets = [getattr(t, "_local_tensor", t) for t in tensors_in(state)]
        with torch.no_grad():
            torch._foreach_copy_(targets, self.read(self._path(folder)))

    def write(self, state: State, path: Path) -> None:
        raise NotImplementedError

    def read(self, path: Path) -> list[torch.Tensor]:
        raise NotImplementedError

    def _path(self, folder: Path) -> Path:
        return folder / str(dist.get_rank() if self.training.is_sharded else 0)


class TorchSave(OneFile):
    def write(self, state: State, path: Path) -> None:
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(state, path)
        finally:
            torch.serialization.set_crc32_options(True)

    def read(self, path: Path) -> list[torch.Tensor]:
        saved = torch.load(path, mmap=True, map_location="cpu", weights_only=False)
        return [getattr(t, "_local_tensor", t) for t in tensors_in(saved)]


class Safetensors(OneFile):
    """The tensors alone, with none of the structure that a real checkpoint needs."""

    def write(self, state: State, path: Path) -> None:
        tensors = (local(t) if hasattr(t, "to_local") else t for t in tensors_in(state))
        safetensors.torch.save_file({str(n): t.contiguous() for n, t in enumerate(tensors)}, path)

    def read(self, path: Path) -> list[torch.Tensor]:
        saved = safetensors.torch.load_file(path)
        return [saved[str(n)] for n in range(len(saved))]


class Dcp(Peer):
    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        # Its background collectives must not interleave with training's.
        self.group = dist.new_group(backend="gloo")

    def save(self, folder: Path) -> Any:
        state = self.training.state_dict()
        return dcp.async_save(state, checkpoint_id=folder, process_group=self.group)

    def fill(self, folder: Path, state: State) -> None:
        dcp.load(state, checkpoint_id=folder, process_group=self.group)


class DcpSync(Dcp):
    def __init__(self, training: Training, root: Path) -> None:
        super().__init__(training, root)
        self._planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        self._syncs = True
        # On a GPU node, half of this rank's cores: the rest keep the trainer running.
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self._threads = int(os.environ.get("DCP_THREADS", max(cores // 2 if self.on_gpu else 0, 2)))

    def save(self, folder: Path) -> Any:
        dcp.save(self.training.state_dict(), **self._options(folder))

    def _options(self, folder: Path) -> dict[str, Any]:
        writer = dcp.FileSystemWriter(
            folder, sync_files=self._syncs, thread_count=self._threads, per_thread_copy_ahead=0
        )
        return {"storage_writer": writer, "planner": self._planner, "process_group": self.group}


def fits_in_shared_memory(training: Training) -> bool:
    """Whether /dev/shm, which is small in many containers, can hold what DCP stages."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    nbytes = training.nbytes * ranks // (dist.get_world_size() if training.is_sharded else 1)
    return not over_ranks(shutil.disk_usage("/dev/shm").free < 1.1 * nbytes)


@cache
def _pinned_buffers(training: Training) -> StateDictStager:
    """Return the buffers that all modes of DCP share on a GPU, since pinning them is slow."""
    # Scalars are pinned too, or each one's copy would block until all before it had ended.
    return StateDictStager(
        pin_memory=True, share_memory=fits_in_shared_memory(training), pin_memory_min_bytes=1
    )


class DcpTuned(DcpSync):
    """Its copies are complete when the call returns, or with `overlap` when `guard` is entered.

    They do not wait for the compute stream, which is safe only since each step ends in `item()`.
    """

    _prepared_modes: ClassVar[set[AsyncCheckpointerType]] = set()

    def __init__(self, training: Training, root: Path, mode: str, overlap: bool) -> None:
        super().__init__(training, root)
        self.overlaps = overlap
        self._mode = AsyncCheckpointerType(mode)
        self._stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=self.on_gpu,
                use_shared_memory=mode == "process",
                use_async_staging=overlap,
                use_non_blocking_copy=self.on_gpu,
            )
        )
        if self.on_gpu:
            self._stager._state_dict_stager = _pinned_buffers(training)
        # torch 2.11 closes this after every save, which breaks the second. Later ones keep it.
        self._stager._state_dict_stager.close = lambda: None
        self._staged: Future[None] | None = None

    def prepare(self) -> None:
        """Pin the buffers, start any helper process and cache the plan, by a save with no fsync."""
        if self._mode not in self._prepared_modes:
            self._prepared_modes.add(self._mode)
            self._syncs = False
            super().prepare()
            self._syncs = True

    def save(self, folder: Path) -> Any:
        response: Any = dcp.async_save(
            self.training.state_dict(),
            async_checkpointer_type=self._mode,
            async_stager=self._stager,
            **self._options(folder),
        )
        self._staged = getattr(response, "staging_completion", None)
        return getattr(response, "upload_completion", response)

    @contextmanager
    def guard(self) -> Iterator[None]:
        if self._staged:
            self._staged.result()
        yield

    def close(self) -> None:
        if not self.on_gpu:
            del self._stager._state_dict_stager.close
        self._stager.close()


class TorchCheckpointing(Peer):
    def __init__(self, training: Training, root: Path, overlap: bool = False) -> None:
        from torch_checkpointing import CheckpointManager

        from durable_storage import DurableStorageConfig

        super().__init__(training, root)
        self.overlaps = overlap
        storage = DurableStorageConfig(use_direct_io=False)  # That fails on ext4.
        self._config = CheckpointManager.Config(storage_config=storage)
        self._manager = self._config.build()

    def save(self, folder: Path) -> Any:
        state = self.training.state_dict()
        # It writes all that each rank passes, so replicas pass a share each.
        if self.training.is_replicated:
            share = slice(dist.get_rank(), None, dist.get_world_size())
            moments = dict(list(state["optimizer"]["state"].items())[share])
            state["model"] = dict(list(state["model"].items())[share])
            state["optimizer"] = state["optimizer"] | {"state": moments}
        written = self._manager.save(str(folder), state)
        if not self.overlaps:
            with self._manager.lock():
                pass
        return written

    def fill(self, folder: Path, state: State) -> None:
        self._manager.load(folder, into=state)

    def begin_loading(self) -> None:
        super().begin_loading()
        self._manager.close()
        self._manager = self._config.build()

    def guard(self) -> AbstractContextManager[Any]:
        return self._manager.lock()

    def close(self) -> None:
        self._manager.close()


class TorchSnapshot(Peer):
    def __init__(self, training: Training, root: Path) -> None:
        import torchsnapshot

        super().__init__(training, root)
        self._library = torchsnapshot
        self._thread = ThreadPoolExecutor(1)

    def save(self, folder: Path) -> Future[Any]:
        pending = self._library.Snapshot.async_take(
            str(folder),
            self._stateful(self.training.state_dict()),
            replicated=["**"] if self.training.is_replicated else None,
        )
        return self._thread.submit(lambda: (pending.wait(), sync_files(folder)))

    def fill(self, folder: Path, state: State) -> None:
        self._library.Snapshot(str(folder)).restore(self._stateful(state))

    def _stateful(self, state: State) -> State:
        return {name: self._library.StateDict(item) for name, item in state.items()}

"""The integrations that can be driven from a plain loop, beside what they replace."""

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from ckptd_client.integrations import dcp
from ours import Ckptd
from system import System
from workload import Training


class _Integration(Ckptd):
    """It makes Clients of its own, which find the daemon that is measured by the environment."""

    prepare = System.prepare

    def save(self, folder: Path) -> Future[Any]:
        os.environ["CKPTD_SOCKET"] = self.address
        try:
            return self.save_through(folder)
        finally:
            del os.environ["CKPTD_SOCKET"]

    def save_through(self, folder: Path) -> Any:
        raise NotImplementedError


class AsDcp(_Integration):
    def save_through(self, folder: Path) -> Any:
        return dcp.async_save(self.training.state_dict(), checkpoint_id=folder)


class AsMegatron(_Integration):
    """Megatron's own saving needs a GPU, so it has no peer here."""

    def save_through(self, folder: Path) -> Any:
        from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
        from megatron.core.dist_checkpointing.mapping import ShardedTensor

        from ckptd_client.integrations import megatron

        names = map(str, range(self.training.count))

        def sharded(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return ShardedTensor.from_rank_offsets(next(names), value) if is_tensor else value

        state = dict_list_map_outplace(sharded, self.training.state_dict())
        return megatron.save(state, folder, async_sharded_save=True)


class AsTitan(_Integration):
    def __init__(self, training: Training, root: Path) -> None:
        from ckptd_client.integrations.torchtitan import CkptdCheckpointManager

        super().__init__(training, root)
        self._manager = _manager(CkptdCheckpointManager.Config, training, root)

    def save_through(self, folder: Path) -> Any:
        return _save_with(self._manager, folder)

    def close(self) -> None:
        self._manager.close()
        super().close()


class StockTitan(System):
    def __init__(self, training: Training, root: Path) -> None:
        from torchtitan.components.checkpointer import CheckpointManager

        super().__init__(training, root)
        self._manager = _manager(CheckpointManager.Config, training, root)

    def save(self, folder: Path) -> Any:
        return _save_with(self._manager, folder)

    def close(self) -> None:
        self._manager.close()


def _manager(config: Any, training: Training, root: Path) -> Any:
    optimizer = training.state["optimizer"]
    return config(interval=1, keep_latest_k=0, async_mode="async").build(
        model_parts=[training.state["model"]],
        optimizers=optimizer,
        lr_schedulers=torch.optim.lr_scheduler.StepLR(optimizer, 10),
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(root),
    )


def _save_with(manager: Any, folder: Path) -> Any:
    manager._create_checkpoint_id = lambda _: str(folder)
    manager.save(int(folder.name) + 1)
    return manager.save_future

"""For torchtitan: a checkpoint manager that takes the stock one's settings.

config.checkpointer = CkptdCheckpointManager.Config(interval=500)
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchtitan.components.checkpointer import CheckpointManager

from ckptd.catalog.pruning import is_pinned
from ckptd.catalog.watch import DEFAULT_TIMEOUT
from ckptd.storage import open_storage
from ckptd_client.integrations import dcp, places
from ckptd_client.integrations.destinations import absolute
from ckptd_client.staging.steps import WARM_STEPS

_OPTIONS = ("overlap", "max_device_bytes", "max_host_bytes", "timeout")


class CkptdCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """Always asynchronous. Stock code writes the last step's export, and reads other formats."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        overlap: bool = False
        """Copy behind forward and backward what finds no room on the GPU."""
        max_device_bytes: int | None = None
        """GPU memory to borrow during a save. By default, what training never needs."""
        max_host_bytes: int | None = None
        """Shared memory for each rank's snapshots. By default, a share of what is available."""
        timeout: float = DEFAULT_TIMEOUT
        """Seconds without progress after which a save fails."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        self._writer = dcp.Writer({name: getattr(config, name) for name in _OPTIONS})
        self._steps_until_prepare = WARM_STEPS
        config = copy.copy(config)
        config.async_mode = "disabled"  # Or the stock manager would make a process group for it.
        super().__init__(config, **kwargs)

    def load(self, step: int = -1) -> bool:
        self._writer.join()
        self._writer.ranks.first(lambda: places.finish_saves(self.folder))
        return bool(super().load(step))

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        self._steps_until_prepare -= 1
        if not self._should_save(curr_step, last_step):
            if self._steps_until_prepare == 0 and not self.load_only:
                path = absolute(self._create_checkpoint_id(curr_step))
                self._writer.prepare_state_dict(self.states, path)
            return False
        self._steps_until_prepare = 0  # A save allocates the buffers itself.
        if last_step and self.last_save_model_only:
            self._writer.wait()
            return bool(super()._save(curr_step, last_step))
        path = absolute(self._create_checkpoint_id(curr_step))
        self.save_future: Any = self._writer.save_state_dict(self.states, path, curr_step)
        purge = partial(self._purge_stale_checkpoints, saving_step=curr_step)
        self._writer.after_commits(purge, f"purge {self.folder}")
        if last_step:
            self._writer.wait()
        return True

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **formats: bool) -> None:
        if places.is_ours(absolute(checkpoint_id)):
            dcp.load(states, checkpoint_id=checkpoint_id)
        else:
            super()._load_checkpoint(states, checkpoint_id, **formats)

    def _wait_for_saving(self) -> None:
        self.save_future = None
        self._writer.wait()

    def _close(self) -> None:
        try:
            self._writer.close()
        finally:
            super()._close()

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        is_ours = places.is_ours(absolute(checkpoint_dir))
        return is_ours or bool(super()._is_resumable_checkpoint(checkpoint_dir))

    def _is_purge_exempt(self, step: int) -> bool:
        pinned = is_pinned(open_storage(self._create_checkpoint_id(step)), "")
        return pinned or bool(super()._is_purge_exempt(step))

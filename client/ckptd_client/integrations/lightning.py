"""For Lightning: a plugin for one device and DDP, and a strategy for sharded models.

Trainer(plugins=CkptdCheckpointIO())
Trainer(strategy=CkptdModelParallelStrategy())
"""

import io
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from string import digits
from typing import Any, TypeVar

import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from ckptd.errors import NotFoundError, SaveError
from ckptd_client.formats.recognition import open_latest
from ckptd_client.integrations import places
from ckptd_client.integrations.destinations import AnyPath, Destinations, absolute, await_saves
from ckptd_client.integrations.portable import from_plain, to_plain
from ckptd_client.loading.load import load
from ckptd_client.loading.read import item_names, read
from ckptd_client.staging.steps import WARM_STEPS, fence

M = TypeVar("M")
_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
# Each optimizer is an item of its own, so that the weights load without any.
_OPTIMIZER = "optimizer_"
_STOCK = places.Stock(r"\.metadata|__\d+_\d+\.distcp|meta\.pt", is_file=True)


class CkptdCheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """Each checkpoint is a folder, under the name that the file would have had.

    `options` are those of `Client`, such as `timeout`. Stock files still load.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        # Lightning calls a plugin on rank 0 alone.
        self._options = {"distributed": False, **options}
        self._destinations: Destinations | None = None
        # The step that the trainer stands at while it is not fitting, or None until that is known.
        self._idle_step: int | None = 0
        Destinations({**self._options, "distributed": False}, _STOCK)  # Checks them.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_destinations": None}

    @property
    def destinations(self) -> Destinations:
        self._destinations = self._destinations or Destinations(self._options, _STOCK)
        return self._destinations

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise TypeError("ckptd takes no storage_options. Leave them out.")
        path, is_first = absolute(path), self.destinations.ranks.rank == 0
        if _is_temporary(path):
            super().save_checkpoint(checkpoint, path)
            return
        step = checkpoint.get("global_step", 0)
        self._idle_step = step if self._idle_step is None else self._idle_step
        state = _optimizer_items(checkpoint.get(_OPTIMIZERS, ()))
        for name, value in checkpoint.items():
            if name == _WEIGHTS:
                state[name] = value
            elif is_first:
                state[name] = to_plain([] if name == _OPTIMIZERS else value, name)
        # ModelCheckpoint numbers versions, and finds the last, by which paths exist.
        if is_first:
            places.reserve(path)
        try:
            save = self.destinations.save(path, step, state)
        except BaseException:
            places.release(path)
            raise
        if _averages_weights(checkpoint):
            fence()
        # With no training to go on with, or with Slurm about to be told to end this job.
        if step == self._idle_step or path.name.startswith("hpc_ckpt_"):
            save.result()

    def load_checkpoint(
        self, path: AnyPath, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not _is_ours(path):
            where = map_location or (lambda storage, _: storage)
            stock: dict[str, Any] = super().load_checkpoint(path, where, weights_only=weights_only)
            return stock
        return _read(path, weights_only, leaving_out=())

    def remove_checkpoint(self, path: AnyPath) -> None:
        if _is_temporary(path):
            super().remove_checkpoint(path)
        else:
            self.destinations.remove(path)

    def wait(self) -> None:
        """Wait for every save so far, and raise any failure."""
        self.destinations.wait()

    def teardown(self) -> None:
        destinations, self._destinations, self._idle_step = self._destinations, None, None
        if destinations:
            destinations.close()


class CkptdModelParallelStrategy(ModelParallelStrategy):  # type: ignore[misc]
    """Every rank saves its own shards. `checkpoint_options` are those of `Client`."""

    def __init__(
        self, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if not self._save_distributed_checkpoint:
            raise ValueError(
                "ckptd never gathers a model, and its checkpoints load on any layout. Leave out "
                "save_distributed_checkpoint=False."
            )
        self.checkpoint_io = CkptdCheckpointIO(distributed=True, **checkpoint_options or {})

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return get_model_state_dict(self.model)  # Stock would copy it to the CPU first.

    def optimizer_state(self, optimizer: Any) -> Any:
        return getattr(optimizer, "_optimizer", optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: AnyPath, storage_options: Any = None
    ) -> None:
        path = absolute(self.broadcast(filepath))
        if _is_temporary(path):
            raise SaveError(f"A sharded checkpoint cannot be hidden, as {path} is. Drop the dot.")
        self.checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(
        self, checkpoint_path: AnyPath, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = self.broadcast(checkpoint_path)
        if not self.checkpoint_io.destinations.ranks.first(lambda: _is_ours(path)):
            stock: dict[str, Any] = super().load_checkpoint(path, weights_only=weights_only)
            return stock
        state = _optimizer_items(self.optimizers)
        strict = {_WEIGHTS: bool(self.lightning_module.strict_loading)}
        load(path, {_WEIGHTS: self.model, **state}, strict=strict)
        return _read(path, weights_only, leaving_out=(_WEIGHTS, _OPTIMIZER))


class PrepareCheckpoints(Callback):  # type: ignore[misc]
    """Allocates and pins memory after the first few steps, so that the first save is quick."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not isinstance(trainer.strategy.checkpoint_io, CkptdCheckpointIO):
            raise ValueError(
                "PrepareCheckpoints needs plugins=CkptdCheckpointIO(), or ckptd's strategy."
            )
        self._due_at = trainer.global_step + WARM_STEPS

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step < self._due_at:
            return
        self._due_at, strategy = math.inf, trainer.strategy
        savers = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]
        weights_only = savers and all(getattr(s, "save_weights_only", False) for s in savers)
        # On every rank, since either call may be a collective.
        state = _optimizer_items(
            map(strategy.optimizer_state, [] if weights_only else trainer.optimizers)
        )
        state[_WEIGHTS] = strategy.lightning_module_state_dict()
        if savers and (trainer.is_global_zero or isinstance(strategy, CkptdModelParallelStrategy)):
            strategy.checkpoint_io.destinations.prepare(f"{savers[0].dirpath}/next", state)


def load_from_checkpoint(kind: type[M], path: AnyPath, **options: Any) -> M:
    """As `kind.load_from_checkpoint(path, **options)`, which takes only files."""
    stock: Any = kind
    source: Any = path
    if _is_ours(path):
        checkpoint = _read(path, options.get("weights_only"), leaving_out=(_OPTIMIZER,))
        torch.save(checkpoint, source := io.BytesIO())
        source.seek(0)
        options["weights_only"] = False  # It is our own pickle, of values that are in memory.
    made: M = stock.load_from_checkpoint(source, **options)
    return made


def _optimizer_items(optimizers: Iterable[Any]) -> dict[str, Any]:
    return {f"{_OPTIMIZER}{n}": each for n, each in enumerate(optimizers)}


def _averages_weights(checkpoint: dict[str, Any]) -> bool:
    """Whether one of Lightning's callbacks will swap averaged weights in, with no fence."""
    states = [each for each in checkpoint.get("callbacks", {}).values() if isinstance(each, dict)]
    return "averaging_state" in checkpoint or any("average_model_state" in s for s in states)


def _is_temporary(path: AnyPath) -> bool:
    """Launchers and tuners pass state through hidden files, and read them back at once."""
    return absolute(path).name.startswith(".")


def _is_ours(path: AnyPath) -> bool:
    """Once any save to it has ended, even one whose trainer has died."""
    await_saves()
    path = absolute(path)
    if path.is_dir() and not any(path.iterdir()):
        with suppress(OSError):
            places.finish_saves(path.resolve().parent)
        if not places.is_ours(path):
            raise NotFoundError(
                f"The save to {path} never finished. Remove it, and load an earlier one: "
                f"`ckpt ls {path.parent}` lists them."
            )
    return places.is_ours(path)


def _read(path: AnyPath, weights_only: bool | None, leaving_out: tuple[str, ...]) -> dict[str, Any]:
    names = [
        name for name in item_names(open_latest(path)) if name.rstrip(digits) not in leaving_out
    ]
    saved = read(path, rank=0, items=names)
    optimizers: list[Any] = []
    while (name := f"{_OPTIMIZER}{len(optimizers)}") in saved:
        optimizers.append(saved.pop(name))
    checkpoint = {
        name: value if name == _WEIGHTS else from_plain(value, allow_names=not weights_only)
        for name, value in saved.items()
    }
    if _OPTIMIZERS in checkpoint:
        checkpoint[_OPTIMIZERS] = optimizers
    return checkpoint

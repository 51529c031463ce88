"""For Hugging Face's Trainer: `CkptdTrainer`, or a mixin for its subclasses.

class Trainer(CkptdMixin, SFTTrainer): ...
"""

import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import sort_checkpoints

from ckptd.errors import CheckpointError
from ckptd_client.formats.foreign import MODEL
from ckptd_client.formats.recognition import open_latest
from ckptd_client.integrations import places
from ckptd_client.integrations.destinations import Destinations, absolute
from ckptd_client.integrations.pretrained import Pretrained
from ckptd_client.loading.load import load
from ckptd_client.ranks import Ranks
from ckptd_client.staging.steps import WARM_STEPS
from ckptd_client.state.adapter import Adapter, is_peft
from ckptd_client.state.companions import files_for
from ckptd_client.state.declarations import Replicated
from ckptd_client.state.modules import unwrapped
from ckptd_client.state.rng import RNG

_log = logging.getLogger("ckptd")
_STOCK = places.Stock(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+|_fsdp)?\.(safetensors|bin)(\.index\.json)?"
    r"|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth|training_args\.bin"
    r"|(pytorch_model_fsdp|optimizer)_0/.*"
)
_BYPASSED = ("_save", "save_model", "_save_optimizer_and_scheduler")
# The settings under which Transformers' own callbacks upload each checkpoint.
_UPLOADS = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")
_NO_UPLOAD = (None, False, "false", "end")


class CkptdMixin:
    """Goes before the Trainer class among the bases. `checkpoint_options` are those of `Client`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if Trainer in cls.__mro__[: cls.__mro__.index(CkptdMixin)]:
            raise TypeError(f"Put CkptdMixin first among the bases of {cls.__name__}.")

    def __init__(
        self: Any, *args: Any, checkpoint_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._checkpoint_options = dict(checkpoint_options or {})
        self._destinations = Destinations(self._checkpoint_options, _STOCK)
        self._pretrained, self._steps_seen = None, 0
        _refuse_unsupported(self)
        if overridden := [
            n for n in _BYPASSED if getattr(type(self), n) is not getattr(Trainer, n)
        ]:
            _log.warning("Checkpoints do not go through %s, which is overridden.", overridden[0])

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            Ranks().first(lambda: places.finish_saves(self.args.output_dir))
        if resume_from_checkpoint is True:
            resume_from_checkpoint = Ranks().first(lambda: _last_whole(self.args.output_dir))
        self._pretrained, self._steps_seen = None, 0
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        except BaseException:
            # Other ranks may be dead, and a commit would then wait for them.
            if self._destinations.ranks.size == 1:
                self._destinations.join()
            raise

    def wait_for_checkpoints(self: Any) -> None:
        """Wait until every checkpoint so far is in its folder, and raise any failure."""
        self._destinations.wait()

    def _maybe_log_save_evaluate(
        self: Any, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs after each step. Once training has shown what it needs, prepare the first save."""
        self._steps_seen += 1
        is_due = self._steps_seen == WARM_STEPS and self.args.save_strategy != "no"
        if is_due and self._pretrained is None:
            state = self._checkpoint_state()
            self._destinations.prepare(os.path.join(self._get_output_dir(trial), "next"), state)
        stock = super()._maybe_log_save_evaluate  # type: ignore[misc]
        return stock(tr_loss, grad_norm, model, trial, *args, **kwargs)

    def _checkpoint_state(self: Any) -> dict[str, Any]:
        if self._pretrained is None:
            self._destinations.close()
            self._pretrained = Pretrained(self.model_wrapped, self._destinations.ranks)
            self._destinations = Destinations(
                self._checkpoint_options, _STOCK, self._pretrained.arrangement
            )
        state: dict[str, Any] = self._pretrained.state()
        if not self.args.save_only_model:
            state |= _training_state(self) | {"rng": RNG()}
            state["optimizer"] = _shared(self.optimizer, self.model_wrapped)
        return state

    def _save_checkpoint(self: Any, model: Any, trial: Any, *_: Any, **__: Any) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        state = self._checkpoint_state()
        run_dir = self._get_output_dir(trial=trial)
        path = os.path.join(run_dir, f"checkpoint-{self.state.global_step}")
        best = os.path.join(run_dir, f"checkpoint-{self.state.best_global_step}")
        is_coming = absolute(best) in {absolute(path), *self._destinations.in_flight()}
        if is_coming or os.path.exists(best):
            self.state.best_model_checkpoint = best
        is_needed_at_once = _is_needed_at_once(self, path)
        if self.args.process_index == 0 and _watching_saves(self):
            places.reserve(absolute(path))  # For them to add files to.
        self._destinations.save(
            path,
            self.state.global_step,
            state,
            files=_files(self) if self.args.process_index == 0 else None,
            files_for_plan=self._pretrained.index,
        )
        if (limit := self.args.save_total_limit or 0) > 0:
            rotate = partial(
                _rotate, self._destinations, path, self.state.best_model_checkpoint, limit
            )
            self._destinations.after_commits(rotate, f"rotate the checkpoints in {run_dir}")
        if is_needed_at_once:
            self.wait_for_checkpoints()

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        if not places.is_ours(absolute(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]
            return
        model = self.model if model is None else model
        load(
            resume_from_checkpoint, {MODEL: Adapter(model) if is_peft(unwrapped(model)) else model}
        )

    def _load_best_model(self: Any) -> None:
        if places.is_ours(absolute(self.state.best_model_checkpoint)):
            self._load_from_checkpoint(self.state.best_model_checkpoint)
        else:
            super()._load_best_model()  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not places.is_ours(absolute(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        elif state := _present(_training_state(self), checkpoint):
            load(checkpoint, state)
        else:
            _log.warning("%s has only the model, so the optimizer starts afresh.", checkpoint)

    def _load_rng_state(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not places.is_ours(absolute(checkpoint)):
            super()._load_rng_state(checkpoint)  # type: ignore[misc]
        elif open_latest(checkpoint).world_size != self.args.world_size:
            _log.warning("%s has another number of ranks, so random streams differ.", checkpoint)
        elif state := _present({"rng": RNG()}, checkpoint):
            load(checkpoint, state)

    def _finalize_training(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._destinations.close()
        self._pretrained = None
        self.accelerator.wait_for_everyone()  # Rank 0 may still have been rotating.
        return super()._finalize_training(*args, **kwargs)  # type: ignore[misc]


class CkptdTrainer(CkptdMixin, Trainer):  # type: ignore[misc]
    """A Trainer whose checkpoints are written while training goes on."""


def _refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    is_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    for is_set, what, advice in [
        (trainer.is_deepspeed_enabled, "DeepSpeed", "Use DDP or FSDP2, or the stock Trainer"),
        (is_fsdp1, "FSDP1", "Set the FSDP version to 2"),
        (args.save_on_each_node, "save_on_each_node", "Use a folder that all nodes share"),
        (
            args.push_to_hub and args.hub_strategy != "end",
            "pushing each checkpoint to the Hub",
            'Set hub_strategy="end"',
        ),
    ]:
        if is_set:
            raise CheckpointError(f"ckptd does not support {what}. {advice}.")


def _training_state(trainer: Any) -> dict[str, Any]:
    state = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    scaler = getattr(trainer.accelerator, "scaler", None)
    return state if scaler is None else {**state, "scaler": scaler}


def _shared(optimizer: Any, model: Any) -> Any:
    """Only under DDP, and only an adapter's needs telling: its module is not in the state."""
    is_adapter = is_peft(unwrapped(model)) and hasattr(model, "process_group")
    return Replicated(optimizer, model.process_group) if is_adapter else optimizer


def _present(state: dict[str, Any], checkpoint: str) -> dict[str, Any]:
    saved = open_latest(checkpoint).items
    return {name: value for name, value in state.items() if name in saved}


def _files(trainer: Any) -> dict[str, bytes]:
    state = trainer.state
    for callback in [*trainer.callback_handler.callbacks, trainer.control]:
        if isinstance(callback, ExportableState):
            name = type(callback).__name__
            if isinstance(state.stateful_callbacks.get(name), list):
                state.stateful_callbacks[name].append(callback.state())
            else:
                state.stateful_callbacks[name] = callback.state()
    # Neither copied nor indented, which for a long log would take longer than the save.
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    processor = trainer.processing_class
    if processor is None:
        processor = getattr(trainer.data_collator, "tokenizer", None)
    return {
        **files_for(processor),
        **files_for(trainer.model),
        "trainer_state.json": json.dumps(fields, sort_keys=True).encode(),
    }


def _rotate(destinations: Destinations, path: str, best: str | None, limit: int) -> None:
    """Stock's rule, over the checkpoints that there would have been at the time of this save."""
    newest = absolute(path)
    found = map(absolute, sort_checkpoints(str(newest.parent), use_mtime=True))
    earlier = [each for each in found if re.fullmatch(r"checkpoint-\d+", each.name)]
    exempt = {newest, *destinations.in_flight()}
    protected = {newest, absolute(best or path)}
    # The folder of a save that never finished takes no place.
    others = [
        e for e in earlier if e not in exempt | protected and (e / "trainer_state.json").exists()
    ]
    for each in others[: max(len(others) + len(protected) - limit, 0)]:
        places.remove(each)


def _last_whole(folder: str) -> str:
    """Unlike stock, not a folder that a callback wrote to for a save that never finished."""
    found = [each for each in sort_checkpoints(folder) if re.search(r"checkpoint-\d+$", each)]
    if not (whole := [each for each in found if os.path.isfile(f"{each}/trainer_state.json")]):
        raise ValueError(f"No valid checkpoint found in output directory ({folder})")
    return str(whole[-1])


def _watching_saves(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if type(each).on_save is not TrainerCallback.on_save]


def _is_needed_at_once(trainer: Any, path: str) -> bool:
    """Whether Transformers itself is about to use the folder."""
    uploads = any(
        getattr(callback, setting, None) not in _NO_UPLOAD
        for callback in _watching_saves(trainer)
        for setting in _UPLOADS
    )
    # A save on a signal marks its folder as unfinished, and unmarks it on our return.
    return uploads or (trainer.args.enable_jit_checkpoint and os.path.exists(path))

"""torchtitan's own containers and managers, without its trainer, which needs a GPU."""

import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ckptd_client import read
from support.states import assert_same
from support.worlds import run_ranks


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def _train(rank, folder, is_ours, last, seed, settings):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

    from ckptd_client.integrations.torchtitan import CkptdCheckpointManager

    # torchtitan follows torch's nightly builds. With 32-bit state, this one changes nothing.
    vars(torch.optim).setdefault("preserve_state_dtype_on_load", nullcontext)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    adam = AdamW.Config(pattern=".*", lr=0.1, fused=False)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    rates = LRSchedulersContainer.Config(warmup_steps=3).build(
        optimizers=optimizers, training_steps=9
    )
    kind = CkptdCheckpointManager if is_ours else CheckpointManager
    manager = kind.Config(**{"interval": 2, "keep_latest_k": 3} | settings).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=rates,
        ema=None,
        extra_states={"train_state": (progress := Progress())},
        sd_adapter=None,
        base_folder=str(folder),
    )
    assert type(manager) is kind
    assert manager.load() == bool(seed)
    while progress.step < last:
        progress.step += 1
        model(torch.full((2, 4), progress.step + rank / 2)).square().mean().backward()
        manager.maybe_wait_for_staging()
        for call in (optimizers.step, rates.step, optimizers.zero_grad):
            call()
        manager.save(progress.step, last_step=progress.step == 9)
    manager.close()
    return [parameter.full_tensor().detach() for parameter in model.parameters()]


@pytest.mark.parametrize(("begun_by_ours", "model_only"), [(True, True), (False, False)])
def test_a_resumed_run_equals_the_stock_one(tmp_path, begun_by_ours, model_only):
    settings = {"last_save_model_only": model_only}
    expected = run_ranks(2, _train, tmp_path / "stock", False, 9, 0, settings)
    run_ranks(2, _train, tmp_path / "ours", begun_by_ours, 5, 0, settings)
    assert_same(run_ranks(2, _train, tmp_path / "ours", True, 9, 1, settings), expected)
    ours, stock = (set(os.listdir(tmp_path / name / "checkpoint")) for name in ("ours", "stock"))
    assert ours - {".ckptd"} == stock
    assert read(tmp_path / "ours/checkpoint/step-8")["train_state"] == {"step": 8}
    assert (tmp_path / "ours/checkpoint/step-8/manifest.json").exists()

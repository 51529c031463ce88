"""torchtitan's checkpoint manager on ckptd, driven as its trainer drives it.

Run it twice: torchrun --standalone examples/with_torchtitan.py runs/titan
"""

import contextlib
import sys

import torch
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

from ckptd_client.integrations.torchtitan import CkptdCheckpointManager

# In a real job, the one line to change: config.checkpointer = CkptdCheckpointManager.Config(...)
checkpointer = CkptdCheckpointManager.Config(interval=5, keep_latest_k=2)

# torchtitan needs this from a nightly torch. It changes nothing for 32-bit state.
vars(torch.optim).setdefault("preserve_state_dtype_on_load", contextlib.nullcontext)
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).build(
    model_parts=[model]
)
rates = LRSchedulersContainer.Config(warmup_steps=1).build(
    optimizers=optimizers, training_steps=100
)
progress = {"step": 0}
manager = checkpointer.build(
    model_parts=[model],
    optimizers=optimizers,
    lr_schedulers=rates,
    ema=None,
    extra_states={"train_state": progress},
    sd_adapter=None,
    base_folder=sys.argv[1],
)
manager.load()
for _ in range(10):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizers.step()
    optimizers.zero_grad()
    rates.step()
    progress["step"] += 1
    manager.save(progress["step"])
manager.close()
torch.distributed.destroy_process_group()
print(f"Trained to step {progress['step']}.")

"""DCP's API on ckptd. Run it twice: python examples/with_dcp.py runs/dcp"""

import sys
from pathlib import Path

import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ckptd_client.integrations import dcp  # In place of: import torch.distributed.checkpoint as dcp

path = Path(sys.argv[1], "latest")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


state = state_at(0)
if path.exists():
    dcp.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
for step in range(state["step"] + 1, state["step"] + 11):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        saving = dcp.async_save(state_at(step), checkpoint_id=path)
saving.result()
print(f"Trained to step {step}.")

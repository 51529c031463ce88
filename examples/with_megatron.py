"""Megatron-Core's sharded state dicts on ckptd. Each rank holds one tensor-parallel part.

torchrun --standalone --nproc-per-node 2 examples/with_megatron.py runs/megatron
torchrun --standalone --nproc-per-node 1 examples/with_megatron.py runs/megatron
"""

import sys
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

# In place of: from megatron.core import dist_checkpointing
from ckptd_client.integrations import megatron as dist_checkpointing

torch.distributed.init_process_group("gloo")
split = torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=split)
sizes = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2}
config = TransformerConfig(**sizes, tensor_model_parallel_size=split, use_cpu_initialization=True)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=4)

path, iteration = Path(sys.argv[1], "latest"), 0
if path.exists():
    found = dist_checkpointing.load({"model": model.sharded_state_dict()}, path)
    model.load_state_dict(found["model"])
    iteration = found["iteration"]
iteration += 10  # Megatron's own training needs a GPU.
dist_checkpointing.save({"model": model.sharded_state_dict(), "iteration": iteration}, path)
torch.distributed.destroy_process_group()
print(f"Saved step {iteration}.")

"""Hugging Face's Trainer on ckptd. Run it twice: python examples/with_trainer.py runs/trainer"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config, TrainingArguments

from ckptd_client import checkpoints
from ckptd_client.integrations.transformers import CkptdTrainer

folder = Path(sys.argv[1])
done = max((checkpoint.step for checkpoint in checkpoints(folder)), default=0)
model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=8, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 8))]
settings = TrainingArguments(
    folder, max_steps=done + 10, save_steps=5, save_total_limit=2, report_to=[]
)

trainer = CkptdTrainer(model, settings, train_dataset=rows)  # In place of Trainer.
trainer.train(resume_from_checkpoint=done > 0)

AutoModelForCausalLM.from_pretrained(folder / f"checkpoint-{trainer.state.global_step}")
print(f"Trained to step {trainer.state.global_step}.")

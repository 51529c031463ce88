"""Lightning on ckptd. Run it twice: python examples/with_lightning.py runs/lightning"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptd_client import checkpoints
from ckptd_client.integrations.lightning import CkptdCheckpointIO, load_from_checkpoint


class Model(lightning.LightningModule):
    def __init__(self, activation=torch.nn.ReLU):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 1), activation())

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


folder = Path(sys.argv[1])
done = max((checkpoint.step for checkpoint in checkpoints(folder)), default=0)
trainer = lightning.Trainer(
    plugins=CkptdCheckpointIO(),  # The one line to add.
    callbacks=ModelCheckpoint(folder, save_last=True),
    max_steps=done + 10,
    devices=1,
    logger=False,
)
batches = torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=8)
trainer.fit(Model(), batches, ckpt_path="last" if done else None)

load_from_checkpoint(Model, folder / "last.ckpt")
print(f"Trained to step {trainer.global_step}.")

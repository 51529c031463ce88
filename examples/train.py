"""A small transformer that checkpoints with ckptd. Kill it at any time and start it again.

torchrun --standalone --nproc-per-node 2 examples/train.py runs/example
"""

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch import nn

from ckptd_client import RNG, Client

DIGITS, LENGTH, WIDTH = 10, 12, 64


class Sorter(nn.Module):
    """Learns to sort a row of digits."""

    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.digits(rows) + self.positions))


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("root", help="the folder to keep checkpoints in")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--crash-at", type=int, help="die of SIGKILL just after this step's save")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # Each rank has its own data and dropout.
    model = nn.parallel.DistributedDataParallel(Sorter())
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=arguments.steps)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": RNG()}
    with Client(arguments.root) as client:
        resumed = client.resume(state)
        say(f"resumed from {resumed.path.name}" if resumed else "starting afresh")
        for step in range(resumed.step + 1 if resumed else 1, arguments.steps + 1):
            rows = torch.randint(DIGITS, (32, LENGTH))
            loss = nn.functional.cross_entropy(model(rows).mT, rows.sort().values)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            if step % 10 == 0:
                say(f"step {step}: loss {loss.item():.4f}, saving")
                client.save_async(step, state, metrics={"loss": loss})
                if step == arguments.crash_at:
                    dist.barrier()  # Every rank has made the call. None waits for the write.
                    os.kill(os.getpid(), signal.SIGKILL)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    say(f"weights: sha256 {hashlib.sha256(weights.tobytes()).hexdigest()[:32]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""On a GPU: how fast a snapshot drains to the host, and how long it holds up `loss.item()`.

python benchmarks/drain.py
CUDA_DEVICE_MAX_CONNECTIONS=1 python benchmarks/drain.py
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from ckptd_client import Client
from measure import in_ms, machine, print_table, quartiles
from shapes import SHAPES
from workload import Training

_PAUSE_SECONDS = 0.001


def item_seconds(loss: torch.Tensor) -> float:
    start = time.perf_counter()
    loss.add(1).item()
    return time.perf_counter() - start


def one_save(client: Client, training: Training) -> tuple[float, float]:
    """Return the seconds from the call until all is handed over, and the slowest `item()`."""
    loss = torch.tensor(training.step(), device=training.device)
    start, ends, waits = time.perf_counter(), [], []
    save = client.save_async(0, training.state)
    save.staged.add_done_callback(lambda _: ends.append(time.perf_counter()))
    torch.cuda.current_stream().synchronize()  # The capture is a cost apart.
    while not ends or not waits:
        waits.append(item_seconds(loss))
        time.sleep(_PAUSE_SECONDS)
    shutil.rmtree(save.result())
    return ends[0] - start, max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2-medium")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    training = Training(arguments.shape, torch.device("cuda", 0))
    with tempfile.TemporaryDirectory(dir=arguments.dir) as root, Client(root) as client:
        for _ in range(5):
            training.step()
        start = time.perf_counter()
        client.prepare(training.state)
        prepared = time.perf_counter() - start
        idle = median(item_seconds(torch.ones((), device="cuda")) for _ in range(100))
        rounds = [one_save(client, training) for _ in range(arguments.rounds)]
    staged, waits = zip(*rounds, strict=True)
    print(json.dumps({**machine(training.device), "bytes": training.nbytes}))
    rate = "{1:.1f} ({0:.1f} to {2:.1f})".format(
        *quartiles([training.nbytes / s / 1e9 for s in staged])
    )
    print_table(
        ["prepare, s", "Call to hand-over, ms", "GB/s", "Slowest item(), ms", "Idle item(), ms"],
        [[f"{prepared:.2f}", in_ms(staged), rate, in_ms(waits), f"{idle * 1000:.2f}"]],
    )


if __name__ == "__main__":
    main()

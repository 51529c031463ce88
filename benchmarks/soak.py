"""Save many times through a real daemon, and check that memory and descriptors stay flat.

python benchmarks/soak.py --saves 10000
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from ckptd_client import RNG, Client, checkpoints
from measure import print_table

KEEP_LAST = 2
SAMPLES = 10
WARM_UP_SAMPLES = 2
# Each thread's malloc arena comes to keep a freed megabyte or so. MALLOC_ARENA_MAX=1 hides less.
SLACK_BYTES = 6 << 20


class Usage(NamedTuple):
    resident_bytes: int
    descriptors: int

    @classmethod
    def of(cls, process: psutil.Process) -> "Usage":
        return cls(process.memory_info().rss, process.num_fds())

    def cells(self) -> list[str]:
        return [f"{self.resident_bytes / 1e6:.1f}", str(self.descriptors)]


def soak(root: Path, socket: Path, daemon_pid: int, saves: int) -> dict[str, list[Usage]]:
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": RNG()}
    processes = {"trainer": psutil.Process(), "daemon": psutil.Process(daemon_pid)}
    usages: dict[str, list[Usage]] = {name: [] for name in processes}
    with Client(root, keep_last=KEEP_LAST, socket=socket) as client:
        for step in range(1, saves + 1):
            optimizer.zero_grad()
            loss = model(torch.randn(16, 64)).square().mean()
            loss.backward()
            optimizer.step()
            client.save_async(step, state, metrics={"loss": loss.item()})
            if step % (saves // SAMPLES) == 0:
                client.wait()  # A save in flight has files open.
                for name, process in processes.items():
                    usages[name].append(Usage.of(process))
    return usages


def growth(name: str, usages: list[Usage]) -> list[str]:
    warm, *later = usages[WARM_UP_SAMPLES - 1 :]
    more_bytes = max(usage.resident_bytes for usage in later) - warm.resident_bytes
    more_descriptors = max(usage.descriptors for usage in later) - warm.descriptors
    faults = []
    if more_bytes > SLACK_BYTES:
        faults.append(f"The {name}'s memory grew by {more_bytes / 1e6:.1f} MB after warm-up.")
    if more_descriptors > 0:
        faults.append(f"The {name}'s descriptors grew by {more_descriptors} after warm-up.")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--saves", type=int, default=10_000)
    parser.add_argument("--folder", type=Path, help="where to put the root (default: $TMPDIR)")
    arguments = parser.parse_args()
    saves = arguments.saves
    if saves < SAMPLES or saves % SAMPLES:
        parser.error(f"--saves must be a positive multiple of {SAMPLES}")
    torch.set_num_threads(1)
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        root, socket = Path(folder, "root"), Path(folder, "daemon.sock")
        command = [sys.executable, "-P", "-m", "ckptd", "--socket", socket]
        with subprocess.Popen(command) as daemon:
            try:
                usages = soak(root, socket, daemon.pid, saves)
            finally:
                daemon.kill()
        kept = [checkpoint.step for checkpoint in checkpoints(root)]
    print_table(
        ["Saves", *(f"{name}, {unit}" for name in usages for unit in ("MB", "descriptors"))],
        [
            [str(number * saves // SAMPLES), *(cell for usage in row for cell in usage.cells())]
            for number, row in enumerate(zip(*usages.values(), strict=True), 1)
        ],
    )
    faults = [fault for name, series in usages.items() for fault in growth(name, series)]
    if kept != list(range(saves - KEEP_LAST + 1, saves + 1)):
        faults.append(f"Retention left steps {kept}.")
    if faults:
        sys.exit("\n".join(faults))
    print(f"Flat after warm-up: {saves} saves in {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()

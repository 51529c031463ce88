"""What a save costs beyond its copy, how that grows, and how long ckptd takes to start.

python benchmarks/overhead.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

from ckptd_client import load
from measure import evict, family, in_ms, machine, memory_bytes, print_table, release_memory
from ours import Ckptd
from workload import arena

# How many tensors, and of how many bytes.
STATES = [(10, 8 << 10), (2000, 8 << 10), (20_000, 8 << 10), (100, 1536 << 10), (100, 15 << 20)]
_STEADY_SAVES = 5
_START_UP = """
import sys, time
marks = [time.perf_counter()]
import torch
marks.append(time.perf_counter())
from ckptd_client import Client
for _ in range(2):
    marks.append(time.perf_counter())
    client = Client(sys.argv[1])
marks.append(time.perf_counter())
import torch.distributed.checkpoint
marks.append(time.perf_counter())
print(*(b - a for a, b in zip(marks, marks[1:])))
"""
_STAGES = (
    "`import torch`",
    "then `import ckptd_client`",
    "`Client()`, starting a daemon",
    "`Client()`, with one running",
    "`import torch.distributed.checkpoint`",
)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def one_client(tensors: list[torch.Tensor], root: Path, readings: dict[str, list[float]]) -> None:
    state = {"model": {f"layers.{n}.weight": tensor for n, tensor in enumerate(tensors)}}
    copies, ends = [t.clone() for t in tensors], [tensor[-1:] for tensor in tensors]
    release_memory()
    before = memory_bytes(family())
    system = Ckptd(SimpleNamespace(state=state, device=tensors[0].device), root, keep_last=1)
    system.client.prepare(state)
    for number in range(1 + _STEADY_SAVES):
        torch._foreach_add_(ends, 1)
        readings["copy"].append(timed(partial(torch._foreach_copy_, copies, tensors))[0])
        blocked, save = timed(partial(system.save, root / str(number)))
        readings["blocked" if number else "first"].append(blocked)
        readings["durable"].append(blocked + timed(save.result)[0])
    release_memory()
    readings["memory"].append(memory_bytes(family()) - before)
    system.close()
    evict(root)
    readings["load"].append(timed(partial(load, root, state))[0])


def growth(folder: Path, rounds: int) -> None:
    rows = []
    for count, nbytes in STATES:
        tensors = [torch.ones(nbytes // 4) for _ in range(count)]
        readings: dict[str, list[float]] = defaultdict(list)
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=folder) as root:
                one_client(tensors, Path(root), readings)
        mid = {name: median(values) for name, values in readings.items()}
        rows.append(
            [
                f"{count:,} of {nbytes >> 10:,} KiB",
                in_ms(readings["blocked"]),
                f"{(mid['blocked'] - mid['copy']) * 1000:.1f}",
                f"{1 + 0.003 * count:.1f}",
                f"{mid['first'] / mid['blocked']:.2f}x",
                *(f"{mid[name] * 1000:.0f}" for name in ("durable", "load")),
                f"{count * nbytes / 1e6:.0f} + {(mid['memory'] - count * nbytes) / 1e6:.0f}",
            ]
        )
    headings = ["Tensors", "Blocked, ms", "Beyond a bare copy, ms", "Target, ms", "First save"]
    print_table([*headings, "Durable, ms", "Load, ms", "Memory, MB"], rows)


def start_up(folder: Path, rounds: int) -> None:
    readings = []
    for _ in range(rounds):
        # A private daemon's socket is in TMPDIR. Each exits by itself, five seconds later.
        fresh = tempfile.mkdtemp(dir=folder)
        output = subprocess.check_output(
            [sys.executable, "-c", _START_UP, f"{fresh}/root"], env=os.environ | {"TMPDIR": fresh}
        )
        readings.append(list(map(float, output.split())))
    columns = zip(_STAGES, zip(*readings, strict=True), strict=True)
    print_table(["Stage", "Time, ms"], [[name, in_ms(seconds)] for name, seconds in columns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.set_defaults(device="cpu")
    arguments = parser.parse_args()
    with arena(arguments) as (device, folder):
        print(json.dumps(machine(device)))
        growth(folder, arguments.rounds)
        start_up(folder, 2 * arguments.rounds)


if __name__ == "__main__":
    main()

"""How long each `ckpt` command takes, start-up included, from a cold cache.

python benchmarks/commands.py
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from ckptd_client import Client
from measure import evict, in_ms, machine, print_table
from workload import Training

SHAPES = ("gpt2", "experts")
COMMANDS = (
    "ls ROOT",
    "show LAST",
    "status",
    "pin LAST",
    "prune ROOT --keep-last 1 --dry-run",
    "recover ROOT",
    "verify LAST",
    "diff FIRST LAST",
    "convert LAST OUT --to hf",
    "average FIRST LAST -o OUT",
)


def time_commands(shape: str, folder: Path, rounds: int) -> list[str]:
    training = Training(shape, torch.device("cpu"))
    places = {"ROOT": folder / "root", "OUT": folder / "out"}
    readings: dict[str, list[float]] = {command: [] for command in COMMANDS}
    with Client(places["ROOT"]) as client:
        for step, name in enumerate(("FIRST", "LAST")):
            training.step()
            places[name] = client.save_async(step, training.state).result().path
        for command in COMMANDS * rounds:
            evict(folder)
            words = [places.get(word, word) for word in command.split()]
            start = time.perf_counter()
            ended = subprocess.run([sys.executable, "-m", "ckptd_cli", *words], capture_output=True)
            readings[command].append(time.perf_counter() - start)
            if ended.returncode != command.startswith("diff"):
                raise RuntimeError(f"ckpt {command} failed: {ended.stderr.decode()}")
            shutil.rmtree(places["OUT"], ignore_errors=True)
    return list(map(in_ms, readings.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    columns = [[f"`ckpt {command.split()[0]}`" for command in COMMANDS]]
    for shape in SHAPES:
        with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
            columns.append(time_commands(shape, Path(folder), arguments.rounds))
    print(json.dumps(machine(torch.device("cpu"))))
    print_table(["Command", *(f"`{s}`, ms" for s in SHAPES)], list(zip(*columns, strict=True)))


if __name__ == "__main__":
    main()

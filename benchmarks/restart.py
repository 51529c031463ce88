"""How long a restarted trainer takes to resume from the daemon's memory, against a bare copy.

python benchmarks/restart.py
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import torch

from ckptd_client import Client, load
from measure import evict, in_ms, machine, print_table
from workload import Training, tensors_in


class CrashError(Exception):
    """The daemon takes a trainer that leaves `with` on an exception for a dead one."""


def timed(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def save_and_crash(client: Client, training: Training) -> None:
    """Leave a checkpoint, and its snapshot in the daemon's memory."""
    with suppress(CrashError), client:
        client.save_async(0, training.state)
        raise CrashError


def resume_from_memory(client: Client, training: Training) -> None:
    from_memory = client.resume(training.state).bytes_from_memory
    if from_memory < training.nbytes * 0.99:
        raise AssertionError(f"only {from_memory} of {training.nbytes} bytes came from memory")


def compare(root: Path, training: Training, rounds: int) -> dict[str, list[float]]:
    state, device, tensors = training.state, training.device, tensors_in(training.state_dict())
    copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    ways: dict[str, Callable[[Client], object]] = {
        "bare-copy": lambda _: torch._foreach_copy_(tensors, copies),
        "resume from memory": lambda client: resume_from_memory(client, training),
        "load from storage": lambda _: load(root, state),
    }
    save_and_crash(Client(root), training)
    readings: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(1 + rounds):
        for name in random.Random(number).sample(list(ways), len(ways)):
            evict(root)
            # Each new Client has to map the memory anew, as a new process would.
            with Client(root) as client:
                readings[name].append(timed(partial(ways[name], client), device))
    with Client(root) as client:
        client.save_async(1, {"done": True})  # The daemon then lets go of the memory.
    return {name: seconds[1:] for name, seconds in readings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    arguments = parser.parse_args()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    rows = []
    for shape in ("gpt2", "experts"):
        with tempfile.TemporaryDirectory(dir=arguments.dir) as root:
            readings = compare(Path(root), Training(shape, arguments.device), arguments.rounds)
        bare = median(readings["bare-copy"])
        rows += [[shape, n, in_ms(s), f"{median(s) / bare:.2f}x"] for n, s in readings.items()]
    print(json.dumps(machine(arguments.device)))
    print_table(["State", "Way", "Time, ms", "Against a bare copy"], rows)


if __name__ == "__main__":
    main()

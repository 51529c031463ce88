"""How much training time each checkpoint costs, for ckptd and its peers.

    python benchmarks/stall.py
    torchrun --standalone --nproc-per-node 8 benchmarks/stall.py --model gpt2-xl --parallel fsdp

docs/benchmarks.md explains the method and each column.
"""

import argparse
import json
import os
import random
import shutil
import tempfile
import time
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from measure import (
    cpu_seconds,
    family,
    in_ms,
    keep_heap,
    machine,
    memory_bytes,
    over_ranks,
    print_table,
    release_memory,
    sampling_memory,
    warm_pages,
)
from systems import SYSTEMS, System, default_systems
from workload import SIZES, Training, join_world


@dataclass
class Result:
    """Times are in seconds, one for each round."""

    kind: str
    lost: list[float] = field(default_factory=list)
    blocked: list[float] = field(default_factory=list)
    durable: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    first_lost: float = 0.0
    peak_bytes: float = 0.0
    helper_bytes: float = 0.0


def trial(system: System, number: int, result: Result) -> None:
    """Train from a save until it is durable, then for as many steps again without one."""
    training = system.training
    processes = family()
    if system.kind == "peer" or number == 0:
        warm_pages(2 * training.nbytes // dist.get_world_size())
    for _ in range(1 if training.device.type == "cpu" else 10):
        training.step()  # Absorbs what the last clean-up disturbed.
    over_ranks(0)
    cpu_start, start = cpu_seconds(processes), time.perf_counter()
    future = system.save(number)
    ends = [returned := time.perf_counter()]
    if future:
        future.add_done_callback(lambda _: ends.append(time.perf_counter()))
    steps, is_pending = 0, True
    while is_pending:
        training.step(system.guard)
        steps += 1
        is_pending = bool(over_ranks(bool(future) and len(ends) == 1))
    with_save = time.perf_counter() - start

    cpu_middle, middle = cpu_seconds(processes), time.perf_counter()
    for _ in range(steps):
        training.step()
        over_ranks(0)
    without = time.perf_counter() - middle
    extra_cpu = 2 * cpu_middle - cpu_start - cpu_seconds(processes)

    if future:
        future.result()
    result.lost.append(over_ranks(with_save) - over_ranks(without))
    result.blocked.append(over_ranks(returned - start))
    result.durable.append(over_ranks(ends[-1] - start))
    result.cpu.append(over_ranks(extra_cpu, dist.ReduceOp.SUM))
    result.step.append(without / steps)
    if dist.get_rank() == 0:
        shutil.rmtree(system.root / str(number), ignore_errors=True)
        os.sync()


def start(name: str, training: Training, root: Path) -> tuple[System, Result]:
    """Set a system up, and take its first save and its memory apart from the timed rounds."""
    release_memory()
    known = family()
    with sampling_memory(known) as before:
        training.step()
    system = SYSTEMS[name](training, root / name)
    result, warm_up = Result(system.kind), Result(system.kind)
    trial(system, 0, warm_up)
    result.first_lost = warm_up.lost[0]
    release_memory()
    with sampling_memory(family()) as during:
        trial(system, 1, warm_up)
    helpers = [process for process in family() if process not in known]
    result.peak_bytes = over_ranks(max(during) - max(before), dist.ReduceOp.SUM)
    result.helper_bytes = over_ranks(memory_bytes(helpers, "uss"), dist.ReduceOp.SUM)
    return system, result


def report(results: dict[str, Result]) -> None:
    peers = {name: median(r.lost) for name, r in results.items() if r.kind == "peer"}
    print_table(
        [
            *("System", "Lost, ms", "Blocked, ms", "Durable, ms", "First save lost, ms"),
            *("CPU, s", "Peak memory, MB", "Helpers' own, MB"),
        ],
        [
            [
                *(name, in_ms(r.lost), in_ms(r.blocked), in_ms(r.durable)),
                *(f"{r.first_lost * 1000:.0f}", f"{median(r.cpu):.2f}"),
                *(f"{r.peak_bytes / 1e6:.0f}", f"{r.helper_bytes / 1e6:.0f}"),
            ]
            for name, r in results.items()
        ],
    )
    best = min(peers, key=peers.__getitem__, default=None)
    for name, result in results.items():
        if best and result.kind == "ckptd":
            lost = median(result.lost)
            ratio = f"{peers[best] / lost:.1f}x as much as" if lost > 0 else "more than"
            print(f"The best peer, {best}, loses {ratio} {name}.")
    if {"ckptd", "bare-copy"} <= results.keys():
        ratio = median(results["ckptd"].blocked) / median(results["bare-copy"].blocked)
        print(f"ckptd blocks for {ratio:.2f}x a bare copy.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--model", choices=SIZES, default="gpt2")
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--batch", type=int, help="default: 1 on the CPU, 8 on a GPU")
    parser.add_argument("--length", type=int, help="default: 32 on the CPU, 1024 on a GPU")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEMS, metavar="NAME", help=", ".join(SYSTEMS)
    )
    parser.add_argument("--dir", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--json", type=Path, help="also write every reading to this file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", module="torch")
    keep_heap()
    device = join_world(arguments.device)
    batch, length = (8, 1024) if device.type == "cuda" else (1, 32)
    batch, length = arguments.batch or batch, arguments.length or length
    training = Training(arguments.model, device, batch, length, arguments.parallel)
    for _ in range(5):
        training.step()
    arguments.dir.mkdir(parents=True, exist_ok=True)
    folder = [tempfile.mkdtemp(prefix="stall-", dir=arguments.dir) if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    systems: dict[str, System] = {}
    results: dict[str, Result] = {}
    try:
        for name in arguments.systems or default_systems(device.type):
            systems[name], results[name] = start(name, training, Path(folder[0]))
        for number in range(2, 2 + arguments.rounds):
            for name in random.Random(number).sample(list(systems), len(systems)):
                trial(systems[name], number, results[name])
    finally:
        for system in systems.values():
            system.close()
        if dist.get_rank() == 0:
            shutil.rmtree(folder[0])
    if dist.get_rank() == 0:
        setting = {
            **machine(device),
            "model": arguments.model,
            "bytes": training.nbytes,
            "ranks": dist.get_world_size(),
            "parallel": arguments.parallel,
            "batch": batch,
            "length": length,
            "step_ms": round(median(s for r in results.values() for s in r.step) * 1000, 1),
        }
        print(json.dumps(setting))
        report(results)
        if arguments.json:
            readings = {name: asdict(result) for name, result in results.items()}
            arguments.json.write_text(json.dumps({"setting": setting, "systems": readings}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""How much training time each checkpoint costs, for ckptd and its peers.

    python benchmarks/stall.py --shape experts
    torchrun --standalone --nproc-per-node 8 benchmarks/stall.py --shape gpt2-xl --parallel fsdp

docs/benchmarks.md explains the method and each column. gpu_stall.py has the method on a GPU.
"""

import argparse
import json
import os
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from statistics import median

import psutil
import torch.distributed as dist

import gpu_measure
import gpu_stall
from measure import (
    WarmPages,
    cpu_seconds,
    family,
    in_ms,
    machine,
    over_ranks,
    print_table,
    release_memory,
)
from system import System, TimedSave
from systems import DEFAULT_SYSTEMS, SYSTEMS, installed
from workload import Training, arena, parser_for

# The steps without a save last as long as those with one, within these bounds.
_BASELINE_SECONDS = (0.3, 1.5)
# After the first round, a peer goes on only if it is this close to the best at something.
_CONTENDING = 1.35
_numbers = count()


@dataclass
class Result:
    """Times are in seconds for each save, with one reading for each round."""

    kind: str
    overlaps: bool
    reshards: bool
    lost: list[float] = field(default_factory=list)
    blocked: list[float] = field(default_factory=list)
    durable: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)


def trial(system: System, saves: int, result: Result) -> None:
    """Save at each of some steps and train until all is durable. Then train with no save."""
    training, processes = system.training, family()
    over_ranks(0)
    timed: list[TimedSave] = []
    steps, is_pending = 0, True
    cpu_start, start = cpu_seconds(processes), time.perf_counter()
    while is_pending:
        if len(timed) < saves:
            if timed and not system.queues:
                timed[-1].wait()
            timed.append(TimedSave(system, folder := system.root / str(next(_numbers))))
        training.step(system.guard)
        steps += 1
        is_pending = bool(over_ranks(len(timed) < saves or timed[-1].end is None))
    with_save = over_ranks(time.perf_counter() - start)
    cpu_middle, middle = cpu_seconds(processes), time.perf_counter()
    plain_steps, seconds, (least, most) = 0, 0.0, _BASELINE_SECONDS
    while seconds < least or (plain_steps < steps and seconds < most):
        training.step()
        plain_steps += 1
        seconds = over_ranks(time.perf_counter() - middle)
    plain_cpu = (cpu_seconds(processes) - cpu_middle) * steps / plain_steps

    for each in timed:
        each.wait()
    result.step.append(seconds / plain_steps)
    result.blocked.append(over_ranks(median(each.returned - each.start for each in timed)))
    # The call is the least that can be lost, and with nothing in the background it is all.
    lost = (with_save - steps * result.step[-1]) / saves
    result.lost.append(max(lost if timed[0].future else 0, result.blocked[-1]))
    result.durable.append(over_ranks(median(each.end - each.start for each in timed)))
    result.cpu.append(over_ranks(cpu_middle - cpu_start - plain_cpu, dist.ReduceOp.SUM) / saves)
    system.remove_saves(folder)
    over_ranks(0)


def is_contender(result: Result, results: list[Result]) -> bool:
    peers = [other for other in results if other.kind == "peer"]
    if result.kind != "peer":
        return True
    lost = min(median(p.lost) for p in peers if p.overlaps == result.overlaps)
    durable = min((median(p.durable) for p in peers if p.reshards), default=0)
    return min(result.lost) <= max(lost * _CONTENDING, lost + result.step[0] / 4) or (
        result.reshards and min(result.durable) <= durable * (1 + _CONTENDING) / 2
    )


def heats(names: list[str], training: Training) -> Iterator[list[str]]:
    """As many systems at once as have room for their buffers, beside the page cache."""
    share = training.nbytes * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    share //= 1 if training.is_replicated else dist.get_world_size()
    size = max(int(-over_ranks(-psutil.virtual_memory().available) // share) - 1, 1)
    holders = 0
    heat: list[str] = []
    for name in names:
        holds = name not in ("torch.save", "safetensors", "dcp-sync", "torchsnapshot")
        if holds and holders == size:
            yield heat
            heat, holders = [], 0
        heat.append(name)
        holders += holds
    yield heat


def race(training: Training, folder: Path, arguments: argparse.Namespace) -> dict[str, Result]:
    results: dict[str, Result] = {}
    pages = WarmPages(training.page_cache_bytes)

    def run(system: System, saves: int, result: Result) -> None:
        training.step()  # Absorbs what the last clean-up disturbed.
        with pages.lent() if system.kind == "peer" else nullcontext():
            trial(system, saves, result)

    names = random.Random(0).sample(arguments.systems, len(arguments.systems))
    for heat in heats(names, training):
        with ExitStack() as stack:
            systems = {}
            for name in heat:
                system = systems[name] = SYSTEMS[name](training, folder / name)
                stack.callback(system.close)
                run(system, min(arguments.saves, 2), Result("", False, False))  # Allocates.
                results[name] = Result(system.kind, system.overlaps, system.reshards)
            for number in range(arguments.rounds):
                for name in random.Random(number).sample(heat, len(heat)):
                    rivals = [result for result in results.values() if result.lost]
                    if not number or arguments.all or is_contender(results[name], rivals):
                        run(systems[name], arguments.saves, results[name])
        del systems, system
        release_memory()
        if dist.get_rank() == 0:
            for name in heat:
                shutil.rmtree(folder / name, ignore_errors=True)
    return {name: results[name] for name in arguments.systems}


def rows_of(results: dict[str, Result]) -> tuple[list[str], list[list[str]]]:
    headings = ["System", "Lost, ms", "Blocked, ms", "Durable, ms", "CPU, s"]
    return headings, [
        [
            *(name, in_ms(r.lost), in_ms(r.blocked), in_ms(r.durable)),
            f"{median(r.cpu):.2f}",
        ]
        for name, r in results.items()
    ]


def main() -> None:
    parser = parser_for(__doc__, rounds=9)
    parser.add_argument("--saves", type=int, default=1, help="at this many steps in a row")
    parser.add_argument("--all", action="store_true", help="keep slow peers in every round")
    parser.add_argument("--full-device", action="store_true", help="with the GPU's memory filled")
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEMS, default=DEFAULT_SYSTEMS, metavar="NAME"
    )
    gpu_measure.add_options(parser)
    arguments = parser.parse_args()
    if arguments.full_device and arguments.device != "cuda":
        parser.error("--full-device needs a GPU")
    if arguments.saves > 1 and arguments.device == "cuda":
        parser.error("--saves needs --device cpu")
    with arena(arguments) as (device, folder):
        arguments.systems = installed(arguments.systems)
        if device.type == "cuda":
            gpu_stall.run(arguments, device, folder)
            return
        training = Training(arguments.shape, device, arguments.parallel, arguments.plain)
        for _ in range(4):
            training.step()
        results = race(training, folder, arguments)
        if dist.get_rank() == 0:
            step = median(seconds for result in results.values() for seconds in result.step)
            setting = machine(device) | training.describe() | {"step_ms": round(step * 1000, 1)}
            print(json.dumps(setting))
            print_table(*rows_of(results))
            if arguments.json:
                readings = {name: asdict(result) for name, result in results.items()}
                arguments.json.write_text(json.dumps({"setting": setting, "systems": readings}))


if __name__ == "__main__":
    main()

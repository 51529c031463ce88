"""`stall.py` on a GPU, where each step is timed with device events.

A save costs a few milliseconds and takes many steps to become durable, so the noise of those steps
can exceed the loss. It is therefore measured over two windows, both of which begin at the call:

    short    until the step after the one in which staging ends
    whole    until the save is durable
"""

import argparse
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import gpu_report
import peers
from gpu_measure import WARM_STEPS, mark, record, rounds_until, seconds_between, training_for
from measure import over_ranks, release_memory
from system import System, TimedSave
from systems import SYSTEMS
from workload import Training

# On each side of a save.
_PLAIN_STEPS = 4
_FULL_DEVICE_SPARE_BYTES = 512 << 20
_STAGING, _WRITING, _DURABLE = range(3)


@dataclass
class Result:
    """Times are in seconds. All but `plain_steps` have one reading for each round."""

    kind: str
    short: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)
    short_steps: list[int] = field(default_factory=list)
    whole_steps: list[int] = field(default_factory=list)
    blocked: list[float] = field(default_factory=list)
    durable: list[float] = field(default_factory=list)
    scratch_bytes: list[float] = field(default_factory=list)
    plain_steps: list[float] = field(default_factory=list)


class TimedSteps:
    """Consecutive steps. The first also counts what was done since this was made."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._events = [mark()]

    def run(
        self,
        guard: Callable[[], AbstractContextManager[Any]] = nullcontext,
        progress: Callable[[], int] = int,
    ) -> int:
        """Run one step, and return the least `progress` that any rank has made by its end."""
        self._training.step(guard)
        least = int(over_ranks(progress(), dist.ReduceOp.MIN))
        self._events.append(mark())
        return least

    def seconds(self) -> list[float]:
        return [seconds_between(*pair) for pair in pairwise(self._events)]


def plain_steps(training: Training) -> list[float]:
    steps = TimedSteps(training)
    for _ in range(_PLAIN_STEPS):
        steps.run()
    return steps.seconds()


def progress_of(save: TimedSave) -> int:
    if save.end is not None:
        return _DURABLE
    # Only ckptd's staging can outlast a step. The peers' ends before the optimizer's step.
    staged = getattr(save.future, "staged", None)
    return _STAGING if staged and not staged.done() else _WRITING


def trial(system: System, folder: Path, result: Result, idle_bytes: int) -> None:
    """Save, train until that is durable, and then time plain steps again."""
    training = system.training
    steps = TimedSteps(training)
    save = TimedSave(system, folder)
    scratch_bytes = torch.cuda.memory_allocated() - idle_bytes
    progress: list[int] = []
    while len(progress) < 2 or progress[-2] == _STAGING or progress[-1] != _DURABLE:
        progress.append(steps.run(system.guard, lambda: progress_of(save)))
    save.wait()
    with_save, short_steps = steps.seconds(), progress.count(_STAGING) + 2

    # Training goes on during the clean-up, since a GPU that has been idle runs faster for a while.
    with ThreadPoolExecutor(1) as thread:
        removal = thread.submit(system.remove_saves, folder)
        while not steps.run(progress=removal.done):
            pass
        removal.result()
    result.plain_steps += plain_steps(training)

    plain = median(result.plain_steps[-2 * _PLAIN_STEPS :])
    result.short.append(over_ranks(sum(with_save[:short_steps]) - short_steps * plain))
    result.whole.append(over_ranks(sum(with_save) - len(with_save) * plain))
    result.short_steps.append(short_steps)
    result.whole_steps.append(len(with_save))
    result.blocked.append(over_ranks(save.returned - save.start))
    result.durable.append(over_ranks(save.end - save.start))
    result.scratch_bytes.append(over_ranks(scratch_bytes))


def measure(name: str, training: Training, root: Path, deadline: float, rounds: int) -> Result:
    idle_bytes = torch.cuda.memory_allocated()
    with closing(SYSTEMS[name](training, root)) as system:
        for _ in range(WARM_STEPS if system.kind == "ckptd" else 0):
            training.step()
        system.prepare()
        for _ in range(2):  # The GPU was idle meanwhile.
            training.step()
        result = Result(system.kind, plain_steps=plain_steps(training))
        for number in rounds_until(deadline, rounds):
            trial(system, root / str(number + 1), result, idle_bytes)
    if dist.get_rank() == 0:
        shutil.rmtree(root, ignore_errors=True)
    release_memory()
    return result


def fill_device(training: Training) -> torch.Tensor:
    """Leave training what it reserves at its peak, and little more."""
    torch.cuda.empty_cache()
    for _ in range(2):
        training.step()
    free, _ = torch.cuda.mem_get_info(training.device)
    nbytes = max(free - _FULL_DEVICE_SPARE_BYTES, 0)
    return torch.empty(nbytes, dtype=torch.uint8, device=training.device)


def runnable(names: list[str], training: Training) -> list[str]:
    if peers.fits_in_shared_memory(training):
        return names
    skipped = [name for name in names if name.startswith("dcp-process")]
    for name in skipped if dist.get_rank() == 0 else ():
        print(f"Skipping {name}, since /dev/shm has no room for the state.")
    return [name for name in names if name not in skipped]


def run(arguments: argparse.Namespace, device: torch.device, folder: Path) -> None:
    """Measure one system after another, each for its share of the time that is left."""
    deadline = time.monotonic() + arguments.seconds
    training = training_for(arguments, device)
    _filler = fill_device(training) if arguments.full_device else None
    training.step()
    free_bytes, _ = torch.cuda.mem_get_info(device)
    names = runnable(arguments.systems, training)
    # ckptd's loss is closest to the noise, so it needs the most rounds.
    shares = [2 if name.startswith("ckptd") else 1 for name in names]
    results = {}
    for number, name in enumerate(names):
        now = time.monotonic()
        until = now + (deadline - now) * shares[number] / sum(shares[number:])
        results[name] = asdict(measure(name, training, folder / name, until, arguments.rounds))
        if dist.get_rank() == 0:
            print(f"Measured {name} in {time.monotonic() - now:.0f} s.")
            readings = record(arguments, training, results, free_bytes=free_bytes)
    if results and dist.get_rank() == 0:
        print(gpu_report.stall(readings))

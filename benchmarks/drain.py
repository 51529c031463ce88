"""On a GPU: how fast a snapshot drains from scratch to the host, beside three kinds of trainer.

    python benchmarks/drain.py
    CUDA_DEVICE_MAX_CONNECTIONS=1 python benchmarks/drain.py

The drain lasts from the end of the capture, when the compute stream is released, to `save.staged`.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import torch

import gpu_report
from gpu_measure import (
    WARM_STEPS,
    add_options,
    mark,
    pinned_copies,
    record,
    rounds_until,
    seconds_between,
    training_for,
)
from ours import Ckptd
from workload import Training, arena, parser_for

_PAUSE_SECONDS = 0.001
# A trainer runs until the list of end times has one, and returns any readings of its own.
Trainer = Callable[[Training, list[float]], dict[str, float]]


def item_seconds(loss: torch.Tensor) -> float:
    start = time.perf_counter()
    loss.add(1).item()
    return time.perf_counter() - start


def idle(training: Training, ends: list[float]) -> dict[str, float]:
    """Sleep, but for an `item()` each millisecond, which shares the copy engine with the drain."""
    loss, waits = torch.ones((), device=training.device), []
    torch.cuda.current_stream().synchronize()  # The capture is a cost apart.
    while not ends or not waits:
        waits.append(item_seconds(loss))
        time.sleep(_PAUSE_SECONDS)
    return {"slowest_item": max(waits)}


def train(training: Training, ends: list[float]) -> dict[str, float]:
    while not ends:
        training.step()
    return {}


def hold_the_gil(training: Training, ends: list[float]) -> dict[str, float]:
    while not ends:
        pass
    return {}


TRAINERS: dict[str, Trainer] = {
    "an idle trainer": idle,
    "a training step": train,
    "a pure-Python loop": hold_the_gil,
}


def one_save(system: Ckptd, folder: Path, trainer: Trainer) -> dict[str, float]:
    system.training.step()  # So that no save repeats the last.
    # This event ties the device's clock to the host's.
    called = mark()
    called.synchronize()
    start, ends = time.perf_counter(), []
    save: Any = system.save(folder)
    released = mark()
    save.staged.add_done_callback(lambda _: ends.append(time.perf_counter()))
    readings = trainer(system.training, ends)
    save.result()
    system.remove_saves(folder)
    capture = seconds_between(called, released)
    return readings | {"capture": capture, "seconds": ends[0] - start - capture}


def main() -> None:
    parser = parser_for(__doc__, rounds=5)
    add_options(parser)
    parser.set_defaults(shape="gpt2-medium")
    arguments = parser.parse_args()
    if arguments.device != "cuda":
        parser.error("this needs a GPU")
    deadline = time.monotonic() + arguments.seconds
    with arena(arguments) as (device, folder):
        training = training_for(arguments, device)
        quiet_item = median(item_seconds(torch.ones((), device=device)) for _ in range(100))
        results = {"bare pinned copy": {"seconds": pinned_copies(training, True, arguments.rounds)}}
        # With scratch for every part, or some would be copied before the drain begins.
        with closing(Ckptd(training, folder, max_device_bytes=2 * training.nbytes)) as system:
            for _ in range(WARM_STEPS):
                training.step()
            start = time.perf_counter()
            system.prepare()
            setting = {"prepare": time.perf_counter() - start, "quiet_item": quiet_item}
            turns = list(TRAINERS) * arguments.rounds
            for number in rounds_until(deadline, len(turns), least=len(TRAINERS)):
                result = results.setdefault(f"ckptd, beside {turns[number]}", defaultdict(list))
                found = one_save(system, folder / str(number), TRAINERS[turns[number]])
                for column, value in found.items():
                    result[column].append(value)
                readings = record(arguments, training, results, **setting)
    print(gpu_report.drain(readings))


if __name__ == "__main__":
    main()

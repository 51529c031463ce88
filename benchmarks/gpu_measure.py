"""What the GPU benchmarks share: their options, device events, and a budget of time."""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import torch

from measure import machine, over_ranks
from workload import Training

_PINNED_BYTES = 1 << 30
# ckptd takes no scratch until it has seen a few of the optimizer's steps.
WARM_STEPS = 4


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("on a GPU")
    group.add_argument("--step-ms", type=int, default=400, help="by gradient accumulation")
    group.add_argument("--seconds", type=int, default=3600, help="start no more rounds after this")


def training_for(arguments: argparse.Namespace, device: torch.device) -> Training:
    training = Training(
        arguments.shape, device, arguments.parallel, arguments.plain, arguments.tokens
    )
    training.lengthen_step(arguments.step_ms / 1000)
    return training


def mark() -> torch.cuda.Event:
    """Record an event that notes when the device has done all that is queued so far."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return start.elapsed_time(end) / 1000


def rounds_until(deadline: float, most: int, least: int = 1) -> Iterator[int]:
    """Count rounds, alike on all ranks, for as long as half of another fits before the deadline."""
    for number in range(most):
        start = time.monotonic()
        yield number
        now = time.monotonic()
        if over_ranks(now + (now - start) / 2 > deadline) and number + 1 >= least:
            return


def pinned_copies(training: Training, to_host: bool, rounds: int) -> list[float]:
    """Time bare copies of as many bytes as the state has. They reuse one small pinned buffer."""
    size = min(training.nbytes, _PINNED_BYTES)
    host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
    on_device = torch.zeros(size, dtype=torch.uint8, device=training.device)
    target, source = (host, on_device) if to_host else (on_device, host)
    readings = []
    for _ in range(1 + rounds):
        start = mark()
        for left in range(training.nbytes, 0, -size):
            target[:left].copy_(source[:left], non_blocking=True)
        readings.append(seconds_between(start, mark()))
    return readings[1:]


def record(
    arguments: argparse.Namespace, training: Training, systems: dict[str, Any], **setting: Any
) -> dict[str, Any]:
    """Return the readings so far, and write them to --json, where a later failure leaves them."""
    setting |= machine(training.device) | training.describe() | {"shape": arguments.shape}
    readings = {"setting": setting, "systems": systems}
    if arguments.json:
        arguments.json.write_text(json.dumps(readings))
    return readings

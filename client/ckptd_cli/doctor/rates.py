"""Timing saves that all ranks make together: the copy, the drain and the disk."""

import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, cast

import torch

from ckptd_cli.doctor import devices
from ckptd_cli.doctor.clients import Clients
from ckptd_cli.doctor.findings import Finding, ok
from ckptd_client import Client, PerRank
from ckptd_client.ranks import Ranks

_TENSORS = 32


class _Timing(NamedTuple):
    """One rank's save, in seconds. The last two count from the start of the copy."""

    nbytes: int
    call: float
    stall: float
    staged: float
    durable: float


def check_rates(clients: Clients, device: torch.device) -> Iterator[Finding]:
    """All that can fail on one rank runs in `Ranks.each`, which raises it on all of them."""
    ranks = Ranks(clients.world.group)
    tensors: list[torch.Tensor] = []

    def choose_size() -> int:
        devices.select(device)
        return clients.state_bytes(device)

    def allocate(nbytes: int) -> None:
        length = max(nbytes // _TENSORS // torch.float32.itemsize, 1)
        tensors.extend(torch.rand(length, device=device) for _ in range(_TENSORS))

    ranks.each(partial(allocate, min(ranks.each(choose_size))))
    is_gpu = device.type == "cuda"
    timings = _measure(clients, tensors, devices.AMPLE_SCRATCH_BYTES)
    # A rank that lacks a GPU must still take part.
    straight = _measure(clients, tensors, 0) if any(ranks.each(lambda: is_gpu)) else []

    own = timings[ranks.rank]
    if is_gpu:
        yield _stall("Copy to scratch", own)
        yield _stall("Copy without scratch", straight[ranks.rank])
        yield ok(
            "Drain from scratch to the host, behind training: {drain_bytes_per_second}.",
            drain_bytes_per_second=own.nbytes / own.staged,
        )
    else:
        yield _stall("Copy to shared memory", own)
    total, seconds = sum(each.nbytes for each in timings), max(each.durable for each in timings)
    yield ok(
        "Disk: {disk_bytes_per_second}. {total_bytes} from {ranks} rank(s) was committed "
        "{commit_seconds} after the copy began.",
        disk_bytes_per_second=total / seconds,
        total_bytes=total,
        ranks=ranks.size,
        commit_seconds=seconds,
    )


def _stall(route: str, timing: _Timing) -> Finding:
    if timing.stall <= 0:
        return ok(f"{route}: the stall was too short to time.")
    return ok(
        f"{route}: {{copy_bytes_per_second}}. Training stalls {{stall_for_each_gb_seconds}} for "
        "each GB. With {state_bytes}, the call took {call_seconds}.",
        copy_bytes_per_second=timing.nbytes / timing.stall,
        stall_for_each_gb_seconds=timing.stall / timing.nbytes * 1e9,
        state_bytes=timing.nbytes,
        call_seconds=timing.call,
    )


def _measure(clients: Clients, tensors: list[torch.Tensor], scratch_bytes: int) -> list[_Timing]:
    """Return every rank's timing of a save that follows `prepare` and a warm-up save."""
    with clients.open("rates", max_device_bytes=scratch_bytes) as client:
        client.ranks.each(lambda: client.prepare({"tensors": PerRank(tensors)}))
        client.ranks.each(lambda: _time_save(clients, client, 1, tensors))
        return client.ranks.each(lambda: _time_save(clients, client, 2, tensors))


def _time_save(clients: Clients, client: Client, step: int, tensors: list[torch.Tensor]) -> _Timing:
    clients.watchdog.progress()
    for tensor in tensors:
        tensor.add_(1)  # The daemon would not write unchanged bytes again.
    timer = _GpuTimer(tensors[0].device) if tensors[0].device.type == "cuda" else None
    called_at = time.monotonic()
    save = client.save_async(step, {"tensors": PerRank(tensors)})
    if timer:
        timer.stop()
    clients.wait(save)
    times = (save.blocked_seconds, save.staged_seconds, save.durable_seconds)
    call, staged, durable = cast(tuple[float, float, float], times)
    began_at, stall = timer.read() if timer else (called_at, call)
    delay = max(began_at - called_at, 0)
    return _Timing(save.nbytes, call, stall, staged - delay, durable - delay)


class _GpuTimer:
    """Times how long the compute stream is held up, from now until `stop`.

    The stream is first kept busy, as in training. On an idle one the host's call would count too.
    """

    def __init__(self, device: torch.device) -> None:
        self._origin, self._start, self._end = (
            torch.cuda.Event(enable_timing=True) for _ in range(3)
        )
        torch.cuda.synchronize(device)
        # An idle stream reaches an event at once, which ties the device's clock to the host's.
        self._origin_at = time.monotonic()
        self._origin.record()
        devices.keep_busy(device)
        self._start.record()

    def stop(self) -> None:
        self._end.record()

    def read(self) -> tuple[float, float]:
        """Return when the wait began, by the host's clock, and how long it was, in seconds."""
        self._end.synchronize()
        began_at = self._origin_at + self._origin.elapsed_time(self._start) / 1e3
        return began_at, self._start.elapsed_time(self._end) / 1e3

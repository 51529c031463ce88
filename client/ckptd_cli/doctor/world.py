"""The ranks that run the command together, and keeping them in step whatever fails on one."""

import os
import platform
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist

from ckptd_cli import output
from ckptd_cli.doctor.findings import Finding, Located, describe, failed, locate, ok
from ckptd_cli.doctor.watchdog import Watchdog
from ckptd_client.ranks import Group, Ranks

T = TypeVar("T")
Check = Callable[[], Iterable[Finding]]

_NETWORK_REMEDY = (
    "See that every rank is running and can reach MASTER_ADDR, and set GLOO_SOCKET_IFNAME to the "
    "interface that joins the nodes."
)


class Passed(NamedTuple):
    here: bool
    everywhere: bool


class World:
    """Every rank calls `check` and `gather` in the same order, and so has all ranks' findings.

    A rank that loses contact with the others goes on alone.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.size = int(os.environ.get("WORLD_SIZE", "1"))
        self.found: list[Located] = []
        # A signal that any rank has received.
        self.signal: int | None = None
        self.is_connected = self.size == 1
        # For collectives inside checks. One that hangs there leaves the default group usable.
        self.group: Group = None
        # The CPU affinity of each rank on this node.
        self.neighbours = {self.rank: os.sched_getaffinity(0)}
        self._watchdog = watchdog

    def connect(self, seconds: float) -> None:
        def join() -> Iterable[Finding]:
            with self._watchdog.suspended():
                dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))
                self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
            self.is_connected = True
            yield ok("All ranks reach each other over gloo.")

        if self.size > 1:
            self.check("ranks", join, _NETWORK_REMEDY)
            places = self.gather((platform.node(), self.rank, os.sched_getaffinity(0)))
            self.neighbours = {rank: cpus for node, rank, cpus in places if node == platform.node()}

    def check(self, name: str, check: Check, remedy: str, device: str | None = None) -> Passed:
        """Run a check on every rank, unless a signal has come, and return where it passed.

        `remedy` is the advice for an exception or a hang.
        """
        if self.signal:
            return Passed(here=False, everywhere=False)
        if self.rank == 0 and output.errors.is_terminal:
            output.errors.print(f"Checking {name} {device or ''}", style="dim")
        return self.run(name, check, remedy, device)

    def run(self, name: str, check: Check, remedy: str, device: str | None = None) -> Passed:
        """Do as `check` does, even after a signal."""
        found: list[Finding] = []

        def collect() -> None:
            for finding in check():
                found.append(finding)  # One by one, to keep those before a hang.

        try:
            self._watchdog.run(collect)
        except Exception as error:
            found.append(failed(describe(error), remedy))
        replies = self.gather((locate(name, self.rank, device, found), self._watchdog.signal))
        everyones = [each for located, _ in replies for each in located]
        if signals := [number for _, number in replies if number]:
            if not self.signal:  # The signal may be why the check failed.
                everyones = [each for each in everyones if each.finding.status != "failed"]
            self.signal = signals[0]
        self.found += everyones
        failing = {each.rank for each in everyones if each.finding.status in ("failed", "skipped")}
        return Passed(self.rank not in failing, self.is_connected and not failing)

    def gather(self, value: T) -> list[T]:
        """Return the value of every rank that can be reached."""
        if self.is_connected:
            try:
                return Ranks().each(lambda: value)
            except RuntimeError as error:
                self.is_connected = False
                lost = failed(f"Lost contact with other ranks. {describe(error)}", _NETWORK_REMEDY)
                self.found += locate("ranks", self.rank, None, [lost])
        return [value]

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

"""What Linux says about this host's memory and cores."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_SCARCE_FRACTION = 0.2
_FEW_CORES = 4


class _Level(NamedTuple):
    room: int
    limit: int


def membership(pid: int | str = "self") -> str:
    """The cgroups of a process. Its pages count against them even after its death."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cgroup").read_text()
    return ""


def available_bytes(cgroups: str, mount: Path = _CGROUPS) -> int:
    """Memory that can still be had, on the host and within the limits of these cgroups."""
    return min(level.room for level in _levels(cgroups, mount))


def is_memory_scarce(cgroups: str, mount: Path = _CGROUPS) -> bool:
    return any(room < limit * _SCARCE_FRACTION for room, limit in _levels(cgroups, mount))


def cores(mount: Path = _CGROUPS) -> int:
    """How many cores this process can keep busy, given its affinity and its cgroups' quotas."""
    return share_of_cores([os.sched_getaffinity(0)], mount)


def share_of_cores(affinities: Sequence[Set[int]], mount: Path = _CGROUPS) -> int:
    """This process's share of the cores. `affinities` are those of all the ranks on its node."""
    users = Counter(chain.from_iterable(affinities))
    share = sum(1 / max(users[cpu], 1) for cpu in os.sched_getaffinity(0))
    quota = min(_quotas(membership(), mount), default=math.inf)
    return max(round(min(share, quota / len(affinities))), 1)


def has_few_cores() -> bool:
    """Whether the daemon's work has to take cores from training."""
    return len(os.sched_getaffinity(0)) <= _FEW_CORES


def cpus_near(device: Path) -> set[int]:
    """The CPUs we may use on a PCI device's NUMA node, or all we may use if there are none."""
    allowed, near = os.sched_getaffinity(0), set[int]()
    with suppress(OSError, ValueError):
        for span in (device / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            near.update(range(int(first), int(last or first) + 1))
    return (allowed & near) or allowed


def _levels(cgroups: str, mount: Path) -> Iterator[_Level]:
    host = psutil.virtual_memory()
    yield _Level(host.available, host.total)
    for line in cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, limit, usage, prefix = mount, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            top, limit, usage = mount / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            prefix = "total_"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (top / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # No such group here, or no limit on it.
                most = int((group / limit).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield _Level(most - int((group / usage).read_text()) + cache, most)


def _quotas(cgroups: str, mount: Path) -> Iterator[float]:
    """The CPU quota, in cores, of each of these cgroups and their ancestors that has one."""
    for line in cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            top, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = mount / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (top / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such group here, or no quota on it.
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period

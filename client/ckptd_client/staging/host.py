"""What Linux says about this host's memory: how much there is, and which is near a device."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def available_bytes(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> int:
    """Memory that can still be had, within the limits of this process's cgroups."""
    return min(psutil.virtual_memory().available, *_cgroup_room(membership, mount), 1 << 62)


def cpus_near(device: Path) -> set[int]:
    """The CPUs we may use on a PCI device's NUMA node, or all we may use if there are none."""
    allowed, near = os.sched_getaffinity(0), set[int]()
    with suppress(OSError, ValueError):
        for span in (device / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            near.update(range(int(first), int(last or first) + 1))
    return (allowed & near) or allowed


def _cgroup_room(membership: Path, mount: Path) -> Iterator[int]:
    for line in membership.read_text().splitlines() if membership.exists() else ():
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
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield int((group / limit).read_text()) - int((group / usage).read_text()) + cache

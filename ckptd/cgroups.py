"""Reading the CPU quotas and memory limits of cgroups, version 1 or 2."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MOUNT = Path("/sys/fs/cgroup")
# For version 2 and version 1: the files of the quota and its period.
_CPU_FILES = [("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
# Likewise: the limit, the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]
# Version 1 writes "no limit" as a number above this.
_LARGEST_LIMIT = 1 << 62
_LARGEST_FILE = 1 << 16


class Memory(NamedTuple):
    """Bytes that can still be had, counting the page cache, and bytes in all."""

    room: int
    limit: int


def folders(membership: str, controller: str, mount: Path = MOUNT) -> Iterator[Path]:
    """Yield the folders of a process's cgroup and of its ancestors, innermost first.

    `membership` is the text of /proc/PID/cgroup. In a container, some of them may not exist.
    """
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = mount / controller if controllers else mount
            own = Path(path.lstrip("/"))
            yield from (top / each for each in (own, *own.parents))


def cpu_quota(folder: Path) -> float:
    """Return a cgroup's quota in cores, which is infinite if it has none."""
    for files in _CPU_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(_read(folder / name) for name in files).split())
            if quota > 0:
                return quota / period
    return math.inf


def memory(folder: Path) -> Memory | None:
    """Return a cgroup's memory, or None if it has no limit or does not exist."""
    for limit_file, usage_file, prefix in _MEMORY_FILES:
        with suppress(OSError, ValueError, KeyError):
            if (limit := int(_read(folder / limit_file))) < _LARGEST_LIMIT:
                stat = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                return Memory(limit - int(_read(folder / usage_file)) + cache, limit)
    return None


def open_limited(membership: str, most: int) -> list[int]:
    """Open the folders of the innermost `most` cgroups that limit a process's memory."""
    fds: list[int] = []
    for folder in folders(membership, "memory"):
        if len(fds) < most and memory(folder):
            fds.append(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return fds


def is_removed(folder: Path) -> bool:
    """Whether a memory cgroup has gone. Its folder stays for as long as someone has it open."""
    return not os.path.exists(folder / "memory.stat")


def _read(path: Path) -> str:
    # The daemon reads folders that clients choose, and must not hang on a pipe in one.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, _LARGEST_FILE).decode()
    finally:
        os.close(fd)

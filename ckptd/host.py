"""What Linux says about this host's memory and cores."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil

from ckptd import cgroups

_SCARCE_FRACTION = 0.2


def membership() -> str:
    """Return the list of this process's cgroups, as the kernel writes it."""
    with suppress(OSError):
        return Path("/proc/self/cgroup").read_text()
    return ""


def available_bytes(groups: str, mount: Path = cgroups.MOUNT) -> int:
    """Memory that can still be had, on the host and within the limits of a `membership`."""
    return min(level.room for level in _levels(cgroups.folders(groups, "memory", mount)))


def snapshot_budget(ranks_on_node: int, held: int = 0) -> int:
    """The shared memory that a rank may hold now, the `held` bytes that it has included.

    If every rank takes its budget in turn, over a third of what was available stays free.
    """
    return (available_bytes(membership()) + held) // (ranks_on_node + 1)


def is_memory_scarce(groups: str, mount: Path = cgroups.MOUNT, others: Iterable[Path] = ()) -> bool:
    """Whether little is left on the host, under a `membership`, or in the cgroups at `others`."""
    levels = _levels([*cgroups.folders(groups, "memory", mount), *others])
    return any(room < limit * _SCARCE_FRACTION for room, limit in levels)


def cores(mount: Path = cgroups.MOUNT) -> int:
    """How many cores this process can keep busy, given its affinity and its cgroups' quotas."""
    return share_of_cores([os.sched_getaffinity(0)], mount)


def share_of_cores(affinities: Sequence[Set[int]], mount: Path = cgroups.MOUNT) -> int:
    """This process's share of the cores. `affinities` are those of all the ranks on its node."""
    users = Counter(chain.from_iterable(affinities))
    share = sum(1 / max(users[cpu], 1) for cpu in os.sched_getaffinity(0))
    quota = min(
        map(cgroups.cpu_quota, cgroups.folders(membership(), "cpu", mount)), default=math.inf
    )
    return max(round(min(share, quota / len(affinities))), 1)


def cpus_near(device: Path) -> set[int]:
    """The CPUs we may use on a PCI device's NUMA node, or all we may use if there are none."""
    allowed, near = os.sched_getaffinity(0), set[int]()
    with suppress(OSError, ValueError):
        for span in (device / "local_cpulist").read_text().split(","):
            first, _, last = span.partition("-")
            near.update(range(int(first), int(last or first) + 1))
    return (allowed & near) or allowed


def _levels(folders: Iterable[Path]) -> list[cgroups.Memory]:
    host = psutil.virtual_memory()
    return [cgroups.Memory(host.available, host.total), *filter(None, map(cgroups.memory, folders))]

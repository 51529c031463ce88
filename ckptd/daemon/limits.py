"""The memory limits that a rank's buffers count against, even after its death."""

import os
import weakref
from pathlib import Path

from ckptd import cgroups


class Limits:
    """The cgroups whose folders came with a rank's Hello.

    They are read through those descriptors, because in another container neither the rank's pid
    nor its paths mean anything. The descriptors close when this object is freed.
    """

    def __init__(self, fds: list[int], is_rank_visible: bool) -> None:
        """`fds` stay the caller's. `is_rank_visible` is whether it has a pid in our namespace."""
        self._is_rank_visible = is_rank_visible
        self.folders: list[Path] = []
        for fd in fds:
            weakref.finalize(self, os.close, ours := os.dup(fd))
            self.folders.append(Path(f"/proc/self/fd/{ours}"))

    def are_lost(self) -> bool:
        """Whether the rank's container has ended, and with it all that we knew of its limits.

        Its pages then count against a cgroup above the container, which we cannot see.
        """
        if self._is_rank_visible or not self.folders:
            return False
        return all(map(cgroups.is_removed, self.folders))

"""The threads that write and hash parts, and how many of them a host gets."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


def write_threads(cores: int) -> int:
    """Return the default. Writers mostly wait for storage, so even a small host gets several."""
    return min(max(cores // 2, 8), 64)


def hash_threads(cores: int) -> int:
    """Return the default. Each hasher keeps a core busy, so most cores are left to training."""
    return min(max(cores // 4, 2), 16)


class Workers:
    def __init__(self, writers: int, hashers: int) -> None:
        self.writing = ThreadPoolExecutor(writers)
        self.hashing = ThreadPoolExecutor(hashers, initializer=_never_preempt)


def _never_preempt() -> None:
    """Keep this thread from taking a core from the trainer when it wakes.

    The other threads run only briefly. Under this policy, on a host with no idle core, each step
    of a save would wait out a time slice.
    """
    with suppress(OSError):  # Some sandboxes forbid the call.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

"""Runs a Python command under a time limit, and leaves none of its processes behind."""

import ctypes
import os
import resource
import signal
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_LAST_WORDS_SECONDS = 5


def run_isolated(
    command: list[str], environment: dict[str, str], log: int, limit: float
) -> str | None:
    """Return how the command failed, or None. Its output goes to the descriptor `log`.

    The caller must have no other child processes, since every one is killed at the end.
    """
    # Daemons that detach themselves then become children of this process, and so can be found.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pid = os.posix_spawn(
        command[0],
        command,
        environment | {"PYTHONFAULTHANDLER": "1"},
        file_actions=[(os.POSIX_SPAWN_DUP2, log, 1), (os.POSIX_SPAWN_DUP2, log, 2)],
    )
    try:
        code = _exit_code(pid, limit)
        if code is None:
            os.kill(pid, signal.SIGABRT)  # Python then logs where each thread is.
            _exit_code(pid, _LAST_WORDS_SECONDS)
            return f"stopped after {limit:.0f} s"
    finally:
        _kill_descendants()
    if code < 0:
        return f"killed by signal {-code}"
    return f"failed with status {code}" if code else None


def _exit_code(pid: int, seconds: float) -> int | None:
    """Wait that long for the process, and meanwhile reap any orphan that ends."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == pid:
            return os.waitstatus_to_exitcode(status)
        if not ended:
            time.sleep(0.05)
    return None


def _kill_descendants() -> None:
    # torch's manager of shared memory goes last: it empties /dev/shm once its clients are gone.
    for spared in ("torch_shm_manager", None):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if process.name() != spared:
                    process.kill()
        psutil.wait_procs(descendants, timeout=2 * _LAST_WORDS_SECONDS)

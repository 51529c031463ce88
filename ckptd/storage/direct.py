"""File I/O that bypasses the page cache wherever the filesystem allows it."""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress

from ckptd.threads import map_in_threads

_WRITE_BYTES = 32 << 20
# A few vast files would leave a disk's queue short.
_BYTES_FOR_A_THREAD = 512 << 20


def set_direct(fd: int, direct: bool) -> None:
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
    with suppress(OSError):  # Refused by filesystems that only do buffered I/O.
        fcntl.fcntl(fd, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))


def write_all(fd: int, data: memoryview, offset: int, progress: Callable[[], None]) -> None:
    def write(done: int) -> None:
        end = min(done + _WRITE_BYTES, len(data))
        while done < end:
            done += _transfer(os.pwritev, fd, data[done:end], offset + done)
            progress()

    threads = 1 + len(data) // _BYTES_FOR_A_THREAD
    map_in_threads(write, range(0, len(data), _WRITE_BYTES), threads, join_in=True)


def read_all(fd: int, buffer: memoryview, offset: int, needed: int) -> int:
    """Read into `buffer` until it has `needed` bytes or the file ends. Return how many it has."""
    done = 0
    while done < needed and (count := _transfer(os.preadv, fd, buffer[done:], offset + done)):
        done += count
    return done


def _transfer(
    call: Callable[[int, list[memoryview], int], int], fd: int, data: memoryview, offset: int
) -> int:
    try:
        return call(fd, [data], offset)
    except OSError as error:
        # The filesystem wants a coarser alignment, or cannot pin this memory.
        if error.errno not in (errno.EINVAL, errno.EFAULT):
            raise
    set_direct(fd, False)
    return call(fd, [data], offset)

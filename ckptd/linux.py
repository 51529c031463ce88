"""Linux system calls, made through libc.

A Python has `os.memfd_create`, `os.pidfd_open` and the seal constants only if it was built against
recent headers, and conda-forge's is not. Its older builds also lack `os.O_PATH` and
`mmap.MADV_HUGEPAGE`. Numbers are the same on every architecture that torch has.
"""

import ctypes
import errno
import fcntl
import os
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain

O_PATH = 0o10000000
MADV_HUGEPAGE = 14
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SHRINK, _F_SEAL_GROW = 2, 4
# glibc has had a function for it only since 2.36.
_SYS_PIDFD_OPEN = 434
# With spans of up to 8 MiB, this stays under the 2 GiB that one write can move.
_SPANS_PER_WRITE = 128

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """Return the result of a libc call, or raise the OSError that -1 stands for."""
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def memfd(name: str) -> int:
    """Create an empty file in memory, and return its descriptor."""
    return checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def sealed_memfd(name: str, size: int) -> int:
    """Create a file in memory whose size can never change, and return its descriptor."""
    with ExitStack() as undo:
        undo.callback(os.close, fd := memfd(name))
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
        undo.pop_all()
    return fd


def can_shrink(fd: int) -> bool:
    """Whether a memfd lacks the seal against shrinking. Any other file raises OSError."""
    return not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK


def pidfd(pid: int) -> int:
    """Open a descriptor that becomes readable when the process exits."""
    return checked(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def write_from(fd: int, spans: Sequence[tuple[int, int]], offset: int) -> None:
    """Write memory to a memfd, from (address, length) spans. Unmapped memory raises OSError."""
    for first in range(0, len(spans), _SPANS_PER_WRITE):
        vector = array("L", chain.from_iterable(spans[first : first + _SPANS_PER_WRITE]))
        address, nbytes = ctypes.c_void_p(vector.buffer_info()[0]), sum(vector[1::2])
        if checked(libc.pwritev(fd, address, len(vector) // 2, ctypes.c_long(offset))) < nbytes:
            raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
        offset += nbytes

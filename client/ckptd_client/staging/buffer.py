"""Shared memory that a daemon can be handed: a sealed memfd, mapped, prefaulted and pinned."""

import ctypes
import errno
import fcntl
import mmap
import os
import time
from contextlib import ExitStack, suppress
from itertools import count
from weakref import WeakSet

import torch

from ckptd import linux
from ckptd.threads import map_in_threads
from ckptd_client.devices import Device

# Python's mmap keeps a second descriptor, holds the GIL in madvise, and unmaps in forked children.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MADV_POPULATE_WRITE, _MADV_COLLAPSE, _MAP_FIXED = 23, 25, 0x10
_HUGE_PAGE_BYTES = 2 << 20
_SLOW_COLLAPSE_SECONDS = 0.2
_PREFAULT_BYTES = 16 << 20
_PREFAULT_THREADS = 8

_ids = count()
_open: WeakSet["Buffer"] = WeakSet()


class Buffer:
    """Must be closed by its owner, once no copy is in flight and no view will be used again.

    A buffer can pass from a dead trainer to its successors. Whoever writes to it holds its lock
    alone, and those who read it share the lock.
    """

    def __init__(self, fd: int) -> None:
        """Map a memfd, and take over its descriptor."""
        self.id = next(_ids)
        self.fd = fd
        self.device: Device | None = None
        with ExitStack() as undo:
            undo.callback(os.close, fd)
            self.capacity = os.fstat(fd).st_size
            self._address = _map(fd, self.capacity, undo)
            memory = (ctypes.c_char * self.capacity).from_address(self._address)
            self.bytes = memoryview(memory).cast("B")
            self.tensor = torch.frombuffer(self.bytes, dtype=torch.uint8)
            self._undo = undo.pop_all()
        _open.add(self)

    @classmethod
    def allocate(cls, capacity: int) -> "Buffer":
        buffer = cls(linux.sealed_memfd("ckptd-part", capacity))
        buffer.lock(fcntl.LOCK_EX)
        return buffer

    def lock(self, kind: int) -> bool:
        with suppress(OSError):
            fcntl.flock(self.fd, kind | fcntl.LOCK_NB)
            return True
        return False

    def made_ready(self, device: Device, threads: int) -> "Buffer":
        """Prefault and pin, which may destroy the contents. A failure closes the buffer."""
        with ExitStack() as undo:
            undo.callback(self.close)
            self.device = device
            self._undo.callback(device.unpin, self._address)
            # Before pinning, which would fault the pages on one thread, under a host-wide lock.
            _prefault(self._address, self.capacity, device.nearby_cpus(), threads)
            device.pin(self._address, self.capacity)
            undo.pop_all()
        return self

    def close(self) -> None:
        """A device that is stuck may yet write to the buffer, which then stays until it has."""
        _open.discard(self)
        if self.device:
            self.device.clean_up(self._undo.close)
        else:
            self._undo.close()


def _map(fd: int, nbytes: int, undo: ExitStack) -> int:
    """Map at an address that huge pages can be used at."""
    room = nbytes + _HUGE_PAGE_BYTES
    start = linux.checked(_libc.mmap(None, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    undo.callback(_libc.munmap, start, room)
    address = start + -start % _HUGE_PAGE_BYTES
    access = mmap.PROT_READ | mmap.PROT_WRITE
    linux.checked(_libc.mmap(address, nbytes, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0))
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
        _libc.madvise(start, room, advice)
    return address


def _prefault(address: int, nbytes: int, cpus: set[int], threads: int) -> None:
    """Touch every page from `cpus`, which puts it on their NUMA node.

    Huge pages make pinning, copying and the daemon's direct writes cheaper.
    """
    huge_pages = True

    def touch(start: int) -> None:
        nonlocal huge_pages
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)  # Of this thread alone.
        length = min(_PREFAULT_BYTES, nbytes - start)
        huge_pages = huge_pages and _collapse(address + start, length - length % _HUGE_PAGE_BYTES)
        try:
            linux.checked(_libc.madvise(address + start, length, _MADV_POPULATE_WRITE))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            ctypes.memset(address + start, 0, length)  # Before Linux 5.14, and on gVisor.

    map_in_threads(touch, range(0, nbytes, _PREFAULT_BYTES), min(_PREFAULT_THREADS, threads))


def _collapse(address: int, nbytes: int) -> bool:
    """Ask for huge pages, and return whether to go on asking: a fragmented host is slow at it."""
    start = time.monotonic()
    for at in range(0, nbytes, _HUGE_PAGE_BYTES):
        ctypes.memset(address + at, 0, 1)  # Only a range with a page in it is collapsed.
    failed = _libc.madvise(address, nbytes, _MADV_COLLAPSE)
    return not failed and time.monotonic() - start < _SLOW_COLLAPSE_SECONDS


def _close_in_child() -> None:
    """A forked data loader must not keep gigabytes alive. It never had the mappings."""
    for buffer in list(_open):
        os.close(buffer.fd)
    _open.clear()


os.register_at_fork(after_in_child=_close_in_child)

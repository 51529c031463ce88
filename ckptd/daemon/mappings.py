"""A rank's memfds, mapped once: mapping a gigabyte anew costs more than hashing it."""

import fcntl
import mmap
import os

from ckptd.protocol import ProtocolError


class Mappings:
    def __init__(self) -> None:
        self._by_buffer: dict[int, mmap.mmap] = {}

    def view(self, buffer: int, fd: int) -> memoryview:
        """The view keeps its mapping alive, even once that has been forgotten."""
        if buffer not in self._by_buffer:
            self._by_buffer[buffer] = _map(fd)
        return memoryview(self._by_buffer[buffer])

    def forget(self, buffer: int) -> None:
        self._by_buffer.pop(buffer, None)

    def clear(self) -> None:
        self._by_buffer.clear()


def _map(fd: int) -> mmap.mmap:
    try:
        # Touching a mapping whose file has shrunk would kill the daemon with SIGBUS.
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("it is not sealed against shrinking")
        mapping = mmap.mmap(fd, os.fstat(fd).st_size, prot=mmap.PROT_READ)
    except (OSError, ValueError) as error:
        raise ProtocolError(f"a part's descriptor is unusable: {error}") from None
    mapping.madvise(mmap.MADV_DONTDUMP)
    return mapping

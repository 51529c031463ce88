"""A rank's memfds, mapped once: mapping a gigabyte anew costs more than hashing it."""

import mmap
import os
from dataclasses import dataclass

from ckptd import linux
from ckptd.protocol import Part, ProtocolError


@dataclass
class _Buffer:
    fd: int
    mapping: mmap.mmap
    # The counter of the save, and the number of the part, that it was last handed over for.
    use: tuple[int, int] = (-1, -1)


class Mappings:
    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}

    def view(self, part: Part, fd: int) -> memoryview:
        """The view keeps its mapping alive, even once that has been forgotten."""
        if part.buffer not in self._buffers:
            self._buffers[part.buffer] = _Buffer(mapping=_map(fd), fd=os.dup(fd))
        buffer = self._buffers[part.buffer]
        buffer.use = part.counter, part.number
        return memoryview(buffer.mapping)

    def last_used_by(self, counter: int) -> dict[int, int]:
        """The descriptors that still hold parts of that save, by the number of the part."""
        return {each.use[1]: each.fd for each in self._buffers.values() if each.use[0] == counter}

    def forget(self, buffer: int) -> None:
        if buffer in self._buffers:
            os.close(self._buffers.pop(buffer).fd)

    def clear(self) -> None:
        for buffer in list(self._buffers):
            self.forget(buffer)


def _map(fd: int) -> mmap.mmap:
    try:
        # Touching a mapping whose file has shrunk would kill the daemon with SIGBUS.
        if linux.can_shrink(fd):
            raise ValueError("it is not sealed against shrinking")
        mapping = mmap.mmap(fd, os.fstat(fd).st_size, prot=mmap.PROT_READ)
    except (OSError, ValueError) as error:
        raise ProtocolError(f"a part's descriptor is unusable: {error}") from None
    mapping.madvise(mmap.MADV_DONTDUMP)
    return mapping

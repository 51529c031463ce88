"""A file object over ranged reads, for formats that are parsed from a stream."""

import errno
import io
from typing import Any

from ckptd.storage.base import Storage


class RangedFile(io.RawIOBase):
    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self._size, self._position = storage.size(path), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := (0, self._position, self._size)[whence] + offset) < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        count = self._storage.read_into(
            self._path, self._position, memoryview(buffer), count, cached=False
        )
        self._position += count
        return count

"""A root on a local or shared filesystem."""

import copy
import errno
import mmap
import os
import secrets
import shutil
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptd import linux
from ckptd.errors import CorruptError
from ckptd.storage.base import MAX_READ_BYTES, Storage
from ckptd.storage.direct import read_all, set_direct, write_all


class PosixStorage(Storage):
    root: Path
    is_bucket = False
    read_threads = 4

    def __init__(self, root: str | os.PathLike[str], umask: int = 0) -> None:
        self.root = Path(root).absolute()
        self._umask = umask

    def at(self, folder: str) -> Storage:
        storage = copy.copy(self)
        storage.root = self.root / folder
        return storage

    def anchored(self) -> Storage:
        fd = os.open(self.root, linux.O_PATH | os.O_DIRECTORY)
        storage = copy.copy(self)
        storage.root = Path(f"/proc/self/fd/{fd}")
        weakref.finalize(storage, os.close, fd)
        return storage

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.root / folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, path: str, limit: int = MAX_READ_BYTES) -> bytes | None:
        file = self.root / path
        try:
            # Opening the folder makes NFS forget that the file was absent a moment ago.
            with _opened(file.parent, os.O_DIRECTORY), _opened_file(file) as fd:
                if (size := os.fstat(fd).st_size) > limit:
                    raise CorruptError(f"{file} has {size} bytes, over the limit of {limit}")
                with open(fd, "rb", closefd=False) as stream:
                    return stream.read(size)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_tail(self, path: str, nbytes: int) -> bytes | None:
        try:
            with _opened_file(self.root / path) as fd:
                return os.pread(fd, nbytes, max(os.fstat(fd).st_size - nbytes, 0))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_into(
        self, path: str, offset: int, buffer: memoryview, needed: int, *, cached: bool
    ) -> int:
        with _opened_file(self.root / path) as fd:
            set_direct(fd, not cached)
            return read_all(fd, buffer, offset, needed)

    def open(self, path: str) -> BinaryIO:
        with _opened_file(self.root / path) as fd:
            return open(os.dup(fd), "rb")

    def is_file(self, path: str) -> bool:
        return (self.root / path).is_file()

    def size(self, path: str) -> int:
        return (self.root / path).stat().st_size

    def make_folder(self, folder: str, *, durable: bool = False) -> None:
        path = self.root / folder
        missing = [p for p in (path, *path.parents) if not p.is_dir()]
        for each in reversed(missing):
            each.mkdir(0o777 & ~self._umask, exist_ok=True)
            if durable:
                _sync(each.parent)

    def sync(self, folder: str) -> None:
        _sync(self.root / folder)

    def put(self, path: str, data: bytes, *, via: str, durable: bool = True) -> None:
        with self._temporary(via) as temporary:
            self._write(temporary, memoryview(data), durable=durable)
            os.rename(temporary, self.root / path)

    def put_image(
        self, path: str, pages: memoryview, size: int, *, via: str, progress: Callable[[], None]
    ) -> None:
        with self._temporary(via) as temporary:
            self._write(temporary, pages, image_size=size, progress=progress)
            os.rename(temporary, self.root / path)

    def copy(self, source: str, path: str, *, via: str) -> None:
        with self._temporary(via) as temporary:
            os.link(self.root / source, temporary, follow_symlinks=False)
            with _opened(temporary, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW) as fd:
                os.fsync(fd)  # For its count of links.
            os.rename(temporary, self.root / path)

    def write_pages(self, path: str, pages: Iterable[memoryview], size: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with _opened(self.root / path, flags, 0o666 & ~self._umask) as fd:
            _write_pages(fd, pages, size, lambda: None)

    def create(self, path: str, data: bytes, *, via: str, sync: bool = True) -> bytes:
        with self._temporary(via) as temporary:
            self._write(temporary, memoryview(data))
            try:
                os.link(temporary, self.root / path)
            except OSError:
                # On NFS, a link that reports failure may have happened all the same.
                if self.read(path) is None:
                    raise
        if sync:
            _sync((self.root / path).parent)
        return (self.root / path).read_bytes()

    def move(self, source: str, target: str) -> None:
        os.rename(self.root / source, self.root / target)

    def remove(self, path: str) -> None:
        (self.root / path).unlink(missing_ok=True)

    def remove_tree(self, folder: str) -> None:
        with suppress(OSError):
            self.remove(folder)
        shutil.rmtree(self.root / folder, ignore_errors=True)

    def remove_if(
        self, folder: str, marker: str, tombstone: str, is_meant: Callable[[bytes], bool]
    ) -> None:
        """All goes through one descriptor, so a folder that takes the name meanwhile is safe. Of
        a symbolic link, only the link is removed.
        """
        path = self.root / folder
        if path.is_symlink():
            path.unlink(missing_ok=True)
            return
        with suppress(FileNotFoundError), _opened(path, os.O_DIRECTORY | os.O_NOFOLLOW) as fd:
            marker = tombstone if tombstone in os.listdir(fd) else marker
            with open(os.open(marker, os.O_RDONLY, dir_fd=fd), "rb") as file:
                if not is_meant(file.read()):
                    return
            os.rename(marker, tombstone, src_dir_fd=fd, dst_dir_fd=fd)
            os.fsync(fd)
            for entry in sorted(os.scandir(fd), key=lambda entry: entry.name == tombstone):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry.name, dir_fd=fd)
                else:
                    os.unlink(entry.name, dir_fd=fd)
            with suppress(OSError):  # Not empty: the name is another folder's by now.
                os.rmdir(path)

    def remains(self, folder: str, tombstone: str) -> bytes | None:
        return self.read(os.path.join(folder, tombstone))

    @contextmanager
    def _temporary(self, folder: str) -> Iterator[Path]:
        path = self.root / folder / f"{secrets.token_hex(8)}.tmp"
        try:
            yield path
        finally:
            with suppress(OSError):
                path.unlink()

    def _write(
        self,
        path: Path,
        data: memoryview,
        *,
        durable: bool = True,
        image_size: int | None = None,
        progress: Callable[[], None] = lambda: None,
    ) -> None:
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 & ~self._umask) as fd:
            if image_size is not None:
                _write_pages(fd, [data], image_size, progress)
                return
            write_all(fd, data, 0, progress)
            if durable:
                os.fsync(fd)


def _write_pages(
    fd: int, pages: Iterable[memoryview], size: int, progress: Callable[[], None]
) -> None:
    set_direct(fd, True)
    os.ftruncate(fd, size + -size % mmap.PAGESIZE)  # Writes that extend a file are slower.
    offset = 0
    for data in pages:
        write_all(fd, data, offset, progress)
        offset += len(data)
    os.ftruncate(fd, size)
    os.fsync(fd)


@contextmanager
def _opened(path: Path, flags: int, mode: int = 0) -> Iterator[int]:
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def _opened_file(path: Path) -> Iterator[int]:
    # Opening a pipe would otherwise wait for its writer.
    with _opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise FileNotFoundError(errno.ENOENT, "Not a regular file", str(path))
        yield fd


def _sync(folder: Path) -> None:
    with _opened(folder, os.O_DIRECTORY) as fd:
        os.fsync(fd)

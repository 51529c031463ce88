"""What ckptd needs of storage. tests/test_storage.py holds each back end to this."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, TypeVar

from ckptd import linux
from ckptd.storage.url import Place
from ckptd.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")

MAX_READ_BYTES = 2 << 30
_THROUGH_BYTES = 8 << 20
_REQUESTS_AT_ONCE = 64
# On a filesystem, so few take less time than starting threads would.
_FASTER_IN_TURN = 8


class Storage(ABC):
    """Paths are relative to `root`. Failures are OSErrors.

    A file appears whole or not at all. Where that takes a temporary file, it is in the folder
    `via`. A file's name survives a power loss once its folder has been synced.
    """

    root: Place
    # A bucket has no folders of its own, so none can be renamed or be empty.
    is_bucket: bool
    # How many large reads at once it takes to keep it busy.
    read_threads: int

    @abstractmethod
    def at(self, folder: str) -> "Storage": ...

    @abstractmethod
    def anchored(self) -> "Storage":
        """The same folder, even after it has been renamed."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The entries of a folder. One that does not exist has none."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def read(self, path: str, limit: int = MAX_READ_BYTES) -> bytes | None:
        """A file's contents, or None if there is no such file. CorruptError if over `limit`."""

    @abstractmethod
    def read_tail(self, path: str, nbytes: int) -> bytes | None:
        """A file's last bytes, or all of a shorter one."""

    @abstractmethod
    def read_into(
        self, path: str, offset: int, buffer: memoryview, needed: int, *, cached: bool
    ) -> int:
        """Read at least `needed` bytes, unless the file ends first, and return how many.

        `offset` and `buffer` are page-aligned. `cached` reads through the page cache, which pays
        when other processes on the node want the same bytes.
        """

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """For formats that have to be parsed from a stream."""

    @abstractmethod
    def make_folder(self, folder: str, *, durable: bool = False) -> None:
        """Create a folder and its missing parents."""

    @abstractmethod
    def sync(self, folder: str) -> None: ...

    @abstractmethod
    def put(self, path: str, data: bytes, *, via: str, durable: bool = True) -> None:
        """Create or replace a file. Its folder must exist."""

    @abstractmethod
    def create(self, path: str, data: bytes, *, via: str, sync: bool = True) -> bytes:
        """Create a file unless it exists, and return the contents that won."""

    @abstractmethod
    def put_image(
        self, path: str, pages: memoryview, size: int, *, via: str, progress: Callable[[], None]
    ) -> None:
        """As `put`, for the first `size` bytes of whole pages of memory."""

    @abstractmethod
    def copy(self, source: str, path: str, *, via: str) -> None:
        """As `put` without sending the bytes: by a hard link, or by a copy on the server."""

    @abstractmethod
    def write_pages(self, path: str, pages: Iterable[memoryview], size: int) -> None:
        """Create a file of `size` bytes from whole pages, each valid until the next is taken."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Rename a folder. Fails if `target` is a file or a folder with anything in it."""

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def remove_tree(self, folder: str) -> None:
        """Remove as much as can be removed of a folder, or a file, that nobody will read again."""

    @abstractmethod
    def remove_if(
        self, folder: str, marker: str, tombstone: str, is_meant: Callable[[bytes], bool]
    ) -> None:
        """Remove a folder if its file `marker` shows it to be the one meant.

        The folder is first unmarked, in one step, so a crash leaves nothing that passes for whole.
        `remains` then gives something other than None, and a second call finishes the job.
        """

    @abstractmethod
    def remains(self, folder: str, tombstone: str) -> bytes | None: ...

    def read_through(self, path: str) -> Iterator[memoryview]:
        """A file as it is stored and not as it is cached, each part valid until the next."""
        memory = mmap.mmap(-1, _THROUGH_BYTES, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(linux.MADV_HUGEPAGE)  # Direct reads into small pages cost far more.
        buffer, size = memoryview(memory), self.size(path)
        for at in range(0, size, _THROUGH_BYTES):
            needed = min(_THROUGH_BYTES, size - at)
            yield buffer[: self.read_into(path, at, buffer, needed, cached=False)]

    def map(self, request: Callable[[T], R], arguments: Sequence[T]) -> list[R]:
        """Make many small requests, and wait for them together."""
        if len(arguments) <= (1 if self.is_bucket else _FASTER_IN_TURN):
            return list(map(request, arguments))
        return map_in_threads(request, arguments, _REQUESTS_AT_ONCE)

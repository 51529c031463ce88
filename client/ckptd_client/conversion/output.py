"""A destination that appears whole or not at all."""

import os
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from ckptd.errors import CheckpointError
from ckptd.format.names import TOMBSTONE, folders_of
from ckptd.storage import Place, Storage, open_storage
from ckptd_client.conversion.stream import Progress, Segment, Streamer, size_of

# Sees a file's windows on their way out.
Tap = Callable[[str, Iterator[memoryview]], Iterator[memoryview]]


class Output:
    """Paths are relative to the destination. For one that is a single file, the path is ""."""

    def __init__(self, storage: Storage, draft: str, progress: Progress) -> None:
        self._storage = storage
        self._draft = draft
        self._progress = progress
        self._paths: list[str] = []

    def write(self, files: Mapping[str, Sequence[Segment]], tap: Tap = lambda _, w: w) -> None:
        sizes = {path: sum(map(size_of, segments)) for path, segments in files.items()}
        done, total = 0, sum(sizes.values())

        def counted(windows: Iterable[memoryview]) -> Iterator[memoryview]:
            nonlocal done
            for window in windows:
                yield window
                self._progress(done := min(done + len(window), total), total)

        with Streamer() as streamer:
            for path, segments in files.items():
                windows = counted(tap(path, streamer.windows(segments)))
                self._storage.write_pages(self._place(path), windows, sizes[path])

    def write_small(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self._storage.put(self._place(path), data, via=self._draft)

    def remove_files(self) -> None:
        for path in filter(None, self._paths):
            with suppress(OSError):
                self._storage.remove(posixpath.join(self._draft, path))

    def sync(self) -> None:
        for folder in folders_of(filter(None, self._paths)):
            self._storage.sync(posixpath.join(self._draft, folder))

    def _place(self, path: str) -> str:
        self._paths.append(path)
        place = posixpath.join(self._draft, path).rstrip("/")
        self._storage.make_folder(posixpath.dirname(place))
        return place


@contextmanager
def creating(
    dest: str | os.PathLike[str], check: Callable[[Place], bool], progress: Progress
) -> Iterator[Output]:
    """`check` raises unless the path may be written, and says whether something is there."""
    path = open_storage(dest).root.resolve()
    storage, name = open_storage(path.parent), path.name
    draft, aside = (f".{name[:50]}.{secrets.token_hex(4)}.{end}" for end in ("tmp", "old"))
    if storage.is_bucket:
        with _claimed(storage, name):
            check(path)
            # Each writer leaves to the last the file without which the rest is not read.
            try:
                yield (output := Output(storage, name, progress))
            except BaseException:
                output.remove_files()
                raise
        return
    check(path)
    storage.make_folder("", durable=True)
    try:
        yield (output := Output(storage, draft, progress))
        output.sync()
        if check(path) and not all(map(storage.is_file, (name, draft))):
            storage.move(name, aside)
        storage.move(draft, name)
        storage.sync("")
        storage.remove_tree(aside)
    finally:
        storage.remove_tree(draft)


@contextmanager
def _claimed(bucket: Storage, name: str) -> Iterator[None]:
    """Two writers in place would mix their files, and a folder's name may have been retired."""
    if name and bucket.remains(name, TOMBSTONE) is not None:
        raise CheckpointError(f"{bucket.root / name} was a checkpoint's. Choose another name.")
    claim, token = f".{name}.writing", secrets.token_bytes(16)
    if bucket.create(claim, token, via="") != token:
        raise CheckpointError(
            f"{bucket.root / name} is being written. If that writer was killed, delete what it "
            f"left there, and {bucket.root / claim}."
        )
    try:
        yield
    finally:
        bucket.remove(claim)

"""A destination that appears whole or not at all, and replaces only what it was asked to."""

import os
import posixpath
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptd.catalog.listing import inspect
from ckptd.errors import CheckpointError
from ckptd.format.names import PIN, folders_of
from ckptd.storage import Storage
from ckptd_client.conversion.stream import Progress, Segment, Streamer, size_of
from ckptd_client.formats.recognition import companions_in, holds_weights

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
    dest: str | os.PathLike[str], inputs: Sequence[Path], overwrite: bool, progress: Progress
) -> Iterator[Output]:
    path = Storage(dest).root.resolve()
    storage, name = Storage(path.parent), path.name
    draft, aside = (f".{name[:50]}.{secrets.token_hex(4)}.{end}" for end in ("tmp", "old"))
    _check(path, inputs, overwrite)
    storage.make_folder("", durable=True)
    try:
        yield (output := Output(storage, draft, progress))
        output.sync()
        if _check(path, inputs, overwrite) and not all(map(storage.is_file, (name, draft))):
            storage.move(name, aside)
        storage.move(draft, name)
        storage.sync("")
        storage.remove_tree(aside)
    finally:
        storage.remove_tree(draft)


def _check(path: Path, inputs: Sequence[Path], overwrite: bool) -> bool:
    """Raise unless the destination may be written. Return whether something is there."""
    if not path.exists():
        return False
    storage = Storage(path)
    names = storage.names("")
    if path.is_dir() and not names:
        return True
    if not overwrite:
        raise CheckpointError(
            f"{path} already exists. Choose another destination, or ask to overwrite it."
        )
    if any(each.resolve().is_relative_to(path) for each in inputs):
        raise CheckpointError(f"{path} is being read, and cannot be overwritten. Choose another.")
    if PIN in names:
        raise CheckpointError(f"{path} is pinned. Unpin it, or choose another destination.")
    if not (storage.is_file("") or inspect(storage, "")):
        # Such as a trainer's output folder, with a model in it and its checkpoints too.
        others = [n for n in names if len(companions_in(storage, n)) < len(storage.names(n))]
        if others or not holds_weights(names):
            raise CheckpointError(
                f"{path} holds more than a model ({', '.join(sorted(others or names)[:5])}), so it "
                "is not overwritten. Remove it yourself, or choose another destination."
            )
    return True

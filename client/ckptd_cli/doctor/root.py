"""The hidden folder that all checks write in, and the features of the storage that holds it."""

import errno
import fcntl
import mmap
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from ckptd.errors import CheckpointError
from ckptd.storage import Storage
from ckptd.storage.direct import set_direct, write_all
from ckptd_cli.doctor.findings import Finding, describe, failed, ok, warning
from ckptd_cli.inspection import refuse_checkpoint

_FILESYSTEM_REMEDY = (
    "Use a local or network filesystem. For a bucket, pass its URL and not a mount of it."
)


class WorkFolder:
    """A folder under the root that listing and retention pass over, since its name has a dot."""

    def __init__(self, root: Storage, token: str) -> None:
        self._root = root
        self._name = f".ckptd-doctor-{token}"
        self.storage = root.at(self._name)
        # The root and its parents, as far as they did not exist. The innermost is first.
        self._missing: list[Path] = []
        self._may_exist = False

    def check_root(self) -> Iterator[Finding]:
        """Look at the root as it is. No rank may write before all have done this."""
        refuse_checkpoint(self._root)
        if isinstance(root := self._root.root, Path):
            self._missing = [path for path in (root, *root.parents) if not os.path.lexists(path)]
        yield from ()

    def check_features(self, rank: int) -> Iterator[Finding]:
        storage, folder = self.storage, f"features-{rank}"
        self._may_exist = not storage.is_bucket
        try:
            storage.make_folder(f"{folder}/before")
            storage.put(f"{folder}/file", b"ckptd", via=folder)
        except OSError as error:
            why = f"{error.filename} is not a folder." if error.errno == errno.EEXIST else ""
            raise CheckpointError(
                f"Cannot write under {self._root.root}: {why or describe(error)}"
            ) from error
        self._may_exist = True
        if not isinstance(storage.root, Path):
            yield ok("The bucket is writable.")
            return
        features: dict[str, Callable[[], None]] = {
            "hard links": lambda: storage.copy(f"{folder}/file", f"{folder}/link", via=folder),
            "folder renames": lambda: storage.move(f"{folder}/before", f"{folder}/after"),
        }
        works = ["writes"]
        for name, attempt in features.items():
            try:
                attempt()
                works.append(name)
            except OSError as error:
                yield failed(f"Commits need {name}: {describe(error)}", _FILESYSTEM_REMEDY)
        if _takes_direct_io(storage.root / folder / "file"):
            works.append("direct I/O")
        else:
            yield warning(
                "There is no direct I/O, so writes take more CPU time, and fill the page cache.",
                "If you can, use a filesystem or mount options that allow O_DIRECT.",
            )
        yield ok(
            f"These work: {', '.join(works)}. {{free_bytes}} is free.",
            free_bytes=shutil.disk_usage(storage.root).free,
        )

    def free_bytes(self) -> int | None:
        """Return the free space, or None for a bucket or a filesystem that reports no size."""
        usage = shutil.disk_usage(root) if isinstance(root := self.storage.root, Path) else None
        return usage.free if usage and usage.total else None

    def remove(self) -> None:
        """Remove this folder, and the root too if it was made for this and is empty."""
        if self._may_exist:
            self._root.remove_tree(self._name)
            for path in self._missing:
                with suppress(OSError):
                    path.rmdir()

    def check_removed(self) -> Iterator[Finding]:
        self.remove()
        if self._may_exist and _exists(self._root, self._name):
            yield failed(f"{self.storage.root} could not be removed.", "Delete it.")


def _exists(storage: Storage, path: str) -> bool:
    """Some stores go on listing a prefix whose objects have all been deleted."""
    if isinstance(storage.root, Path):
        return (storage.root / path).exists()
    children = (f"{path}/{name}" for name in storage.names(path))
    return any(_exists(storage, child) or storage.is_file(child) for child in children)


def _takes_direct_io(file: Path) -> bool:
    """Write a page as the daemon does, and see whether that had to give up on O_DIRECT."""
    with file.open("r+b", buffering=0) as opened:
        set_direct(opened.fileno(), True)
        write_all(opened.fileno(), memoryview(mmap.mmap(-1, mmap.PAGESIZE)), 0, lambda: None)
        return bool(fcntl.fcntl(opened, fcntl.F_GETFL) & os.O_DIRECT)

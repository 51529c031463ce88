"""Run claims. Each Client takes the next number, which orders its saves after all earlier ones."""

import errno
import secrets
from itertools import count
from typing import NamedTuple

from ckptd.catalog.commit import OUTCOMES, PRIVATE, SAVES
from ckptd.catalog.listing import entries, inspect
from ckptd.errors import SaveError
from ckptd.storage import Storage

_RUNS = f"{PRIVATE}/runs"
_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


class Run(NamedTuple):
    number: int
    # Random, so that whoever reads it back is known to see the same root.
    token: str


def claim_run(storage: Storage) -> Run:
    token = secrets.token_hex(16)
    try:
        if inspect(storage, ""):
            raise SaveError(
                f"{storage.root} is a checkpoint, not a root of them. Give Client the folder "
                "above it, or read it with load(path, state)."
            )
        for folder in (_RUNS, SAVES, OUTCOMES):
            storage.make_folder(folder, durable=True)
        _probe(storage, f"{PRIVATE}/probe-{token}")
        # Checkpoints that were copied here from another root count too.
        turns = [int(entry.order[0]) for entry in entries(storage) if entry.id]
        return Run(_claim_after(storage, max([_last_claim(storage), *turns]), token), token)
    except OSError as error:
        advice = (
            "Commits need hard links and folder renames, which bucket mounts lack. Use the "
            "bucket's own URL, as in s3://bucket/prefix, or a local or network filesystem."
            if error.errno in _UNSUPPORTED
            else "Check the bucket's name, and the endpoint and credentials in the environment."
            if storage.is_bucket
            else "Choose one that you can write to and read all of, or only read with load()."
        )
        raise SaveError(f"Cannot save under {storage.root}: {error}. {advice}") from error


def sees_run(storage: Storage, run: Run) -> bool:
    return storage.read(_claim(run.number)) == run.token.encode()


def take_turn(storage: Storage, run: Run, turn: int) -> int:
    """The turn for a run's next save: the one it has, unless another run has claimed since."""
    last = _last_claim(storage)
    return turn if last <= turn else _claim_after(storage, last, run.token)


def _last_claim(storage: Storage) -> int:
    return max((int(name) for name in storage.names(_RUNS) if name.isdecimal()), default=0)


def _claim_after(storage: Storage, last: int, token: str) -> int:
    ours = token.encode()
    return next(n for n in count(last + 1) if storage.create(_claim(n), ours, via=PRIVATE) == ours)


def _claim(number: int) -> str:
    return f"{_RUNS}/{number:06d}"


def _probe(storage: Storage, probe: str) -> None:
    """Try what commits rest on."""
    try:
        if not storage.is_bucket:
            storage.make_folder(f"{probe}/before")
            storage.move(f"{probe}/before", f"{probe}/after")
        elif [storage.create(f"{probe}/first", data, via="") for data in (b"1", b"2")][1] != b"1":
            raise SaveError(
                f"The store of {storage.root} ignores conditional writes (If-None-Match), so two "
                "nodes could disagree on a commit. Upgrade it, or use another."
            )
    finally:
        storage.remove_tree(probe)

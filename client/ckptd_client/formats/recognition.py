"""Telling which checkpoints a path holds, and whose they are, from its contents."""

import logging
import os
import posixpath
import re
from typing import NamedTuple

from ckptd.catalog.listing import Checkpoint, Entry, entries_at, find_again
from ckptd.catalog.reader import Reader
from ckptd.catalog.source import Source
from ckptd.errors import NotFoundError
from ckptd.storage import Place, Storage, open_storage
from ckptd_client.formats.opening import holds_weights, open_file, open_folder

_log = logging.getLogger("ckptd")
_STEP = re.compile(r"(?:step|checkpoint)[-_](\d{1,18})")
# Where NeMo-RL keeps weights, under a step's folder or on the way down to them.
_NESTS = ("", "policy/weights", "weights")
_NESTED = ("model/consolidated", "model", "consolidated")


class Other(NamedTuple):
    """A checkpoint of another program: a file, or a folder with its weights in `inner`."""

    path: Place
    step: int
    inner: str | None


Found = Entry | Other


def find_all(path: str | os.PathLike[str], *, prefer_steps: bool = False) -> list[Found]:
    """The checkpoint at a path, or else those under it, oldest first. Never none.

    A folder may hold both a final model and its steps. `prefer_steps` chooses between them.
    """
    if isinstance(path, Checkpoint) and path.id:
        return [find_again(path)]
    storage = open_storage(path)
    root = storage.root
    if storage.is_file(""):
        return [Other(root, _number_in(root.stem) or _step_in(root.parent.name), None)]
    if ours := entries_at(storage):
        return list(ours)
    names = sorted(storage.names(""))
    steps = [
        Other(root / name, _step_in(name), inner)
        for name in filter(_STEP.fullmatch, names)
        if (inner := _weights_in(storage, name)) is not None
    ]
    if (inner := _weights_in(storage, "")) is not None and not (steps and prefer_steps):
        step = next(filter(None, (_step_in(name) for name in root.parts[:-4:-1])), 0)
        return [Other(root, step, inner)]
    if not steps:
        shown = [name for name in names if name != ".ckptd"]
        holds = f"holds only {', '.join(shown[:8])}{', ...' * (len(shown) > 8)}"
        raise NotFoundError(
            f"{root} is not a checkpoint and holds none: it "
            f"{holds if shown else 'is empty, or does not exist'}. Pass a ckptd checkpoint or "
            "root, a Hugging Face, PEFT or DCP folder, or a safetensors or torch.save file."
        )
    steps.sort(key=lambda other: other.step)
    return [*steps]


def open_found(found: Found, *, quietly: bool = False) -> Source:
    if isinstance(found, Entry):
        return Reader(found)
    path, step, inner = found
    source = open_file(path, step) if inner is None else open_folder(path, step, inner)
    doubts = ["has no checksums, so damage to its values would go unnoticed", *source.doubts]
    if not quietly:
        _log.warning("%s %s.", source.path, ". It ".join(doubts))
    return source


def open_latest(path: str | os.PathLike[str]) -> Source:
    return open_found(find_all(path)[-1])


def _step_in(name: str) -> int:
    return int(found[1]) if (found := _STEP.fullmatch(name)) else 0


def _number_in(stem: str) -> int:
    """As in epoch_10.pt, or epoch=3-step=400.ckpt."""
    numbers = re.findall(r"(?:step|checkpoint|ckpt|epoch|iter)[-_=]?(\d{1,18})", stem)
    return int(numbers[-1]) if numbers else 0


def _weights_in(storage: Storage, top: str) -> str | None:
    """The folder within `top` that has the weights."""
    inners = [posixpath.join(a, b).rstrip("/") for a in _NESTS for b in ("", *_NESTED)]
    for inner in inners:
        names = storage.names(posixpath.join(top, inner))
        # In an unfinished or damaged checkpoint of ours, the shards are all that is left.
        if inner and any("-part-" in name for name in names):
            return None
        if holds_weights(names):
            return inner
    return None

"""How saves, tensors and files are named."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

MANIFEST = "manifest.json"
RANKS = "ranks"
# What a manifest is renamed to, first of all, when its checkpoint is deleted.
TOMBSTONE = ".removed"
# An empty file that keeps its checkpoint from being deleted.
PIN = ".pinned"
# PEFT looks for an adapter's tensors here and nowhere else.
ADAPTER_SHARD = "adapter_model.safetensors"
# The item that holds a state's top-level tensors and values.
BARE = ""
MAX_NAME_BYTES = 200
# Clients claim runs from 1 up, so whatever is converted comes before all that they save.
CONVERTED_RUN = 0

# A tensor's path through the state. Its first element is a top-level name.
Key = tuple[str | int, ...]

_SHARD = re.compile(r"[^/]+/rank-\d+-part-\d+\.safetensors")


class SaveId(NamedTuple):
    """Identifies a save within a root."""

    run: int
    counter: int

    def __str__(self) -> str:
        return f"{self.run:06d}-{self.counter:08d}"

    @classmethod
    def parse(cls, text: str) -> "SaveId | None":
        found = re.fullmatch(r"(\d+)-(\d+)", text)
        return cls(int(found[1]), int(found[2])) if found else None


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def index_path(rank: int) -> str:
    return f"{RANKS}/{rank:05d}.index"


def item_folder(item: str) -> str:
    """Two items may end up sharing a folder. That is harmless: indexes say what is where."""
    if item == BARE:
        return "tensors"
    folder = quote(item, safe="")[:MAX_NAME_BYTES]
    return f"_{folder}" if folder in (MANIFEST, RANKS) or folder.startswith(".") else folder


def shard_prefix(rank: int) -> str:
    return f"rank-{rank:05d}-part-"


def shard_path(folder: str, rank: int, number: int) -> str:
    return f"{folder}/{shard_prefix(rank)}{number:03d}.safetensors"


def folders_of(paths: Iterable[str]) -> set[str]:
    """Every folder on the way to these files, the top one included."""
    split = [path.split("/") for path in paths]
    return {"/".join(names[:depth]) for names in split for depth in range(len(names))}


def is_name(name: str) -> bool:
    """Whether `name` can be one visible entry of a folder."""
    return (
        name.isprintable()
        and 0 < len(name.encode()) <= MAX_NAME_BYTES
        and "/" not in name
        and not name.startswith(".")
    )


def is_shard_path(path: str) -> bool:
    return path == ADAPTER_SHARD or (bool(_SHARD.fullmatch(path)) and _is_free_path(path))


def is_attachment_path(path: str) -> bool:
    return not _SHARD.fullmatch(path) and _is_free_path(path)


def _is_free_path(path: str) -> bool:
    names = path.split("/")
    return all(map(is_name, names)) and names[0] not in (MANIFEST, RANKS)

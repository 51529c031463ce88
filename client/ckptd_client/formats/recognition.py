"""Telling what a path holds from its contents, and opening it."""

import logging
import os
import posixpath
import re
from typing import NamedTuple

from ckptd.catalog.listing import Checkpoint, Entry, entries_at, find_again
from ckptd.catalog.reader import Reader
from ckptd.catalog.source import Source
from ckptd.errors import CorruptError, NotFoundError
from ckptd.format.names import is_name
from ckptd.storage import Place, Storage, open_storage
from ckptd_client.formats.dcp_files import METADATA, read_dcp
from ckptd_client.formats.foreign import MODEL, Foreign
from ckptd_client.formats.safetensors_files import (
    check_numbering,
    files_in_index,
    is_safetensors,
    read_safetensors,
)
from ckptd_client.formats.torch_files import is_torch_file, read_torch_file

_log = logging.getLogger("ckptd")
_STEP = re.compile(r"(?:step|checkpoint)[-_](\d{1,18})")
# In the order that Transformers and PEFT prefer them.
_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
)
# Where NeMo-RL keeps weights, under a step's folder or on the way down to them.
_NESTS = ("", "policy/weights", "weights")
_NESTED = ("model/consolidated", "model", "consolidated")
_COMPANION = re.compile(r".*\.(json|txt|model|jinja|py|tiktoken|md|spm|codes)|(LICENSE|NOTICE).*")
_NO_COMPANION = re.compile(r".*\.index\.(\w+\.)?json|trainer_state\.json|manifest\.json|fqn_to_.*")

# Subfolders that belong to a model: chat templates, and the modules of Sentence Transformers.
MODEL_FOLDER = re.compile(r"additional_chat_templates|\d+_\w+")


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
    source = _open_file(found) if found.inner is None else _open_folder(found, found.inner)
    doubts = ["has no checksums, so damage to its values would go unnoticed", *source.doubts]
    if not quietly:
        _log.warning("%s %s.", source.path, ". It ".join(doubts))
    return source


def open_latest(path: str | os.PathLike[str]) -> Source:
    return open_found(find_all(path)[-1])


def holds_weights(names: list[str]) -> bool:
    return any(
        METADATA.fullmatch(n) or n.endswith(".safetensors") or n in _MODEL_FILES for n in names
    )


def companions_in(storage: Storage, folder: str, prefix: str = "") -> dict[str, str]:
    """Where the small files are that go with a model, by the name they should have."""
    return {
        posixpath.join(prefix, name): posixpath.join(folder, name)
        for name in sorted(storage.names(folder))
        if is_name(name) and _COMPANION.fullmatch(name) and not _NO_COMPANION.fullmatch(name)
        if storage.is_file(posixpath.join(folder, name))
    }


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


def _open_file(found: Other) -> Foreign:
    source = Foreign(open_storage(found.path.parent), found.path.name, found.step)
    if found.path.name in _MODEL_FILES:
        source.files = companions_in(source.storage, "")
    if found.path.suffix == ".distcp":
        raise NotFoundError(f"{found.path} is one file of a DCP checkpoint. Pass its folder.")
    if re.search(r"-of-(?!0*1\.)\d+\.", found.path.name):
        source.doubts.append("is one of several files. Pass its folder for the whole model")
    _add_weights(source, found.path.name)
    return source


def _open_folder(found: Other, inner: str) -> Foreign:
    source = Foreign(storage := open_storage(found.path), "", found.step)
    names = sorted(storage.names(inner))
    for folder in (posixpath.join(inner, ".hf_metadata"), inner):
        source.files |= companions_in(storage, folder)
    for name in filter(MODEL_FOLDER.fullmatch, names):
        source.files |= companions_in(storage, posixpath.join(inner, name), name)
    unread = [name for name in names if name.endswith((".pt", ".pth"))]
    unread += [
        n
        for n in names
        if MODEL_FOLDER.fullmatch(n) and holds_weights(storage.names(posixpath.join(inner, n)))
    ]
    if unread:
        source.doubts.append(f"also holds tensors that are not read, in {', '.join(unread[:5])}")
    standard = [n for n in _MODEL_FILES if n in names]
    standard += [n for n in names if n.endswith(".safetensors.index.json")]
    if any(map(METADATA.fullmatch, names)):
        for name in filter(is_name, names):
            source.files |= companions_in(storage, posixpath.join(inner, name), name)
        source.add_state(read_dcp(source, inner))
    elif standard and not any(name.startswith("shard-") for name in names):
        _add_weights(source, posixpath.join(inner, standard[0]))
    else:
        shards = [name for name in names if name.endswith(".safetensors")]
        check_numbering(source, shards)
        source.add_model(read_safetensors(source, [posixpath.join(inner, n) for n in shards]))
    if "weights" in inner.split("/"):
        _add_nemo_siblings(source, inner.partition("weights")[0])
    return source


def _add_nemo_siblings(source: Foreign, policy: str) -> None:
    source.files |= companions_in(source.storage, f"{policy}tokenizer", "tokenizer")
    for folder in (f"{policy}optimizer", f"{policy}optimizer/optim"):
        if any(map(METADATA.fullmatch, source.storage.names(folder))):
            source.add_state(read_dcp(source, folder))


def _add_weights(source: Foreign, path: str) -> None:
    if not path.endswith(".index.json"):
        with source.storage.open(path) as file:
            head = file.read(32)
        if is_torch_file(head):
            state = read_torch_file(source, path)
            is_model = posixpath.basename(path) in _MODEL_FILES and MODEL not in state
            (source.add_model if is_model else source.add_state)(state)
        elif is_safetensors(head):
            source.add_model(read_safetensors(source, [path]))
        else:
            raise CorruptError(
                f"{source.storage.root / path} is neither safetensors nor from torch.save: it "
                f"{f'begins with {head!r}' if head else 'is empty'}. If it comes from Git, run "
                "`git lfs pull`."
            )
        return
    homes = files_in_index(source, path)
    paths = sorted(set(homes.values()))
    if path.endswith(".bin.index.json"):
        tensors = {n: t for each in paths for n, t in read_torch_file(source, each).items()}
    else:
        tensors = read_safetensors(source, paths)
    if absent := min(homes.keys() - tensors.keys(), default=None):
        raise CorruptError(
            f"{source.storage.root / homes[absent]} lacks {absent}, unlike its index"
        )
    source.add_model(tensors)

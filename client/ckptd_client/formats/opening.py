"""Opening another program's file or folder: which reader it takes, and what goes with it."""

import posixpath
import re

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

# In the order that Transformers and PEFT prefer them.
_MODEL_FILES = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin"),
)
_COMPANION = re.compile(r".*\.(json|txt|model|jinja|py|tiktoken|md|spm|codes)|(LICENSE|NOTICE).*")
_NO_COMPANION = re.compile(r".*\.index\.(\w+\.)?json|trainer_state\.json|manifest\.json|fqn_to_.*")

# Subfolders that belong to a model: chat templates, and the modules of Sentence Transformers.
MODEL_FOLDER = re.compile(r"additional_chat_templates|\d+_\w+")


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


def open_file(path: Place, step: int) -> Foreign:
    source = Foreign(open_storage(path.parent), path.name, step)
    if path.name in _MODEL_FILES:
        source.files = companions_in(source.storage, "")
    if path.suffix == ".distcp":
        raise NotFoundError(f"{path} is one file of a DCP checkpoint. Pass its folder.")
    if re.search(r"-of-(?!0*1\.)\d+\.", path.name):
        source.doubts.append("is one of several files. Pass its folder for the whole model")
    _add_weights(source, path.name)
    return source


def open_folder(path: Place, step: int, inner: str) -> Foreign:
    """`inner` is the folder within it that has the weights."""
    source = Foreign(storage := open_storage(path), "", step)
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
    if path.endswith(".index.json"):
        _add_indexed(source, path)
        return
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


def _add_indexed(source: Foreign, path: str) -> None:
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

"""`convert`: from any format that ckptd reads to any that it writes."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

import torch

from ckptd.errors import CheckpointError
from ckptd.format.names import item_folder
from ckptd.storage import Place, Storage, open_storage
from ckptd_client.conversion.casting import cast, parse_dtype, with_own_dtype
from ckptd_client.conversion.contents import Contents, one_item, whole
from ckptd_client.conversion.output import creating
from ckptd_client.conversion.overwriting import check_destination
from ckptd_client.conversion.stream import Progress
from ckptd_client.conversion.to_ckptd import write_ckptd
from ckptd_client.conversion.to_hf import write_hf
from ckptd_client.conversion.to_torch import write_dcp, write_torch
from ckptd_client.formats.opening import companions_in
from ckptd_client.formats.recognition import open_latest
from ckptd_client.state.collector import collector_paused
from ckptd_client.state.notes import CONFIG, NOTES

AnyPath = str | os.PathLike[str]

_WRITERS = {"hf": write_hf, "dcp": write_dcp, "torch": write_torch, "ckptd": write_ckptd}
_SIZE = re.compile(r"\s*(\d{1,20}\.?\d*)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


class Options(TypedDict, total=False):
    dtype: str | torch.dtype | None
    keep_dtype: Iterable[str]
    max_shard_size: int | str
    config: AnyPath | None
    overwrite: bool
    progress: Progress | None


class Target:
    """Where and how to write. The arguments are those of `convert`, and are checked at once."""

    def __init__(
        self,
        dest: AnyPath,
        to: str,
        *,
        dtype: str | torch.dtype | None = None,
        keep_dtype: Iterable[str] = (),
        max_shard_size: int | str = "5GB",
        config: AnyPath | None = None,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        if to not in _WRITERS:
            raise CheckpointError(f"There is no format {to!r}. Choose from {', '.join(_WRITERS)}.")
        self._dest, self._writer = dest, _WRITERS[to]
        self._dtype = None if dtype is None else parse_dtype(dtype)
        self._keep = [keep_dtype] if isinstance(keep_dtype, str) else list(keep_dtype)
        self._max_shard_bytes = _parse_size(max_shard_size)
        self._config, self._overwrite = config, overwrite
        self._progress = progress or (lambda *_: None)

    def write(self, contents: Contents, inputs: list[Place]) -> Place:
        if self._config is not None:
            contents = _with_files_from(contents, open_storage(self._config))
        if self._dtype:
            contents = cast(contents, self._dtype, self._keep)
        check = partial(
            check_destination, inputs=inputs, files=contents.files, overwrite=self._overwrite
        )
        with creating(self._dest, check, self._progress) as output:
            self._writer(contents, output, self._max_shard_bytes)
        return open_storage(self._dest).root


def convert(
    src: AnyPath,
    dest: AnyPath,
    *,
    to: str,
    item: str | None = None,
    rank: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Write `src`, which is anything that `load` takes, to `dest` in the format `to`.

    Args:
        to: "hf", "dcp", "torch" or "ckptd".
        item: Write only this item. For "hf", the default is the model.
        rank: Whose version to take of what each rank saved for itself.
        dtype: Cast ordinary floats to this.
        keep_dtype: Patterns for keys to spare from the cast, as in "*norm*".
        max_shard_size: The most for one file, as in "5GB".
        config: A folder to take the model's config and tokenizer from.
        overwrite: Replace a model or checkpoint at `dest`.
        progress: Called with the bytes done, and of how many.
    """
    target = Target(dest, to, **options)
    with collector_paused():
        source = open_latest(src)
        contents = one_item(source, item, rank) if item or to == "hf" else whole(source, rank)
    return target.write(contents, [source.path])


def _with_files_from(contents: Contents, folder: Storage) -> Contents:
    if not (paths := companions_in(folder, "")):
        raise CheckpointError(f"{folder.root} is not a folder with a config or a tokenizer in it.")
    own = f"{item_folder(contents.item)}/" if len(contents.state) == 1 else ""
    files = dict(contents.files)
    if CONFIG in paths and not contents.notes.adapter_names:
        # What the model tied depended on the config that it had.
        files = {path: data for path, data in files.items() if path not in (NOTES, own + NOTES)}
    files |= {own + name: folder.read(name) or b"" for name in paths if name != NOTES}
    return with_own_dtype(replace(contents, files=files))


def _parse_size(size: int | str) -> int:
    if found := _SIZE.fullmatch(str(size)):
        number, unit, is_binary = found.groups()
        power = " KMGT".index((unit or " ").upper())
        if nbytes := int(float(number) * (1024 if is_binary else 1000) ** power):
            return nbytes
    raise CheckpointError(f"{size!r} is not a size. Write it like 5GB, 500MiB or 1000000.")

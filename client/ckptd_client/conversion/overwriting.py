"""What a conversion may replace: a file, a checkpoint, or a folder that is a model and no more."""

import os
import re
from collections.abc import Collection, Sequence

from ckptd.catalog.listing import inspect
from ckptd.errors import CheckpointError
from ckptd.format.names import PIN
from ckptd.storage import Place, open_storage

_OF_A_MODEL = re.compile(
    r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(__\d+)?\.metadata|__\d+_\d+\.distcp"
    r"|((adapter|generation|tokenizer|processor|(video_)?preprocessor)_)?config\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|normalizer|ckptd|averaged_from)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece)\.model|chat_template\.(jinja|json)"
)


def check_destination(
    path: Place, *, inputs: Sequence[Place], files: Collection[str], overwrite: bool
) -> bool:
    """Raise unless it may be written, and say whether something is there. `files` will be in it."""
    storage = open_storage(path)
    names = storage.names("")
    if not names and not storage.is_file(""):
        return os.path.exists(path)
    if not overwrite:
        raise CheckpointError(
            f"{path} already exists. Choose another destination, or ask to overwrite it."
        )
    if storage.is_bucket:
        raise CheckpointError(f"A bucket cannot replace {path} in one step. Choose another place.")
    sources, own = [f"{each.resolve()}/" for each in inputs], f"{path}/"
    if any(source.startswith(own) or own.startswith(source) for source in sources):
        raise CheckpointError(f"{path} is being read, and cannot be overwritten. Choose another.")
    if PIN in names:
        raise CheckpointError(f"{path} is pinned. Unpin it, or choose another destination.")
    if not inspect(storage, ""):
        ours = {each.rpartition("/")[2] for each in files}
        others = [
            name
            for name in names
            if not all(n in ours or _OF_A_MODEL.fullmatch(n) for n in storage.names(name) or [name])
            or any(n.endswith((".safetensors", ".bin", ".distcp")) for n in storage.names(name))
        ]
        if others:
            raise CheckpointError(
                f"{path} holds more than a model ({', '.join(sorted(others)[:5])}), so it is not "
                "overwritten. Move those away, or choose another destination."
            )
    return True

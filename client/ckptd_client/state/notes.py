"""The files that go with a Hugging Face model in a checkpoint, and reading them back."""

import json
import posixpath
import re
from typing import Any

import msgspec

from ckptd.catalog.source import Source
from ckptd.errors import CorruptError
from ckptd.format.names import item_folder

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
NOTES = "ckptd.json"
# The settings that decide how an adapter's tensors act on its base.
SCALING = ("peft_type", "r", "lora_alpha", "use_rslora", "alpha_pattern", "use_dora")
# The usual names of a table of token embeddings.
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|shared|word_embeddings|tok_embeddings)\.weight$")


class Sample(msgspec.Struct):
    dtype: str
    values: list[float]


class Notes(msgspec.Struct, omit_defaults=True):
    """What only the model's code knows, and an export needs."""

    # Each name that the model ties when it loads, and the name it ties it to.
    tied: dict[str, str] = {}
    # The keys that Transformers' own files have other names for.
    published_names: dict[str, str] = {}
    # The name in PEFT's file of each tensor that belongs there.
    adapter_names: dict[str, str] = {}
    # Why no such file can be made, if none can.
    adapter_obstacle: str = ""
    # Whether the adapter had been added into the base's weights.
    is_merged: bool = False
    # The first and last values of some of the frozen base's tensors.
    base: dict[str, Sample] = {}


def path_for(source: Source, item: str, name: str) -> str | None:
    """An item's own file, or else the checkpoint's."""
    paths = (posixpath.join(item_folder(item), name), name)
    return next((path for path in paths if path in source.files), None)


def parse_config(source: Source, path: str) -> dict[str, Any]:
    return parse_json(source.file(path), f"{source.path / path}")


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(data), dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is not a valid JSON object: {error}") from None


def parse_notes(data: bytes | None, where: str) -> Notes:
    try:
        return msgspec.json.decode(data or b"{}", type=Notes)
    except ValueError as error:
        raise CorruptError(f"{where} is damaged: {error}") from None


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, default=sorted).encode() + b"\n"

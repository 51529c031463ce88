"""Hyperparameters that frameworks would pickle, as plain data: classes and functions by name,
enums, dataclasses, partial calls and OmegaConf's containers.

A name is looked up only among modules that are already imported. Only an enum is then called.
"""

import dataclasses
import enum
import sys
import types
from argparse import Namespace
from collections import OrderedDict
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from torch import nn

from ckptd.errors import CheckpointError, SaveError
from ckptd.format.tree import MAX_DEPTH
from ckptd_client.state.codecs import BY_TYPE

_KIND = "ckptd.kind"
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))


def to_plain(value: Any, key: str, depth: int = 0) -> Any:
    if type(value) in _SCALARS or depth > MAX_DEPTH:
        return value

    def inner(each: Any, name: object) -> Any:
        return to_plain(each, f"{key}.{name}", depth + 1)

    def instead(plainer: Any) -> Any:
        return to_plain(plainer, key, depth + 1)

    kind = type(value)
    if kind in (dict, OrderedDict) and not hasattr(value, "_metadata"):
        return kind({name: inner(each, name) for name, each in value.items()})
    if kind in (list, tuple):
        return kind(inner(each, n) for n, each in enumerate(value))
    if kind is Namespace:
        return Namespace(**instead(vars(value)))
    if kind in BY_TYPE:
        return value
    if isinstance(value, nn.Module):
        raise SaveError(
            f"Cannot save {key}: it is a module, and only its weights can be saved. Leave it out, "
            "as with save_hyperparameters(ignore=...)."
        )
    if isinstance(value, _NAMED):
        return {_KIND: "name", "name": _name_of(value, key)}
    if isinstance(value, enum.Enum):
        return {_KIND: "enum", "name": _name_of(kind, key), "value": inner(value.value, "value")}
    if kind is partial:
        return {_KIND: "partial", "value": inner([value.func, value.args, value.keywords], "call")}
    if kind.__module__.startswith("omegaconf."):
        plain = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)
        return {_KIND: "omegaconf", "value": instead(plain)}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {_KIND: "fields", "name": _name_of(kind, key), "value": instead(fields)}
    if isinstance(value, dict) and kind.__name__ == "AttributeDict":
        return {_KIND: "dict", "name": _name_of(kind, key), "value": instead(dict(value))}
    return value


def from_plain(value: Any, allow_names: bool = True) -> Any:
    if type(value) in (list, tuple):
        return type(value)(from_plain(each, allow_names) for each in value)
    if type(value) is Namespace:
        return Namespace(**from_plain(vars(value), allow_names))
    if type(value) not in (dict, OrderedDict) or hasattr(value, "_metadata"):
        return value
    if _KIND not in value:
        return type(value)({name: from_plain(each, allow_names) for name, each in value.items()})
    if not allow_names:
        raise CheckpointError(
            f"The checkpoint names {value.get('name', 'a class')}, which weights_only=True "
            "forbids. Leave that argument out if you trust it."
        )
    inner = from_plain(value.get("value"))
    found: Any = _look_up(value["name"]) if "name" in value else None
    match value[_KIND]:
        case "name":
            return found
        case "enum" if isinstance(found, enum.EnumType):
            return found(inner)
        case "dict" if isinstance(found, type) and issubclass(found, dict):
            dict.update(made := dict.__new__(found), inner)
            return made
        case "fields" if isinstance(found, type) and dataclasses.is_dataclass(found):
            instance = object.__new__(found)
            for name, each in inner.items():
                object.__setattr__(instance, name, each)
            return instance
        case "partial":
            return partial(inner[0], *inner[1], **inner[2])
        case "omegaconf":
            return _look_up("omegaconf:OmegaConf").create(inner)
    raise CheckpointError(f"{value.get('name')} is no longer what it was when it was saved.")


def _name_of(thing: Any, key: str) -> str:
    # Some of torch's functions are methods of a class that cannot be reached by its name.
    for name in (f"{thing.__module__}:{each}" for each in (thing.__qualname__, thing.__name__)):
        with suppress(CheckpointError):
            if _look_up(name) is thing:
                return name
    raise SaveError(
        f"Cannot save {key}: {thing!r} has no name to be found by. Define it at the top level of "
        "a module."
    )


def _look_up(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise CheckpointError(
            f"The checkpoint names {path} of {module}, and ckptd imports nothing for a file. "
            "Import or define it before loading."
        ) from None
